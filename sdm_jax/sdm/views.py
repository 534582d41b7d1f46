"""The paper's four figures of what a model predicts, and a video of its stages."""

import io
from collections.abc import Iterator

import numpy as np
from PIL import Image

from sdm_jax.reporting import maps
from sdm_jax.reporting.movie import movie
from sdm_jax.sdm.rollouts import Explained, explain, roll_out
from sdm_jax.sdm.trained import Encoder

COLUMNS = 6  # frames in a figure
AHEAD = 3  # steps of extrapolation
CAPTIONS = dict(
    pca="PCA of the true features, and of each frame's prediction from the one before",
    stage_errors="Distance to the true features in the PCA's space; brighter is worse",
    extrapolation="The last tokens, applied again and again to the model's own prediction",
    swapping="One clip's tokens, applied to another clip's first frame",
)
STAGES = ("no change", "after primary", "after residual")


def figures(
    encoder: Encoder, frames: np.ndarray, other: np.ndarray | None = None, start: float = 0
) -> dict[str, Image.Image]:
    """By the names of CAPTIONS, from the first of frames [T, H, W, 3] and another clip's first."""
    clip = explain(encoder, frames[:COLUMNS])
    times = [f"{start + t / encoder.config.features.fps:g} s" for t in range(COLUMNS + AHEAD)]
    views = dict(pca=_pca(clip), stage_errors=_errors(clip))
    views["extrapolation"] = _extrapolation(encoder, clip)
    if other is not None:
        views["swapping"] = _swapping(encoder, clip, other)
    return {
        name: maps.grid(CAPTIONS[name], times[: max(map(len, rows.values()))], rows)
        for name, rows in views.items()
    }


def video(encoder: Encoder, frames: np.ndarray, start: float = 0) -> bytes:
    """An MP4 with a picture for each transition, at the model's rate."""
    clip, fps = explain(encoder, frames), encoder.config.features.fps
    with movie(buffer := io.BytesIO(), fps) as show:
        for page in _pages(clip, start, fps):
            show(page)
    return buffer.getvalue()


def stage_errors(clip: Explained) -> np.ndarray:
    """[STAGES, S, N]: each patch's distance to its target, in the three principal components."""
    true, once, twice = maps.principal(clip.features, clip.once, clip.twice)
    return np.linalg.norm(np.stack([true[:-1], once, twice]) - true[1:], axis=-1)


def _pca(clip: Explained) -> maps.Rows:
    true, once, twice = maps.colours(clip.features, clip.once, clip.twice)
    rows = {"frame": list(clip.frames), "features": true}
    return rows | {STAGES[1]: [None, *once], STAGES[2]: [None, *twice]}


def _errors(clip: Explained) -> maps.Rows:
    errors = stage_errors(clip)
    scale = max(np.percentile(errors, 99), 1e-12)
    return {"frame": list(clip.frames)} | {
        f"{stage}\nmean {x.mean():.3f}": [None, *map(maps.heat, x / scale, clip.frames[1:])]
        for stage, x in zip(STAGES, errors, strict=True)
    }


def _extrapolation(encoder: Encoder, clip: Explained) -> maps.Rows:
    """The model sees only the first frames, so that the later ones can check it."""
    seen = max(len(clip.frames) - AHEAD, 2)
    tokens = clip.tokens[seen - 2][None].repeat(AHEAD + 1, axis=0)
    true, ahead = maps.colours(clip.features, roll_out(encoder, clip.features[seen - 2], tokens))
    label = f"rolled out, having\nseen {seen} frames"
    return {"frame": list(clip.frames), "features": true, label: [*[None] * (seen - 1), *ahead]}


def _swapping(encoder: Encoder, clip: Explained, other: np.ndarray) -> maps.Rows:
    firsts = (clip.features[0], explain(encoder, other[None]).features[0])
    own, swapped = maps.colours(
        *(np.array([x, *roll_out(encoder, x, clip.tokens)]) for x in firsts)
    )
    return {
        "motion from": list(clip.frames),
        "on its own\nfirst frame": own,
        "other clip": [other],
        "on that frame": swapped,
    }


def _pages(clip: Explained, start: float, fps: float) -> Iterator[Image.Image]:
    frames, true, once, twice = _pca(clip).values()
    _, *errors = _errors(clip).values()
    for t in range(1, len(frames)):
        rows = {
            "prediction": [true[t], true[t - 1], once[t], twice[t]],
            "frame, and\neach error": [frames[t], *(x[t] for x in errors)],
        }
        yield maps.grid(f"{start + t / fps:.1f} s", ["truth", *STAGES], rows)
