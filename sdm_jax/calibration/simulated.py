"""Primary tokens of static scenes that are never rendered.

Telling a step from a turn takes parallax, and a readout needs tens of thousands of scenes to learn
it. With matching, a primary token is a fit to the patches' displacements, and those follow from a
scene's depth and cameras. So we compute them, spoil them as matching would, and fit the token: a
scene then costs about a thirtieth of a rendered one.

Axes: M pairs of frames, N patches, D width.
"""

import math

import jax
import numpy as np
from tqdm import tqdm

from sdm_jax.calibration.examples import Examples
from sdm_jax.data.world import layout, raycast, truth
from sdm_jax.labels import Label
from sdm_jax.model import fitting, grid
from sdm_jax.model.grid import places

FRAMES = 4
CHUNK = 100  # scenes per fit
FIRST_INDEX = 10**8  # among the training scenes, past any that is rendered
NOISE = 0.0013  # in frames: the typical error of a good match between nearby places


def camera_examples(scenes: int, width: int, patches: int) -> Examples:
    rng, tokens, motions = np.random.default_rng(0), [], []
    stiffness = grid.RIDGE + grid.bending(width // 2)
    fit = jax.jit(fitting.least_squares)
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
        tokens.append(np.asarray(fit(*_as_matched(rng, np.concatenate(flows)), stiffness)))
    return Examples.of(tokens, motions)


def _as_matched(rng: np.random.Generator, true: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Noisy displacements [M, N, 2], and precisions [M, N, 3] that are low over whole regions."""
    pairs, patches, _ = true.shape
    regions = rng.normal(0, 0.7, (pairs, 10)) @ grid.polynomials(patches, 10).T
    odds = regions + rng.normal(0, 1.4, (pairs, patches)) + rng.normal(0, 1, (pairs, 1))
    in_view = (np.abs(places(patches) - true - 0.5) < 0.5).all(axis=-1)
    trust = (in_view / (1 + np.exp(-odds)))[..., None]
    speed = np.linalg.norm(true.clip(-1, 1), axis=-1, keepdims=True)
    # The matches of a frame with itself are nearly exact.
    spread = NOISE * np.exp(rng.normal(0, 0.5, (pairs, 1, 1))) * (np.tanh(500 * speed) + 15 * speed)
    noisy = true.clip(-1, 1) + rng.normal(size=true.shape) * spread / np.sqrt(trust + 0.05)
    return noisy.astype(np.float32), (trust * [0.5, 0, 0.5]).astype(np.float32)
