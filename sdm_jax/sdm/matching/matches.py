"""Matching, which is ours and not the paper's: where each patch of a frame was in the frame before.

The backbone's features find each patch's match to the nearest patch, however far it has moved.
Lucas-Kanade steps on the frames' brightness then place it to a fraction of a pixel. Nothing here is
learned.

Axes: N patches of a square grid, C channels, W samples in a patch's window, A alternatives. Places
and displacements are (right, down), in the frame's widths and heights.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import einops
import jax
import jax.numpy as jnp
import numpy as np

from sdm_jax.sdm.matching.grid import (
    COARSE_WINDOW,
    CONTRAST_FLOOR,
    DAMPING,
    DISTANCE_PENALTY,
    FINE_WINDOW,
    neighbourhood,
    places,
)


class Matches(NamedTuple):
    """For each patch of the target frame, in float32."""

    displacement: jax.Array  # [..., N, 2], since the source frame
    error: jax.Array  # [..., N]: between the two windows; 0 if alike, and 2 if unrelated
    structure: jax.Array  # [..., N, 3]: xx, xy and yy of the window's structure tensor
    cosine: jax.Array  # [..., N]: between the patch's features and their best match


Step = Callable[[jax.Array], tuple[jax.Array, jax.Array]]  # to better displacements, and the error


def brightness(features: jax.Array, cells: int) -> jax.Array:
    """The square image that the last `cells`² channels of features [N, C] hold."""
    side, samples = math.isqrt(len(features)), features[:, -(cells**2) :]
    return einops.rearrange(samples, "(h w) (y x) -> (h y) (w x)", h=side, y=cells)


def sample(image: jax.Array, x: jax.Array | np.ndarray, y: jax.Array | np.ndarray) -> jax.Array:
    """Bilinear samples of a square image at places from 0 to 1. Its edge goes on for ever."""
    size = len(image)
    x, y = (jnp.clip(z * size - 0.5, 0, size - 1) for z in (x, y))
    column, row = (jnp.minimum(z.astype(jnp.int32), size - 2) for z in (x, y))
    # One gather for all four corners. With `map_coordinates`, matching takes half as long again.
    corners = jnp.stack([jnp.roll(image, -step) for step in (0, 1, size, size + 1)], axis=-1)
    found = corners.reshape(-1, 4).at[row * size + column].get(mode="clip")
    a, b, c, d = (found[..., i] for i in range(4))
    right, down = x - column, y - row
    return (1 - down) * (a + right * (b - a)) + down * (c + right * (d - c))


@jax.named_scope("matching")
def match_frames(features: jax.Array, cells: int) -> Matches:
    """[B, T - 1, N, ...] from features [B, T, N, C], whose last `cells`² are brightness."""
    features = jax.lax.stop_gradient(features.astype(jnp.float32))
    pairs = tuple(jax.lax.collapse(x, 0, 2) for x in (features[:, :-1], features[:, 1:]))
    match = functools.partial(match_pair, cells=cells)
    matches = jax.lax.platform_dependent(
        pairs,
        cpu=lambda pairs: jax.lax.map(lambda pair: match(*pair), pairs),  # One pair fits its cache.
        default=lambda pairs: jax.vmap(match)(*pairs),
    )
    clips, frames = features.shape[:2]
    return jax.tree.map(lambda x: x.reshape(clips, frames - 1, *x.shape[1:]), matches)


@jax.default_matmul_precision("highest")
def match_pair(source: jax.Array, target: jax.Array, cells: int) -> Matches:
    """From two frames' features [N, C]."""
    nearest, cosine = _nearest_patches(source[:, : -(cells**2)], target[:, : -(cells**2)])
    before, after = brightness(source, cells), brightness(target, cells)
    flat = jnp.zeros((len(source), 2, 2))

    step, _ = _lucas_kanade(_halved(before), _halved(after), COARSE_WINDOW, flat)
    own = step(step(nearest)[0])[0]
    typical = jnp.broadcast_to(jnp.median(own, axis=0), own.shape)
    displacement, _ = _best(step, jnp.stack([own, jnp.zeros_like(own), typical]))
    displacement, error = _best(step, _with_neighbours(displacement, flat))

    # The windows now follow the roll, zoom and slant that neighbouring matches show.
    jacobian = _jacobian(displacement, 1 / (error + 0.05))
    step, structure = _lucas_kanade(before, after, FINE_WINDOW, jacobian)
    displacement, _ = _best(step, _with_neighbours(displacement, jacobian))
    displacement, error = step(step(displacement)[0])
    return Matches(displacement, error, structure, cosine)


def _nearest_patches(source: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Displacements [N, 2] in whole patches, and their cosines [N]."""
    source, target = (x - x.mean(axis=0) for x in (source, target))
    source, target = (x * jax.lax.rsqrt((x * x).sum(1)[:, None] + 1e-6) for x in (source, target))
    place = places(len(source))
    score = target @ source.T - DISTANCE_PENALTY * _squared_distances(place)
    return place - jnp.asarray(place)[score.argmax(axis=1)], score.max(axis=1)


def _lucas_kanade(
    source: jax.Array, target: jax.Array, window: int, jacobian: jax.Array
) -> tuple[Step, jax.Array]:
    """A step that ignores changes of exposure, and the structure tensors [N, 3] that it uses.

    Args:
        source, target: Square images.
        jacobian: [N, 2, 2], how each displacement changes along x and along y.
    """
    size, place = len(target), places(len(jacobian))
    offset = (places(window**2).T[..., None] - 0.5) * window / size  # [2, W, 1]
    x, y = place.T[:, None] + offset  # [W, N]
    inside = ((x > 0) & (x < 1) & (y > 0) & (y < 1)).astype(np.float32)
    inside /= inside.sum(axis=0)

    def mean(values: jax.Array) -> jax.Array:
        return (inside * values).sum(axis=0)

    def centred(image: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        values = jax.lax.optimization_barrier(sample(image, x, y))  # or XLA samples it twice
        return values - mean(values)

    def gain(values: jax.Array) -> jax.Array:
        return jax.lax.rsqrt(mean(values**2) + CONTRAST_FLOOR**2)

    template, down, right = (centred(image, x, y) for image in (target, *jnp.gradient(target)))
    template, down, right = (values * gain(template) for values in (template, down, right))
    xx, xy, yy = mean(right * right), mean(right * down), mean(down * down)
    determinant = (xx + DAMPING) * (yy + DAMPING) - xy**2
    x, y = (z - (offset * jacobian[:, i].T[:, None]).sum(0) for i, z in enumerate((x, y)))

    def step(displacement: jax.Array) -> tuple[jax.Array, jax.Array]:
        seen = centred(source, x - displacement[:, 0], y - displacement[:, 1])
        gap = seen * gain(seen) - template
        a, b = mean(gap * right), mean(gap * down)
        change = jnp.stack([(yy + DAMPING) * a - xy * b, (xx + DAMPING) * b - xy * a], axis=1)
        return displacement + change / determinant[:, None] / size, mean(gap**2)

    return step, jnp.stack([xx, xy, yy], axis=1)


def _best(step: Step, alternatives: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each patch, a step from whichever of its displacements [A, N, 2] has the least error."""
    stepped, errors = jax.lax.map(step, alternatives)
    return stepped[errors.argmin(axis=0), np.arange(errors.shape[1])], errors.min(axis=0)


def _with_neighbours(displacement: jax.Array, jacobian: jax.Array) -> jax.Array:
    """[5, N, 2]: each patch's displacement, and what its four neighbours' suggest for it."""
    place, others = places(len(displacement)), neighbourhood(len(displacement))
    return displacement[others] + (jacobian * (place - place[others])[:, :, None]).sum(axis=-1)


def _jacobian(displacement: jax.Array, trust: jax.Array) -> jax.Array:
    """[N, 2, 2]: the slopes of a plane through the nearby displacements that resemble a patch's."""
    place = places(len(displacement))
    distances = _squared_distances(place)
    steepness = _squared_distances(displacement) / (distances / 16 + 1e-5)
    weights = np.exp(-distances * len(place) / 4.5) * trust / (1 + steepness) ** 2
    # Weighted means of (u, v, x, y) times (x, y, 1), and from them the covariances with (x, y).
    products = jnp.hstack([displacement, place])[:, :, None] * np.insert(place, 2, 1, 1)[:, None]
    moments = jnp.tensordot(weights / weights.sum(axis=1, keepdims=True), products, 1)
    covariance = moments[:, :, :2] - moments[:, :, 2:] * moments[:, None, 2:, 2]
    xx, xy, yy = covariance[:, 2, 0] + 3e-4, covariance[:, 2, 1], covariance[:, 3, 1] + 3e-4
    inverse = jnp.stack([yy, -xy, -xy, xx], axis=1).reshape(-1, 2, 2)
    return covariance[:, :2] @ inverse / (xx * yy - xy**2)[:, None, None]


def _squared_distances(points: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
    """[N, 2] to [N, N]."""
    x, y = points.T
    return (x[:, None] - x) ** 2 + (y[:, None] - y) ** 2


def _halved(image: jax.Array) -> jax.Array:
    return jax.image.resize(image, (max(len(image) // 2, 2),) * 2, "linear")
