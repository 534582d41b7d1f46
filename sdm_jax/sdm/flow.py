"""Reads from a transition's tokens how the picture moves, so that it can be drawn.

Axes: G points along a side of the frame, D width. Displacements are (right, down), as fractions of
the frame's width and height.
"""

import jax.numpy as jnp
import numpy as np
from scipy import ndimage

from sdm_jax.reporting.arrows import Flow
from sdm_jax.sdm.matching import fields
from sdm_jax.sdm.matching.grid import places
from sdm_jax.sdm.tagging.reading import FOCAL_LENGTH
from sdm_jax.sdm.trained import Encoder, Motion

SIDE = 48  # Fields are evaluated at this many points along each side.
SMALLEST_PART = 0.25  # A part of a mask is drawn if its area is at least this share of the largest.


def has_fields(model: Encoder) -> bool:
    """Returns whether the model's tokens stand for displacement fields."""
    return model.config.model.matching or model.config.model.warping


def has_flow(model: Encoder) -> bool:
    """Returns whether anything says what motion the model's tokens stand for."""
    return has_fields(model) or "camera" in model.probes or _has_object_probe(model)


def read_flow(model: Encoder, motion: Motion, aspect: float) -> Flow:
    """Returns the picture's motion in one transition, from the tokens' fields or else from probes.

    Args:
        model: The model that gave the tokens.
        motion: The transition's tokens, each [D].
        aspect: The width of the video's picture over its height.
    """
    if has_fields(model):
        return _from_fields(model, motion)
    extent = np.array([aspect, 1]) / max(aspect, 1)  # the frame's size, in its longer side
    camera = shift = None
    if "camera" in model.probes:
        camera = pose_field(model.probes["camera"](motion.primary), extent)
    if _has_object_probe(model):
        shift = FOCAL_LENGTH * model.probes["object"](motion.residual)[:2] / extent
    return Flow(camera, shift)


def pose_field(pose: np.ndarray, extent: np.ndarray) -> np.ndarray:
    """Returns the displacements [G, G, 2] that a small move of a pinhole camera causes.

    Args:
        pose: The camera's translation and rotation [6], as a camera readout gives them. The scene
            is taken to be flat, and one unit away.
        extent: The frame's width and height, in units of its longer side.
    """
    x, y = ((places(SIDE**2) - 0.5) * extent / FOCAL_LENGTH).T
    (right, down, forward), (yaw, pitch, roll) = pose[:3], np.radians(pose[3:])
    u = forward * x - right - yaw * (1 + x * x) + pitch * x * y + roll * y
    v = forward * y - down + pitch * (1 + y * y) - yaw * x * y - roll * x
    return (FOCAL_LENGTH * np.column_stack([u, v]) / extent).reshape(SIDE, SIDE, 2)


def _from_fields(model: Encoder, motion: Motion) -> Flow:
    primary, residual = map(jnp.asarray, motion)
    if not model.config.model.matching:
        layers = (model.params[f"{x}_displacement"]["coefficients"] for x in Motion._fields)
        primary, residual = (
            token @ layer["kernel"] + layer["bias"]
            for token, layer in zip(motion, layers, strict=True)
        )
    camera = np.asarray(fields.polynomial_field(primary, SIDE**2)).reshape(SIDE, SIDE, 2)
    logits = np.asarray(fields.mask_logits(residual, SIDE**2))
    # A readout gives exactly zero when nothing moves, whatever parallax the mask has picked up.
    still = "object" in model.probes and not model.probes["object"](motion.residual).any()
    if still or logits.max() <= 0:
        return Flow(camera)
    region = _without_specks(logits.reshape(SIDE, SIDE))
    shift = np.asarray(fields.residual_field(residual, SIDE**2))[region.ravel() > 0].mean(axis=0)
    return Flow(camera, shift, region)


def _without_specks(logits: np.ndarray) -> np.ndarray:
    """Removes from a mask's logits [G, G] the small parts that its cosine basis adds by ringing."""
    parts, _ = ndimage.label(logits > 0)
    areas = np.bincount(parts.ravel())
    return np.where(areas[parts] < SMALLEST_PART * areas[1:].max(), -np.abs(logits), logits)


def _has_object_probe(model: Encoder) -> bool:
    """Returns whether the model has an object probe whose axes are the camera's."""
    probe = model.probes.get("object")
    return probe is not None and probe.about["columns"][0]["name"] == "object_right"
