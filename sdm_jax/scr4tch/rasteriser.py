"""Rasterises Gaussians in tiles, differentiably, with static shapes and gsplat 1.5's constants.

Axes: G Gaussians, H and W pixels, T tiles, P pixels in a tile, C Gaussians that a tile can hold.
"""

import dataclasses
import math
from typing import NamedTuple

import einops
import jax
import jax.numpy as jnp
import numpy as np

from sdm_jax.scr4tch.geometry import NEAR, Camera, matrix, multiply, pixel_centres

FAR = 1e10
DILATION = 0.3  # Each projected variance grows by this many square pixels.
MIN_ALPHA, MAX_ALPHA = 1 / 255, 0.999
MIN_TRANSMITTANCE = 1e-4
LEVELS = 8  # A full tile chooses what to keep by this many levels of faintness.
KEYS = 2**32  # One uint32 sort key can tell this many values apart.
CHUNK = 2**22  # This many pairs of a pixel and a Gaussian are in memory at once.


class Gaussians(NamedTuple):
    """A set of 3D Gaussians in world coordinates."""

    means: jax.Array  # [G, 3]
    scales: jax.Array  # [G, 3], standard deviations
    quaternions: jax.Array  # [G, 4], of unit length
    opacities: jax.Array  # [G]
    colours: jax.Array  # [G, 3]


class Splats(NamedTuple):
    """Gaussians projected onto the image plane. A culled one has an opacity of 0."""

    centres: jax.Array  # [G, 2], in pixels
    covariances: jax.Array  # [G, 3]: xx, xy, yy
    opacities: jax.Array  # [G]
    values: jax.Array  # [G, 5]: what is blended, which is red, green, blue, 1 and z


class Rendered(NamedTuple):
    """One rendered view."""

    colour: jax.Array  # [H, W, 3], over black
    alpha: jax.Array  # [H, W]
    depth: jax.Array  # [H, W], the expected z
    overflow: jax.Array  # int []: how many overlaps of a tile and a Gaussian were left out

    @classmethod
    def of(cls, blended: jax.Array, overflow: jax.Array) -> "Rendered":
        """Makes a view from each pixel's weighted sum of `Splats.values`, [H, W, 5]."""
        alpha = blended[..., 3]
        return cls(blended[..., :3], alpha, blended[..., 4] / jnp.maximum(alpha, 1e-10), overflow)

    def over(self, background: jax.Array | float) -> jax.Array:
        """Returns the image [H, W, 3] composited over a background."""
        return self.colour + (1 - self.alpha[..., None]) * background


def project(gaussians: Gaussians, camera: Camera, height: int, width: int) -> Splats:
    """Projects Gaussians onto a camera's image, and culls those that are too near or too far."""
    x, y, z = camera.to_camera(gaussians.means).T
    kept = (z > NEAR) & (z < FAR)
    z = jnp.where(kept, z, 1)
    focal = camera.focal * width
    centres = jnp.stack([focal * x / z + width / 2, focal * y / z + height / 2], axis=-1)

    # The projected covariance is J A Aᵀ Jᵀ, where A holds the Gaussian's scaled axes in camera
    # coordinates and J is the projection's Jacobian. J is evaluated no further outside the image
    # than 0.15 of its size. The rows of J A are u and v.
    rotations = matrix(
        multiply(camera.quaternion * np.array([1, -1, -1, -1]), gaussians.quaternions)
    )
    ax, ay, az = jnp.moveaxis(rotations, 0, -1) * gaussians.scales.T
    u = focal / z * (ax - jnp.clip(x / z, -0.65 * width / focal, 0.65 * width / focal) * az)
    v = focal / z * (ay - jnp.clip(y / z, -0.65 * height / focal, 0.65 * height / focal) * az)
    entries = [(u * u).sum(0) + DILATION, (u * v).sum(0), (v * v).sum(0) + DILATION]

    values = jnp.column_stack([gaussians.colours, jnp.ones_like(z), z])
    return Splats(centres, jnp.stack(entries, -1), jnp.where(kept, gaussians.opacities, 0), values)


def front_to_back(splats: Splats) -> jax.Array:
    """Returns the order [G] of the splats by depth. Those of equal depth stay in their own order.

    Where depths all but tie, as in the flat scenes with which stage 2 begins, rounding decides.
    """
    return jnp.argsort(splats.values[:, 4], stable=True)


def inverse(covariances: jax.Array) -> jax.Array:
    """Inverts symmetric 2 x 2 matrices that are stored as [..., 3]: xx, xy and yy."""
    xx, xy, yy = jnp.unstack(covariances, axis=-1)
    return jnp.stack([yy, -xy, xx], axis=-1) / jnp.maximum(xx * yy - xy * xy, 1e-10)[..., None]


def weights(alpha: jax.Array) -> jax.Array:
    """Returns each Gaussian's weight in a pixel, from raw alphas [..., C] ordered front to back."""
    alpha = jnp.where(alpha < MIN_ALPHA, 0, jnp.minimum(alpha, MAX_ALPHA))
    passed = jnp.log1p(-alpha)
    behind = jnp.cumsum(passed, axis=-1)
    return jnp.where(behind > math.log(MIN_TRANSMITTANCE), alpha * jnp.exp(behind - passed), 0)


@dataclasses.dataclass(frozen=True)
class Rasteriser:
    """Renders Gaussians from a camera. A render is exact if its `overflow` is 0.

    Attributes:
        height: The image's height in pixels.
        width: The image's width in pixels.
        tile: The side of a square tile in pixels.
        capacity: How many Gaussians a tile holds. A tile with more drops the faintest.
    """

    height: int
    width: int
    tile: int = 8
    capacity: int = 1024

    @property
    def grid(self) -> tuple[int, int]:
        """The numbers of rows and columns of tiles."""
        return -(-self.height // self.tile), -(-self.width // self.tile)

    @jax.named_scope("rasteriser")
    def __call__(self, gaussians: Gaussians, camera: Camera) -> Rendered:
        splats = project(gaussians, camera, self.height, self.width)
        members, overflow = self._assign(jax.lax.stop_gradient(splats))
        log_opacities = jnp.log(jnp.maximum(splats.opacities, 1e-10))
        table = jnp.column_stack(
            [splats.centres, inverse(splats.covariances), log_opacities, splats.values]
        )
        # A tile's unused places point at this last row, which is a transparent Gaussian.
        padding = jnp.zeros((1, table.shape[1])).at[0, 5].set(math.log(1e-10))
        table = jnp.concatenate([table, padding])

        def blend(tile: tuple[jax.Array, jax.Array]) -> jax.Array:
            return self._blend(table[tile[0]], tile[1])

        tiles = members, self.tile * pixel_centres(*self.grid).reshape(-1, 2)
        at_once = max(CHUNK // (self.tile**2 * self.capacity), 1)
        if len(members) <= at_once:
            blended = jax.vmap(blend)(tiles)
        else:
            blended = jax.lax.map(jax.checkpoint(blend), tiles, batch_size=at_once)
        image = einops.rearrange(
            blended, "(r c) (y x) v -> (r y) (c x) v", r=self.grid[0], y=self.tile
        )
        return Rendered.of(image[: self.height, : self.width], overflow)

    def _blend(self, rows: jax.Array, middle: jax.Array) -> jax.Array:
        """Blends one tile's pixels [P, 5], from its Gaussians' rows [C, 11] and its middle [2].

        log α is a quadratic in the pixel's offset from the middle, so one matmul computes it.
        """
        u, v = (rows[:, :2] - middle).T
        xx, xy, yy, log_opacity = rows[:, 2:6].T
        du, dv = xx * u + xy * v, xy * u + yy * v
        quadratic = jnp.stack([log_opacity - (u * du + v * dv) / 2, du, dv, xx, xy, yy])
        x, y = pixel_centres(self.tile, self.tile).reshape(-1, 2).T - self.tile / 2
        terms = np.stack([np.ones_like(x), x, y, -x * x / 2, -x * y, -y * y / 2], axis=-1)
        log_alpha = jnp.matmul(terms, quadratic, precision="highest")
        alpha = jnp.exp(jnp.minimum(log_alpha, 0))
        return jnp.matmul(weights(alpha), rows[:, 6:], precision="highest")

    def _assign(self, splats: Splats) -> tuple[jax.Array, jax.Array]:
        """Assigns the Gaussians to tiles.

        Returns:
            The indices [T, C] of each tile's Gaussians from front to back, padded with G, and the
            number of overlaps that were left out.
        """
        count, tiles = len(splats.opacities), math.prod(self.grid)
        by_depth = front_to_back(splats)
        owner, tile, level, unlisted = self._pairs(jax.tree.map(lambda x: x[by_depth], splats))
        group = tile * LEVELS + level
        if (tiles + 1) * LEVELS * count < KEYS:  # XLA sorts one array several times as fast as two.
            group, owner = jnp.divmod(jnp.sort(group * count + owner, stable=False), count)
        else:
            group, owner = jax.lax.sort((group, owner), is_stable=False, num_keys=2)
        starts = jnp.searchsorted(group, np.arange(tiles + 1, dtype=np.uint32) * LEVELS)
        places = starts[:-1, None] + np.arange(self.capacity)
        ranks = jnp.where(places < starts[1:, None], owner[places], count)
        members = jnp.append(by_depth, count)[jnp.sort(ranks, stable=False)]
        return members, unlisted + jnp.maximum(jnp.diff(starts) - self.capacity, 0).sum()

    def _pairs(self, splats: Splats) -> tuple[jax.Array, ...]:
        """Lists the overlaps of Gaussians and tiles, in a list with room for 2 T C of them.

        Returns:
            Each overlap's Gaussian, tile and level of faintness, as three uint32 arrays [2 T C],
            and the number of overlaps that did not fit. An unused place has the tile T.
        """
        tiles, image_size = math.prod(self.grid), np.array([self.width, self.height])
        xx, xy, yy = splats.covariances.T
        # α reaches MIN_ALPHA only inside this box.
        room = jnp.log(jnp.maximum(splats.opacities / MIN_ALPHA, 1))
        reach = jnp.sqrt(2 * room[:, None] * jnp.stack([xx, yy], axis=-1))
        low = jnp.clip(jnp.ceil(splats.centres - reach - 0.5), 0, image_size).astype(int)
        high = jnp.clip(jnp.floor(splats.centres + reach - 0.5), -1, image_size - 1).astype(int)
        first, spans = low // self.tile, high // self.tile - low // self.tile + 1
        counts = jnp.where((low <= high).all(axis=-1) & (room > 0), spans.prod(axis=-1), 0)

        places = jnp.arange(2 * tiles * self.capacity)
        owner = jnp.repeat(jnp.arange(len(counts)), counts, total_repeat_length=len(places))
        offset = places - (jnp.cumsum(counts) - counts)[owner]
        across = jnp.maximum(spans[owner, 0], 1)
        cell = first[owner] + jnp.stack([offset % across, offset // across], axis=-1)

        # In a tile at a distance r, α is at most opacity·exp(-r² / 2λ), where λ is the larger
        # eigenvalue of the covariance.
        gap = jnp.abs((cell + 0.5) * self.tile - splats.centres[owner]) - (self.tile - 1) / 2
        largest = (xx + yy) / 2 + jnp.hypot((xx - yy) / 2, xy)
        margin = room[owner] - jnp.square(jnp.maximum(gap, 0)).sum(axis=-1) / (2 * largest[owner])
        used = (places < counts.sum()) & (margin >= 0)
        tile = jnp.where(used, cell[:, 1] * self.grid[1] + cell[:, 0], tiles)
        level = jnp.clip(LEVELS * (1 + margin / math.log(MIN_ALPHA)), 0, LEVELS - 1)
        unlisted = jnp.maximum(counts.sum() - len(places), 0)
        return owner.astype(jnp.uint32), tile.astype(jnp.uint32), level.astype(jnp.uint32), unlisted


def render_densely(gaussians: Gaussians, camera: Camera, height: int, width: int) -> Rendered:
    """Renders all G Gaussians at every pixel, as a baseline. Its memory grows as H W G."""
    splats = project(gaussians, camera, height, width)
    order = front_to_back(splats)
    centres, covariances, opacities, values = (x[order] for x in splats)
    x, y = jnp.unstack(pixel_centres(height, width)[:, :, None] - centres, axis=-1)  # [H, W, G]
    xx, xy, yy = inverse(covariances).T
    alpha = opacities * jnp.exp(-(xx * x * x + yy * y * y) / 2 - xy * x * y)
    blended = jnp.matmul(weights(alpha), values, precision="highest")
    return Rendered.of(blended, jnp.array(0))
