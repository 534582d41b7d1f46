"""Primary tokens of static scenes, and of flat pictures, that are never rendered.

Telling a step from a turn takes parallax, and a readout needs tens of thousands of scenes to learn
it. With matching, a primary token is a fit to the patches' displacements, and those follow from a
scene's depth and cameras. So we compute them, spoil them as matching would, and fit the token: a
scene then costs about a twentieth of a rendered one.

Axes: M pairs of frames, N patches, D width.
"""

import functools
import math

import jax
import numpy as np
from tqdm import tqdm

from sdm_jax.data.labels import Label
from sdm_jax.data.world import layout, raycast, truth
from sdm_jax.data.world.cameras import ASPECTS, FOCAL_LENGTH
from sdm_jax.evaluation.calibration.examples import Examples
from sdm_jax.sdm.matching import fitting, grid
from sdm_jax.sdm.matching.grid import places

FRAMES = 4
CHUNK = 100  # scenes per fit
FIRST_INDEX = 10**8  # among the training scenes, past any that is rendered
NOISE = 0.0013  # in frames: the typical error of a good match between nearby places


def camera_examples(scenes: int, width: int, patches: int) -> Examples:
    rng, tokens, motions = np.random.default_rng(0), [], []
    for start in tqdm(range(0, scenes, CHUNK), "Simulating", unit="hundred", mininterval=1):
        flows = []
        for index in range(start, min(start + CHUNK, scenes)):
            generator = layout.generator("train", FIRST_INDEX + index)
            scene = layout.draw_layout(generator, Label.STATIC_SCENE, FRAMES)
            depth, movers = raycast.depth_and_movers(scene, math.isqrt(patches))
            clip = truth.Geometry.of(scene, depth, movers)
            for order in (slice(None), slice(None, None, -1)):
                flows.append(truth.displacements(clip.frames(order), depth[order]))
                motions.append(truth.camera_motion(clip.frames(order)))
        tokens.append(_fitted(*_as_matched(rng, np.concatenate(flows)), width))
    return Examples.of(tokens, motions)


def picture_examples(count: int, width: int, patches: int) -> Examples:
    """Views that slide, turn and zoom over a flat picture, as in a slide show or an edited video.

    No camera that turns makes such a field, as it has no perspective. Viewers call it a pan all the
    same, so its truth is the turn that would move the middle of an ordinary lens's view as far.
    """
    rng = np.random.default_rng(1)
    aspect = rng.choice(list(ASPECTS), count, p=list(ASPECTS.values()))
    sides = np.minimum(np.column_stack([aspect, 1 / aspect]), 1)[:, None]  # over the longer one
    speed = np.exp(rng.uniform(np.log(0.002), np.log(0.25), (count, 1)))
    used = rng.uniform(size=(count, 4)) < [0.6, 0.5, 0.4, 0.2]
    yaw, pitch, zoom, roll = (speed * rng.normal(0, [1, 0.7, 0.7, 0.5], (count, 4)) * used).T
    later = ((places(patches) - 0.5) * sides) @ np.array([1, 1j])
    slide = FOCAL_LENGTH[0] * (yaw - 1j * pitch)
    moved = later - later * np.exp(1j * roll - zoom)[:, None] - slide[:, None]
    true = np.stack([moved.real, moved.imag], axis=-1) / sides
    chunks = np.split(true, range(1000, count, 1000))
    tokens = [
        _fitted(*_as_matched(rng, x, rng.uniform(0, 1, (len(x), 1, 1))), width) for x in chunks
    ]
    steps = np.column_stack([np.zeros((count, 2)), zoom])
    return Examples.of(tokens, [np.hstack([steps, np.degrees([yaw, pitch, roll]).T])])


@functools.partial(jax.jit, static_argnames="width")
def _fitted(displacement: jax.Array, precision: jax.Array, width: int) -> jax.Array:
    return fitting.least_squares(displacement, precision, grid.RIDGE + grid.bending(width // 2))


def _as_matched(
    rng: np.random.Generator, true: np.ndarray, noise: np.ndarray | float = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Noisy displacements [M, N, 2], and precisions [M, N, 3] that are low over whole regions."""
    pairs, patches, _ = true.shape
    regions = rng.normal(0, 0.7, (pairs, 10)) @ grid.polynomials(patches, 10).T
    odds = regions + rng.normal(0, 1.4, (pairs, patches)) + rng.normal(0, 1, (pairs, 1))
    in_view = (np.abs(places(patches) - true - 0.5) < 0.5).all(axis=-1)
    trust = (in_view / (1 + np.exp(-odds)))[..., None]
    speed = np.linalg.norm(true.clip(-1, 1), axis=-1, keepdims=True)
    # The matches of a frame with itself are nearly exact.
    spread = (
        noise
        * NOISE
        * np.exp(rng.normal(0, 0.5, (pairs, 1, 1)))
        * (np.tanh(500 * speed) + 15 * speed)
    )
    noisy = true.clip(-1, 1) + rng.normal(size=true.shape) * spread / np.sqrt(trust + 0.05)
    return noisy.astype(np.float32), (trust * [0.5, 0, 0.5]).astype(np.float32)
