"""Clips whose motion is known, for the tests of matching."""

import numpy as np
from scipy import ndimage

from sdm_jax.scr4tch import world

HEIGHT, WIDTH, SIDE, STEP = 96, 160, 32, 6


def texture(seed, height=HEIGHT, width=WIDTH):
    noise = np.random.default_rng(seed).normal(size=(height, width, 3))
    rough = sum(sigma * ndimage.gaussian_filter(noise, (sigma, sigma, 0)) for sigma in (1.5, 4))
    return np.clip(128 + 110 * rough, 0, 255).astype(np.uint8)


def sliding(count, seed=0):
    """A fixed camera, and a square that moves STEP pixels right in each frame. Frames and masks."""
    frames = np.repeat(texture(seed)[None], count, axis=0)
    masks = np.zeros(frames.shape[:-1], bool)
    for t in range(count):
        place = t, slice(30, 30 + SIDE), slice(40 + STEP * t, 40 + STEP * t + SIDE)
        frames[place], masks[place] = texture(seed + 1, SIDE, SIDE), True
    return frames, masks


def walking(count):
    """A static natural scene in which the camera turns and steps."""
    return world.Filmed("validation", 17, count, 192).render()
