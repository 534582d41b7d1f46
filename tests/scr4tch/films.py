"""Clips whose motion is known, for the tests of matching."""

import cv2
import numpy as np
from scipy import ndimage

from sdm_jax.scr4tch import synthetic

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
    return synthetic.render_natural("validation", 17, count, 192)


def panning(count, degrees, step, sway=0.0):
    """A camera with a lens of `degrees` across, which turns right by `step` degrees in each frame.

    With `sway`, its speed changes by that fraction, and its lower rows are exposed later.
    """
    scene, focal = texture(0, 400, 900), WIDTH / np.tan(np.radians(degrees) / 2)
    y, x = np.mgrid[-HEIGHT:HEIGHT, -WIDTH:WIDTH] + 0.5
    frames = []
    for t in range(count):
        time = t + (sway > 0) * 0.15 * y / HEIGHT
        yaw = np.radians(step) * (time - count / 2 + sway * np.sin(2 * time))
        z = focal * np.cos(yaw) - x * np.sin(yaw)
        places = 450 + focal * (x * np.cos(yaw) + focal * np.sin(yaw)) / z, 200 + focal * y / z
        frames.append(cv2.remap(scene, *np.float32(places), cv2.INTER_CUBIC))
    return np.array(frames)
