"""Defines rotations and pinhole cameras.

Axes are OpenCV's, quaternions are ordered wxyz, and pixel centres lie at +0.5. Outside the network,
a camera's pose is a 4 x 4 camera-to-world matrix in float64 NumPy.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

NEAR = 0.01  # A point must be deeper than this to count as in front of a camera.
IDENTITY_QUATERNION = np.array([1, 0, 0, 0], np.float32)

# Multiplying a pose by this converts OpenCV's axes to OpenGL's, and back.
OPENGL = np.diag([1.0, -1.0, -1.0, 1.0])


class Camera(NamedTuple):
    """A camera-to-world pinhole camera, with square pixels and a centred principal point.

    The fields may have leading axes, to hold several cameras. The methods that transform points
    take one camera.
    """

    quaternion: jax.Array  # [4]
    centre: jax.Array  # [3]
    focal: jax.Array  # [], in image widths

    @property
    def rotation(self) -> jax.Array:
        return matrix(self.quaternion)

    def to_camera(self, points: jax.Array) -> jax.Array:
        """Transforms world points [..., 3] into this camera's coordinates."""
        return jnp.matmul(points - self.centre, self.rotation, precision="highest")

    def turn_to_world(self, vectors: jax.Array) -> jax.Array:
        """Rotates vectors [..., 3] from this camera's axes into the world's."""
        return jnp.matmul(vectors, self.rotation.T, precision="highest")

    def lift(self, depth: jax.Array, moves: jax.Array | None = None) -> jax.Array:
        """Unprojects a depth map [H, W] to each pixel's point in the world, [H, W, 3].

        Any `moves` [H, W, 3] move the points along this camera's axes, in units of their depth.
        """
        height, width = depth.shape
        plane = (pixel_centres(height, width) - np.array([width, height]) / 2) / width / self.focal
        rays = jnp.concatenate([plane, jnp.ones((height, width, 1))], axis=-1)
        points = self.centre + self.turn_to_world(depth[..., None] * rays)
        return points if moves is None else points + depth[..., None] * self.turn_to_world(moves)

    def project(self, points: jax.Array, height: int, width: int) -> tuple[jax.Array, jax.Array]:
        """Projects world points [..., 3] to pixels [..., 2], and says which are in front [...]."""
        seen = self.to_camera(points)
        in_front = seen[..., 2] > NEAR
        plane = seen[..., :2] / jnp.where(in_front, seen[..., 2], 1)[..., None]
        return self.focal * width * plane + np.array([width, height]) / 2, in_front

    def at(self, index: Any) -> Self:
        """Selects cameras by indexing the leading axes of every field."""
        return jax.tree.map(lambda x: jnp.asarray(x)[index], self)


def pixel_centres(height: int, width: int) -> np.ndarray:
    """Returns the centre (x, y) of every pixel, [H, W, 2]."""
    return np.stack(np.meshgrid(np.arange(width), np.arange(height)), axis=-1, dtype="f4") + 0.5


def exponential(omega: jax.Array) -> jax.Array:
    """Converts rotation vectors [..., 3] to quaternions [..., 4], with finite gradients at 0."""
    squared = jnp.square(omega).sum(axis=-1, keepdims=True)
    small = squared < 1e-6
    angle = jnp.sqrt(jnp.where(small, 1, squared))
    cosine = jnp.where(small, 1 - squared / 8, jnp.cos(angle / 2))
    ratio = jnp.where(small, 0.5 - squared / 48, jnp.sin(angle / 2) / angle)
    return jnp.concatenate([cosine, ratio * omega], axis=-1)


def multiply(a: jax.Array, b: jax.Array) -> jax.Array:
    """Multiplies quaternions [..., 4]. The product rotates by `b` and then by `a`."""
    w, x, y, z = jnp.unstack(a, axis=-1)
    s, i, j, k = jnp.unstack(b, axis=-1)
    components = [
        w * s - x * i - y * j - z * k,
        w * i + x * s + y * k - z * j,
        w * j - x * k + y * s + z * i,
        w * k + x * j - y * i + z * s,
    ]
    return jnp.stack(components, axis=-1)


def matrix(q: jax.Array) -> jax.Array:
    """Converts unit quaternions [..., 4] to rotation matrices [..., 3, 3]."""
    w, x, y, z = jnp.unstack(q, axis=-1)
    top = [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)]
    middle = [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)]
    bottom = [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)]
    return jnp.stack(top + middle + bottom, axis=-1).reshape(*w.shape, 3, 3)


def poses_of(cameras: Camera) -> np.ndarray:
    """Converts cameras to pose matrices [..., 4, 4]."""
    rotations = Rotation.from_quat(np.asarray(cameras.quaternion, float), scalar_first=True)
    return compose(rotations.as_matrix(), np.asarray(cameras.centre))


def compose(rotations: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Builds poses [..., 4, 4] from rotations [..., 3, 3] and camera centres [..., 3]."""
    poses = np.tile(np.eye(4), (*centres.shape[:-1], 1, 1))
    poses[..., :3, :3], poses[..., :3, 3] = rotations, centres
    return poses


def camera_of(pose: np.ndarray, focal: ArrayLike) -> Camera:
    """Converts poses [..., 4, 4] and focal lengths [...] in image widths to a float32 `Camera`."""
    quaternion = Rotation.from_matrix(pose[..., :3, :3]).as_quat(scalar_first=True)
    return Camera._make(np.asarray(x, np.float32) for x in (quaternion, pose[..., :3, 3], focal))
