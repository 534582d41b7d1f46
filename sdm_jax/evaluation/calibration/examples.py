"""Gathers what readouts are fitted on: a model's tokens of natural scenes, and the true motion.

Telling a translation from a rotation takes parallax, and a readout needs tens of thousands of
scenes to learn it. With matching, a primary token is a fit to the patches' displacements, and those
follow from a scene's depth and cameras. So for most examples we compute them, add the noise that
matching would, and fit the token. A scene then costs about a twentieth of a rendered one.

Axes: B clips, T frames, S = T - 1 transitions, M examples, N patches, D width, K columns of motion.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from tqdm import tqdm

from sdm_jax.data.sources.source import clip_name
from sdm_jax.data.store import Table
from sdm_jax.labels import Label
from sdm_jax.layers import grid
from sdm_jax.layers.grid import places
from sdm_jax.scenes.world import layout, raycast, truth
from sdm_jax.scenes.world.clips import render_clip
from sdm_jax.scenes.world.layout import ASPECTS, FOCAL_LENGTH
from sdm_jax.sdm.matching import fields, fitting
from sdm_jax.sdm.model import SDM, Params, Tokens
from sdm_jax.sdm.trained import Encoder
from sdm_jax.video.images import resize
from sdm_jax.video.sizes import longer_side

BATCH = 8  # The model reads this many clips at a time.
# Swapping left and right multiplies the columns of a motion by these signs.
MIRRORED = dict(camera=np.array([-1, 1, 1, -1, 1, -1]), object=np.array([-1, 1, 1]))

Read = Callable[[str, int], Any]  # It gives a scene's features [T, N, C], by its split and index.

SIMULATED_FRAMES = 4
SIMULATED_CHUNK = 100  # The tokens of this many scenes are fitted at once.
FIRST_INDEX = 10**8  # Simulated scenes are training scenes numbered past any that is rendered.
# This is the typical error of a good match between nearby places, as a fraction of the frame.
MATCH_NOISE = 0.0013


class Examples(NamedTuple):
    """The tokens of M transitions, and the true motion of each."""

    tokens: np.ndarray  # [M, D]
    motion: np.ndarray  # [M, K]

    @classmethod
    def of(cls, tokens: Sequence[np.ndarray], motions: Sequence[np.ndarray]) -> Self:
        """Concatenates the rows of several clips, and drops those whose motion is unknown."""
        x, y = (np.concatenate(arrays, dtype=np.float32) for arrays in (tokens, motions))
        known = np.isfinite(y).all(axis=1)
        return cls(x[known], y[known])

    def with_mirror_images(self, of: str) -> "Examples":
        """Appends each example with left and right swapped. `of` is "camera" or "object"."""
        signs = fields.mirror_signs(self.tokens.shape[1])[of == "object"]
        return Examples.of(
            [self.tokens, self.tokens * signs], [self.motion, self.motion * MIRRORED[of]]
        )


def stored(table: Table) -> Read:
    """Returns a reader of the natural scenes in a store."""
    rows = {name: row for row, name in enumerate(table.names)}

    def read(split: str, index: int) -> np.ndarray:
        codes, scales = table.read(rows[clip_name(split, index)])
        return codes * scales[:, None]

    return read


def rendered(model: Encoder) -> Read:
    """Returns a reader that renders each scene, and runs a model's backbone on it."""
    frames, size = model.config.data.frames, model.config.features.image_size
    features = jax.jit(model.features)

    def read(split: str, index: int) -> np.ndarray:
        clip = render_clip(split, index, frames, longer_side(size))
        return features(model.weights, resize(clip.frames, size))

    return read


def of_scenes(
    model: SDM, params: Params, read: Read, split: str, indices: range
) -> dict[str, Examples]:
    """Runs the model on some of a split's natural scenes, each played forwards and backwards.

    Returns:
        The primary tokens with the camera's motion under "camera", and the residual tokens with the
        object's motion under "object".
    """
    primary, residual, clips = [], [], []
    for start in tqdm(range(0, len(indices), BATCH), "Reading tokens", unit="batch", mininterval=1):
        chosen = indices[start : start + BATCH]
        features = np.array([read(split, index) for index in chosen])
        # The last batch is filled by repeating its clips, so that one compilation serves all.
        features = np.resize(features, (BATCH, *features.shape[1:]))
        scenes = [truth.geometry(split, index, features.shape[1]) for index in chosen]
        for order in (slice(None), slice(None, None, -1)):
            tokens = jax.device_get(_tokens(model, params, features[:, order]))
            primary += list(tokens.primary[: len(chosen)])
            residual += list(tokens.residual[: len(chosen)])
            clips += [scene.frames(order) for scene in scenes]
    return dict(
        camera=Examples.of(primary, [truth.camera_motion(clip) for clip in clips]),
        object=Examples.of(residual, [truth.object_motion(clip) for clip in clips]),
    )


@functools.partial(jax.jit, static_argnums=0)
def _tokens(model: SDM, params: Params, features: jax.Array) -> Tokens:
    return model.bind({"params": params})(features).tokens


def camera_examples(scenes: int, width: int, patches: int) -> Examples:
    """Simulates examples from static scenes, each played forwards and backwards.

    Args:
        scenes: The number of scenes, each of which has SIMULATED_FRAMES frames.
        width: The width D of a token.
        patches: The number N of patches in a frame.
    """
    rng, tokens, motions = np.random.default_rng(0), [], []
    for start in tqdm(
        range(0, scenes, SIMULATED_CHUNK), "Simulating", unit="hundred", mininterval=1
    ):
        flows = []
        for index in range(start, min(start + SIMULATED_CHUNK, scenes)):
            generator = layout.generator("train", FIRST_INDEX + index)
            scene = layout.draw_layout(generator, Label.STATIC_SCENE, SIMULATED_FRAMES)
            depth, movers = raycast.depth_and_movers(scene, math.isqrt(patches))
            clip = truth.Geometry.of(scene, depth, movers)
            for order in (slice(None), slice(None, None, -1)):
                flows.append(truth.displacements(clip.frames(order), depth[order]))
                motions.append(truth.camera_motion(clip.frames(order)))
        displacement, precision = _add_matching_noise(rng, np.concatenate(flows))
        tokens.append(_fit_tokens(displacement, precision, width))
    return Examples.of(tokens, motions)


def picture_examples(count: int, width: int, patches: int) -> Examples:
    """Simulates views that slide, rotate and zoom over a flat picture, as in an edited video.

    Slide shows have such motion too. No rotating camera makes such a field, as it has no
    perspective. Viewers call it a pan all the same, so its target is the rotation that would move
    the middle of an ordinary lens's view as far.

    Args:
        count: The number of examples.
        width: The width D of a token.
        patches: The number N of patches in a frame.
    """
    rng = np.random.default_rng(1)
    aspect = rng.choice(list(ASPECTS), count, p=list(ASPECTS.values()))
    # The frame's width and height are measured in units of its longer side.
    extent = np.minimum(np.column_stack([aspect, 1 / aspect]), 1)[:, None]
    speed = np.exp(rng.uniform(np.log(0.002), np.log(0.25), (count, 1)))
    used = rng.uniform(size=(count, 4)) < [0.6, 0.5, 0.4, 0.2]
    yaw, pitch, zoom, roll = (speed * rng.normal(0, [1, 0.7, 0.7, 0.5], (count, 4)) * used).T
    # Positions are complex numbers, so that one product both rotates and zooms them.
    later = ((places(patches) - 0.5) * extent) @ np.array([1, 1j])
    slide = FOCAL_LENGTH[0] * (yaw - 1j * pitch)
    moved = later - later * np.exp(1j * roll - zoom)[:, None] - slide[:, None]
    true = np.stack([moved.real, moved.imag], axis=-1) / extent
    tokens = []
    for chunk in np.split(true, range(1000, count, 1000)):
        noise = rng.uniform(0, 1, (len(chunk), 1, 1))
        displacement, precision = _add_matching_noise(rng, chunk, noise)
        tokens.append(_fit_tokens(displacement, precision, width))
    translations = np.column_stack([np.zeros((count, 2)), zoom])
    return Examples.of(tokens, [np.hstack([translations, np.degrees([yaw, pitch, roll]).T])])


@functools.partial(jax.jit, static_argnames="width")
def _fit_tokens(displacement: jax.Array, precision: jax.Array, width: int) -> jax.Array:
    return fitting.least_squares(
        displacement, precision, grid.RIDGE + grid.bending_stiffness(width // 2)
    )


def _add_matching_noise(
    rng: np.random.Generator, true: np.ndarray, noise: np.ndarray | float = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Degrades true displacements [M, N, 2] as matching would, with `noise` scaling the errors.

    Returns:
        Noisy displacements [M, N, 2], and precisions [M, N, 3] that are low over whole regions.
    """
    pairs, patches, _ = true.shape
    regions = rng.normal(0, 0.7, (pairs, 10)) @ grid.polynomials(patches, 10).T
    logits = regions + rng.normal(0, 1.4, (pairs, patches)) + rng.normal(0, 1, (pairs, 1))
    in_view = (np.abs(places(patches) - true - 0.5) < 0.5).all(axis=-1)
    confidence = (in_view / (1 + np.exp(-logits)))[..., None]
    speed = np.linalg.norm(true.clip(-1, 1), axis=-1, keepdims=True)
    # The matches of a frame with itself are nearly exact.
    level = noise * MATCH_NOISE * np.exp(rng.normal(0, 0.5, (pairs, 1, 1)))
    std = level * (np.tanh(500 * speed) + 15 * speed)
    noisy = true.clip(-1, 1) + rng.normal(size=true.shape) * std / np.sqrt(confidence + 0.05)
    return noisy.astype(np.float32), (confidence * [0.5, 0, 0.5]).astype(np.float32)
