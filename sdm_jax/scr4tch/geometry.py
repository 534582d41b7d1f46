"""Rotations and pinhole cameras, with OpenCV's axes, wxyz quaternions and pixel centres at +0.5."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

NEAR = 0.01
NO_TURN = np.array([1, 0, 0, 0], np.float32)


class Camera(NamedTuple):
    """Camera to world, with square pixels and a centred principal point. Any leading axes."""

    quaternion: jax.Array  # [4]
    centre: jax.Array  # [3]
    focal: jax.Array  # [], in image widths

    @property
    def rotation(self) -> jax.Array:
        return matrix(self.quaternion)

    def to_camera(self, points: jax.Array) -> jax.Array:
        """[..., 3], for one camera."""
        return jnp.matmul(points - self.centre, self.rotation, precision="highest")

    def turn_to_world(self, vectors: jax.Array) -> jax.Array:
        return jnp.matmul(vectors, self.rotation.T, precision="highest")

    def lift(self, depth: jax.Array) -> jax.Array:
        """Each pixel's depth [H, W] to its point in the world, [H, W, 3]."""
        height, width = depth.shape
        plane = (pixel_centres(height, width) - np.array([width, height]) / 2) / width / self.focal
        rays = jnp.concatenate([plane, jnp.ones((height, width, 1))], axis=-1)
        return self.centre + self.turn_to_world(depth[..., None] * rays)

    def project(self, points: jax.Array, height: int, width: int) -> tuple[jax.Array, jax.Array]:
        """World points [..., 3] to pixels [..., 2], and whether each is in front [...]."""
        seen = self.to_camera(points)
        in_front = seen[..., 2] > NEAR
        plane = seen[..., :2] / jnp.where(in_front, seen[..., 2], 1)[..., None]
        return self.focal * width * plane + np.array([width, height]) / 2, in_front

    def at(self, index: Any) -> Self:
        return jax.tree.map(lambda x: jnp.asarray(x)[index], self)


def pixel_centres(height: int, width: int) -> np.ndarray:
    """[H, W, 2], as (x, y)."""
    return np.stack(np.meshgrid(np.arange(width), np.arange(height)), axis=-1, dtype="f4") + 0.5


def exponential(omega: jax.Array) -> jax.Array:
    """Rotation vectors [..., 3] to quaternions [..., 4], with finite gradients at 0."""
    squared = jnp.square(omega).sum(axis=-1, keepdims=True)
    small = squared < 1e-6
    angle = jnp.sqrt(jnp.where(small, 1, squared))
    cosine = jnp.where(small, 1 - squared / 8, jnp.cos(angle / 2))
    ratio = jnp.where(small, 0.5 - squared / 48, jnp.sin(angle / 2) / angle)
    return jnp.concatenate([cosine, ratio * omega], axis=-1)


def unit(q: jax.Array) -> jax.Array:
    return q * jax.lax.rsqrt(jnp.square(q).sum(axis=-1, keepdims=True) + 1e-12)


def multiply(a: jax.Array, b: jax.Array) -> jax.Array:
    """The rotation b and then a, [..., 4]."""
    (w, x, y, z), (s, i, j, k) = jnp.unstack(a, axis=-1), jnp.unstack(b, axis=-1)
    parts = [
        w * s - x * i - y * j - z * k,
        w * i + x * s + y * k - z * j,
        w * j - x * k + y * s + z * i,
        w * k + x * j - y * i + z * s,
    ]
    return jnp.stack(parts, axis=-1)


def matrix(q: jax.Array) -> jax.Array:
    """Unit quaternions [..., 4] to [..., 3, 3]."""
    w, x, y, z = jnp.unstack(q, axis=-1)
    entries = [
        *(1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)),
        *(2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)),
        *(2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)),
    ]
    return jnp.stack(entries, axis=-1).reshape(*w.shape, 3, 3)
