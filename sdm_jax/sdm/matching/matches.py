"""Matching finds where each patch was in the frame before. It is ours and not the paper's.

The backbone's features find each patch's match to the nearest patch, however far it has moved.
Lucas-Kanade steps on the frames' brightness then refine it to a fraction of a pixel. Nothing here
is learned.

Axes: N patches of a square grid, C channels, W samples in a patch's window, A alternatives.
Positions and displacements are (right, down), as fractions of the frame's width and height.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import einops
import jax
import jax.numpy as jnp
import numpy as np

from sdm_jax.layers import grid


class Matches(NamedTuple):
    """The match in the source frame of each patch of the target frame, in float32.

    Attributes:
        displacement: How far the patch has moved since the source frame, [..., N, 2].
        error: The error [..., N] between the two windows. It is 0 if alike, and 2 if unrelated.
        structure: The xx, xy and yy entries [..., N, 3] of the window's structure tensor.
        cosine: The cosine similarity [..., N] between the patch's features and their best match.
    """

    displacement: jax.Array
    error: jax.Array
    structure: jax.Array
    cosine: jax.Array


# A Lucas-Kanade step takes displacements, and returns better ones and the error of those it took.
Step = Callable[[jax.Array], tuple[jax.Array, jax.Array]]


def brightness(features: jax.Array, cells: int) -> jax.Array:
    """Returns the square image that the last `cells`² channels of features [N, C] hold."""
    side, samples = math.isqrt(len(features)), features[:, -(cells**2) :]
    return einops.rearrange(samples, "(h w) (y x) -> (h y) (w x)", h=side, y=cells)


def sample(image: jax.Array, x: jax.Array | np.ndarray, y: jax.Array | np.ndarray) -> jax.Array:
    """Samples a square image bilinearly at positions from 0 to 1. Outside, its edge repeats."""
    size = len(image)
    x, y = (jnp.clip(z * size - 0.5, 0, size - 1) for z in (x, y))
    column, row = (jnp.minimum(z.astype(jnp.int32), size - 2) for z in (x, y))
    # One gather reads all four corners. With `map_coordinates`, matching takes 1.5 times as long.
    corners = jnp.stack([jnp.roll(image, -step) for step in (0, 1, size, size + 1)], axis=-1)
    found = corners.reshape(-1, 4).at[row * size + column].get(mode="clip")
    a, b, c, d = (found[..., i] for i in range(4))
    right, down = x - column, y - row
    return (1 - down) * (a + right * (b - a)) + down * (c + right * (d - c))


@jax.named_scope("matching")
def match_frames(features: jax.Array, cells: int) -> Matches:
    """Matches each frame to the one before it, and returns arrays [B, T - 1, N, ...].

    Args:
        features: The clips' features [B, T, N, C], whose last `cells`² channels are brightness.
        cells: The number of brightness samples along a patch's side.
    """
    features = jax.lax.stop_gradient(features.astype(jnp.float32))
    pairs = tuple(jax.lax.collapse(x, 0, 2) for x in (features[:, :-1], features[:, 1:]))
    match = functools.partial(match_pair, cells=cells)
    matches = jax.lax.platform_dependent(
        pairs,
        # A CPU takes the pairs one at a time, because one pair fits in its cache.
        cpu=lambda pairs: jax.lax.map(lambda pair: match(*pair), pairs),
        default=lambda pairs: jax.vmap(match)(*pairs),
    )
    clips, frames = features.shape[:2]
    return jax.tree.map(lambda x: x.reshape(clips, frames - 1, *x.shape[1:]), matches)


@functools.partial(jax.jit, static_argnames="cells")  # It is slow to trace.
@jax.default_matmul_precision("highest")
def match_pair(source: jax.Array, target: jax.Array, cells: int) -> Matches:
    """Matches each patch of the target frame to the source frame, given their features [N, C]."""
    nearest, cosine = _nearest_patches(source[:, : -(cells**2)], target[:, : -(cells**2)])
    before, after = brightness(source, cells), brightness(target, cells)
    zero_jacobian = jnp.zeros((len(source), 2, 2))

    step, _ = _lucas_kanade(_halved(before), _halved(after), grid.COARSE_WINDOW, zero_jacobian)
    own, _ = step(nearest)
    own, _ = step(own)
    typical = jnp.broadcast_to(jnp.median(own, axis=0), own.shape)
    displacement, _ = _best(step, jnp.stack([own, jnp.zeros_like(own), typical]))
    displacement, error = _best(step, _with_neighbours(displacement, zero_jacobian))

    # The windows now follow the roll, zoom and slant that neighbouring matches show.
    jacobian = _jacobian(displacement, 1 / (error + 0.05))
    step, structure = _lucas_kanade(before, after, grid.FINE_WINDOW, jacobian)
    displacement, _ = _best(step, _with_neighbours(displacement, jacobian))
    displacement, _ = step(displacement)
    displacement, error = step(displacement)
    return Matches(displacement, error, structure, cosine)


def _nearest_patches(source: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the displacement [N, 2] from each patch's most similar one, and their cosine [N]."""
    source, target = (x - x.mean(axis=0) for x in (source, target))
    source, target = (x * jax.lax.rsqrt((x * x).sum(1)[:, None] + 1e-6) for x in (source, target))
    place = grid.places(len(source))
    score = target @ source.T - grid.DISTANCE_PENALTY * _squared_distances(place)
    return place - jnp.asarray(place)[score.argmax(axis=1)], score.max(axis=1)


def _lucas_kanade(
    source: jax.Array, target: jax.Array, window: int, jacobian: jax.Array
) -> tuple[Step, jax.Array]:
    """Builds a Lucas-Kanade step that ignores changes of exposure.

    Args:
        source: The earlier frame's brightness, as a square image.
        target: The later frame's brightness.
        window: The side of each patch's window, in samples.
        jacobian: How each displacement changes along x and along y, [N, 2, 2].

    Returns:
        The step, and the structure tensors [N, 3] that it uses.
    """
    size, place = len(target), grid.places(len(jacobian))
    offset = (grid.places(window**2).T[..., None] - 0.5) * window / size  # [2, W, 1]
    x, y = place.T[:, None] + offset  # [W, N]
    inside = ((x > 0) & (x < 1) & (y > 0) & (y < 1)).astype(np.float32)
    inside /= inside.sum(axis=0)

    def mean(values: jax.Array) -> jax.Array:
        return (inside * values).sum(axis=0)

    def centred(image: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        # Without the barrier, XLA samples the image twice.
        values = jax.lax.optimization_barrier(sample(image, x, y))
        return values - mean(values)

    def gain(values: jax.Array) -> jax.Array:
        return jax.lax.rsqrt(mean(values**2) + grid.CONTRAST_FLOOR**2)

    template, down, right = (centred(image, x, y) for image in (target, *jnp.gradient(target)))
    template, down, right = (values * gain(template) for values in (template, down, right))
    xx, xy, yy = mean(right * right), mean(right * down), mean(down * down)
    determinant = (xx + grid.DAMPING) * (yy + grid.DAMPING) - xy**2
    x = x - (offset * jacobian[:, 0].T[:, None]).sum(0)
    y = y - (offset * jacobian[:, 1].T[:, None]).sum(0)

    def step(displacement: jax.Array) -> tuple[jax.Array, jax.Array]:
        seen = centred(source, x - displacement[:, 0], y - displacement[:, 1])
        gap = seen * gain(seen) - template
        a, b = mean(gap * right), mean(gap * down)
        change = jnp.stack(
            [(yy + grid.DAMPING) * a - xy * b, (xx + grid.DAMPING) * b - xy * a], axis=1
        )
        return displacement + change / determinant[:, None] / size, mean(gap**2)

    return step, jnp.stack([xx, xy, yy], axis=1)


def _best(step: Step, alternatives: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Steps each patch from the one of its displacements [A, N, 2] that has the least error."""
    stepped, errors = jax.lax.map(step, alternatives)
    return stepped[errors.argmin(axis=0), np.arange(errors.shape[1])], errors.min(axis=0)


def _with_neighbours(displacement: jax.Array, jacobian: jax.Array) -> jax.Array:
    """Returns each patch's displacement and the four that its neighbours suggest, [5, N, 2]."""
    place, others = grid.places(len(displacement)), grid.neighbourhood(len(displacement))
    return displacement[others] + (jacobian * (place - place[others])[:, :, None]).sum(axis=-1)


def _jacobian(displacement: jax.Array, trust: jax.Array) -> jax.Array:
    """Returns the slopes [N, 2, 2] of a plane fitted to nearby, similar displacements."""
    place = grid.places(len(displacement))
    distances = _squared_distances(place)
    steepness = _squared_distances(displacement) / (distances / 16 + 1e-5)
    weights = np.exp(-distances * len(place) / 4.5) * trust / (1 + steepness) ** 2
    # The weighted means of (u, v, x, y) times (x, y, 1) give the covariances with (x, y).
    products = jnp.hstack([displacement, place])[:, :, None] * np.insert(place, 2, 1, 1)[:, None]
    moments = jnp.tensordot(weights / weights.sum(axis=1, keepdims=True), products, 1)
    covariance = moments[:, :, :2] - moments[:, :, 2:] * moments[:, None, 2:, 2]
    xx, xy, yy = covariance[:, 2, 0] + 3e-4, covariance[:, 2, 1], covariance[:, 3, 1] + 3e-4
    inverse = jnp.stack([yy, -xy, -xy, xx], axis=1).reshape(-1, 2, 2)
    return covariance[:, :2] @ inverse / (xx * yy - xy**2)[:, None, None]


def _squared_distances(points: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
    """Returns the squared distance [N, N] between every two of the points [N, 2]."""
    x, y = points.T
    return (x[:, None] - x) ** 2 + (y[:, None] - y) ** 2


def _halved(image: jax.Array) -> jax.Array:
    return jax.image.resize(image, (max(len(image) // 2, 2),) * 2, "linear")
