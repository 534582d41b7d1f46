"""Reprojects a view's pixels: lifts them by their depth, and looks them up in its neighbours.

Axes: N views, of which S are sources that have a depth; J neighbours, H and W pixels, C channels.
"""

import einops
import jax
import jax.numpy as jnp
import numpy as np

from sdm_jax.scr4tch.geometry import Camera

REACH = 3  # A view's neighbours are at most this many frames before or after it.


def bilinear(image: jax.Array, pixels: jax.Array) -> jax.Array:
    """Samples an image [H, W, C] at pixels (x, y) [..., 2], giving [..., C]. The border repeats."""
    # `map_coordinates` gives the same values, but no gradient across the centres of the last row
    # and column, which is where those pixels land when the camera stands still.
    height, width, _ = image.shape
    last = np.array([width - 1, height - 1])
    place = jnp.clip(pixels - 0.5, 0, last)
    corner = jnp.minimum(jnp.floor(place), last - 1)
    x, y = jnp.unstack(corner.astype(int), axis=-1)
    u, v = jnp.split(place - corner, 2, -1)
    top, bottom = ((1 - u) * image[row, x] + u * image[row, x + 1] for row in (y, y + 1))
    return (1 - v) * top + v * bottom


def warp(
    images: jax.Array,
    cameras: Camera,
    sources: np.ndarray,
    depth: jax.Array,
    moves: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Warps the neighbours of each source view into that view.

    Args:
        images: All views, [N, H, W, C].
        cameras: Their cameras, [N].
        sources: The indices of the source views, [S].
        depth: The sources' depth, [S, H, W].
        moves: How the sources' points have moved at each view's time, [N, S, H, W, 3], as
            `Camera.lift` takes it. Without it, the scene is static.

    Returns:
        What each neighbour shows at the source's pixels, [S, J, H, W, C], and where that is valid,
        [S, J, H, W]. It is valid if the neighbour is within REACH and has the point in its view.
    """
    count, height, width, _ = images.shape
    gaps = np.abs(np.arange(count) - sources[:, None])
    neighbours = np.argsort(gaps, kind="stable")[:, 1 : 2 * REACH + 1]
    near = np.take_along_axis(gaps, neighbours, axis=1) <= REACH

    def look(
        source: Camera, z: jax.Array, move: jax.Array | None, image: jax.Array, camera: Camera
    ) -> tuple[jax.Array, jax.Array]:
        pixels, in_front = camera.project(source.lift(z, move), height, width)
        inside = ((pixels >= 0) & (pixels <= np.array([width, height]))).all(axis=-1)
        return bilinear(image, pixels), in_front & inside

    moves = None if moves is None else moves[neighbours, np.arange(len(sources))[:, None]]
    seen, valid = jax.vmap(jax.vmap(look, (None, None, 0, 0, 0)))(
        cameras.at(sources), depth, moves, images[neighbours], cameras.at(neighbours)
    )
    return seen, valid & near[..., None, None]


@jax.named_scope("reprojection")
def reprojection_loss(
    frames: jax.Array,
    moving: jax.Array,
    cameras: Camera,
    sources: np.ndarray,
    depth: jax.Array,
    scales: int,
    moves: jax.Array | None = None,
) -> jax.Array:
    """Returns the mean absolute difference between the sources and their warped neighbours.

    A pixel counts as far as it is static in both views.

    Args:
        frames: All views, [N, H, W, 3].
        moving: Their motion masks, [N, H, W].
        cameras: Their cameras, [N].
        sources: The indices of the source views, [S].
        depth: The sources' depth, [S, H, W].
        scales: How many image scales to average over. Each is half the size of the one before.
        moves: The sources' moves, as `warp` takes them.
    """
    # A fourth channel says how static each pixel is, so that it is warped with the colours.
    images = jnp.concatenate([frames, 1 - moving[..., None]], axis=-1)
    losses = []
    for _ in range(scales):
        own = images[sources, None]
        seen, valid = warp(images, cameras, sources, depth, moves)
        weight = jax.lax.stop_gradient(valid * own[..., 3] * seen[..., 3])
        losses.append(weighted_mean(jnp.abs(own - seen)[..., :3].mean(axis=-1), weight))
        images, moves = jax.tree.map(_halve, (images, moves))
        depth = _halve(depth[..., None])[..., 0]
    return jnp.stack(losses).mean()


@jax.named_scope("reprojection")
def reprojection_error(
    frames: jax.Array, cameras: Camera, sources: np.ndarray, depth: jax.Array
) -> jax.Array:
    """Returns each source pixel's squared error [S, H, W], averaged over its valid neighbours."""
    seen, valid = warp(frames, cameras, sources, depth)
    errors = jnp.square(frames[sources, None] - seen).mean(axis=-1)
    return (valid * errors).sum(axis=1) / jnp.maximum(valid.sum(axis=1), 1)


def smoothness_loss(frames: jax.Array, depth: jax.Array) -> jax.Array:
    """Penalises changes in disparity between adjacent pixels, less so where the colour changes.

    The frames are [S, H, W, 3] and the depth is [S, H, W]. Disparity is divided by its mean.
    """
    disparity = 1 / depth / (1 / depth).mean(axis=(1, 2), keepdims=True)
    terms = [
        jnp.abs(jnp.diff(disparity, axis=axis))
        * jnp.exp(-2 * jnp.abs(jnp.diff(frames, axis=axis)).mean(axis=-1))
        for axis in (1, 2)
    ]
    return terms[0].mean() + terms[1].mean()


def weighted_mean(values: jax.Array, weights: jax.Array) -> jax.Array:
    """Returns a weighted mean. Weights that sum to less than 1 shrink it towards 0."""
    return (weights * values).sum() / jnp.maximum(weights.sum(), 1)


def _halve(images: jax.Array) -> jax.Array:
    return einops.reduce(images, "... (h 2) (w 2) c -> ... h w c", "mean")
