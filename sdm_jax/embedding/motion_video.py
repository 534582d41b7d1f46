"""Makes a video with the motion that its tokens stand for drawn as arrows and a region.

Axes: G points along a side of the frame, D width. Displacements are (right, down), as fractions of
the frame's width and height.
"""

import io
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from sdm_jax.layers.grid import places
from sdm_jax.reporting.maps import movie
from sdm_jax.sdm.matching import fields
from sdm_jax.sdm.trained import Encoder, Motion
from sdm_jax.tagging.evidence import FOCAL_LENGTH, pose_flows
from sdm_jax.video.bars import without_bars
from sdm_jax.video.cuts import Picture
from sdm_jax.video.reading import iter_frames

SHOWN_FPS = 12  # The video plays at the multiple of the model's rate that is nearest to this.
ARROW_SECONDS = 1.0  # An arrow shows the distance that is covered in this time.

SIDE = 48  # Fields are evaluated at this many points along each side.
SMALLEST_PART = 0.25  # A part of a mask is drawn if its area is at least this share of the largest.

CAMERA, OBJECT, WHITE = (70, 200, 255), (255, 150, 20), (255, 255, 255)
LONGER_SIDE, SPACING = 864, 72  # in pixels, of the picture and of the grid of arrows
SHORTEST = 3  # pixels; a shorter arrow is drawn as a dot
FINER = 2  # Arrows are drawn this many times too large and then reduced, which smooths their edges.

Colour = tuple[int, int, int]


class Flow(NamedTuple):
    """How the picture moves in one transition. What is unknown or absent is None."""

    camera: np.ndarray | None = None  # [G, G, 2]: the displacements that the camera causes
    shift: np.ndarray | None = None  # [2]: the object's displacement against the background
    region: np.ndarray | None = None  # [G, G]: above 0 where the object is in the later frame


def motion_video(
    model: Encoder,
    video: Path,
    marked: Sequence[Picture],
    first: int = 0,
    source_fps: float | None = None,
) -> bytes:
    """Returns an MP4 of part of a video, at its own aspect, with its motion drawn on it.

    Args:
        model: A model for which `has_flow` holds.
        video: The file or the folder of images. It is read again, at its own size.
        marked: Consecutive frames of it at the model's rate and size, with their cuts.
        first: The index of the first of those frames in the video.
        source_fps: The rate of a folder of images, or of a file that states none.
    """
    fps, motions = model.config.features.fps, motions_within_shots(model, marked)
    steps = max(round(SHOWN_FPS / fps), 1)
    stream = iter_frames(video, steps * fps, None, source_fps=source_fps)
    frames = itertools.islice(without_bars(stream), first * steps, None)
    buffer = io.BytesIO()
    with movie(buffer, steps * fps) as show:
        for t, motion in enumerate(motions, first):
            flow = None
            for step, frame in enumerate(itertools.islice(frames, steps)):
                picture, phase = fitted(frame), step / steps
                if motion is not None:
                    flow = flow or read_flow(model, motion, picture.width / picture.height)
                    picture = with_motion(picture, flow, phase, ARROW_SECONDS * fps)
                show(captioned(picture, _caption(model, flow, (t + phase) / fps)))
    return buffer.getvalue()


def motions_within_shots(model: Encoder, marked: Sequence[Picture]) -> list[Motion | None]:
    """Returns each transition's tokens, or None if it spans a cut. Each shot starts afresh."""
    cuts = [t for t, x in enumerate(marked) if t and x.cut is not None]
    shots = np.split(np.array([x.frame for x in marked]), cuts)
    motions: list[Motion | None] = []
    for shot in model.encode_batch(shots):
        motions += [*map(Motion, *shot), None]
    return motions[:-1]


def _caption(model: Encoder, flow: Flow | None, time: float) -> list[list[tuple[str, Colour]]]:
    """Returns lines that give the time, and name what is drawn in its own colour."""
    line = [(f"{time:.1f} s", WHITE)]
    if flow is None:
        return [[*line, ("cut", WHITE)]]
    if flow.camera is not None:
        line.append(("picture moved by the camera", CAMERA))
    if flow.shift is not None:
        line.append(("moving object", OBJECT))
    if has_fields(model):
        return [line]
    return [[("From linear probes: lengths are rough, and the object has no place", WHITE)], line]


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
    flows = pose_flows((places(SIDE**2) - 0.5) * extent / FOCAL_LENGTH)
    flow = flows @ np.concatenate([pose[:3], np.radians(pose[3:])])
    return (FOCAL_LENGTH * flow / extent).reshape(SIDE, SIDE, 2)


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


def fitted(frame: np.ndarray) -> Image.Image:
    """Resizes a frame [H, W, 3] so that its longer side is LONGER_SIDE, and both sides are even."""
    height, width = (
        max(2 * round(x * LONGER_SIDE / max(frame.shape[:2]) / 2), 2) for x in frame.shape[:2]
    )
    return Image.fromarray(frame).resize((width, height), Image.Resampling.BICUBIC, reducing_gap=2)


def with_motion(picture: Image.Image, flow: Flow, phase: float, gain: float) -> Image.Image:
    """Returns a copy of a picture with motion drawn on it.

    Args:
        picture: A frame from within the transition.
        flow: The transition's motion.
        phase: Where the frame lies in the transition, from 0 at its start to 1 at its end.
        gain: An arrow is this many times as long as its displacement.
    """
    size, page = np.array(picture.size), picture.copy()
    inside, centre = np.zeros(size[::-1], bool), size / 2
    if flow.region is not None:
        inside = _region(flow, picture.size, phase)
        page.paste(OBJECT, mask=Image.fromarray(np.uint8(70) * inside))
        page.paste(OBJECT, mask=Image.fromarray(inside & ~ndimage.minimum_filter(inside, 5)))
        centre = _deepest(inside) if inside.any() else centre
    layer = Image.new("RGBA", tuple(FINER * size))
    draw = ImageDraw.Draw(layer)
    if flow.camera is not None:
        across, down = ((np.arange(n) + 0.5) / n for n in np.maximum(size // SPACING, 1))
        points = np.stack(np.meshgrid(across, down), axis=-1).reshape(-1, 2)
        vectors = gain * size * _sampled(flow.camera, points)
        # One factor shortens them all, so that a fast zoom still looks like a zoom.
        vectors /= max(np.linalg.norm(vectors, axis=1).max() / (0.9 * SPACING), 1)
        for point, vector in zip(points * size, vectors, strict=True):
            if not inside[int(point[1]), int(point[0])]:
                _arrow(draw, point, vector, CAMERA, 2)
    if flow.shift is not None:
        vector = gain * size * flow.shift
        _arrow(draw, centre, vector / max(np.hypot(*vector) / (3 * SPACING), 1), OBJECT, 5)
    layer = layer.reduce(FINER)
    page.paste(layer, mask=layer)
    return page


def captioned(picture: Image.Image, lines: Sequence[Sequence[tuple[str, Colour]]]) -> Image.Image:
    """Returns a picture with lines of text over its foot, each made of coloured phrases."""
    page, font = picture.copy(), ImageFont.load_default(14)
    draw = ImageDraw.Draw(page)
    for row, phrases in enumerate(lines):
        x, y = 8.0, page.height - 20 * (len(lines) - row) - 4
        for text, colour in phrases:
            width = font.getlength(text)
            draw.rectangle((x - 6, y - 1, x + width + 6, y + 18), "black")
            draw.text((x, y), text, colour, font)
            x += width + 12
    return page


def _sampled(field: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Interpolates a field [G, G, 2] at (x, y) points [P, 2], which run from 0 to 1."""
    where = (points * len(field) - 0.5).T[::-1]
    axes = [ndimage.map_coordinates(field[..., i], where, order=1, mode="nearest") for i in (0, 1)]
    return np.column_stack(axes)


def _region(flow: Flow, size: tuple[int, int], phase: float) -> np.ndarray:
    """Returns the object's pixels [H, W], moved back from the transition's end to `phase`."""
    assert flow.camera is not None and flow.shift is not None and flow.region is not None
    travel = flow.shift + flow.camera[flow.region > 0].mean(axis=0)
    back = (phase - 1) * travel[::-1] * len(flow.region)
    logits = ndimage.shift(flow.region.astype(np.float32), back, order=1, mode="nearest")
    return np.asarray(Image.fromarray(logits).resize(size, Image.Resampling.BICUBIC)) > 0


def _deepest(inside: np.ndarray, step: int = 8) -> np.ndarray:
    """Returns the (x, y) point that is farthest inside a region. Its centroid may lie outside."""
    depth = ndimage.distance_transform_edt(np.pad(inside[::step, ::step], 1))[1:-1, 1:-1]
    return step * np.array(np.unravel_index(depth.argmax(), depth.shape))[::-1]


def _arrow(
    draw: ImageDraw.ImageDraw, middle: np.ndarray, vector: np.ndarray, colour: Colour, width: int
) -> None:
    """Draws an arrow about its middle, with a dark edge that shows on any background."""
    length = float(np.hypot(*vector))
    for fill, thickness in (((0, 0, 0), FINER * (width + 2)), (colour, FINER * width)):
        if length < SHORTEST:
            draw.circle(tuple(FINER * middle), 0.75 * thickness, fill)
            continue
        tail, tip = FINER * (middle - vector / 2), FINER * (middle + vector / 2)
        back = FINER * vector / length * min(4 * width + 1, max(0.6 * length, 2 * width))
        side = 0.6 * back[::-1] * [1, -1]
        for stroke in ([tail, tip], [tip - back + side, tip, tip - back - side]):
            draw.line([tuple(x) for x in stroke], fill, thickness, joint="curve")
