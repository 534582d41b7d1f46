"""Turns a video's shots into the record that a journal keeps, and back into an index's shots."""

import base64
from collections.abc import Mapping

import numpy as np

from sdm_jax.embedding.index import IndexedShot
from sdm_jax.embedding.library import Record
from sdm_jax.sdm.tagging import similarity
from sdm_jax.sdm.tagging.shots import SplitVideo, rows_of
from sdm_jax.sdm.trained import Encoder


def indexed_shots(
    model: Encoder, video: SplitVideo, compared: Mapping[str, str]
) -> list[IndexedShot]:
    """Outlines the motion of each shot that has a transition, in the arrays named by `compared`."""
    shots = []
    for number, (shot, end) in enumerate(zip(video.shots, video.ends, strict=True)):
        if not shot.tokens:
            continue
        primary, residual = np.array(shot.tokens).swapaxes(0, 1)
        arrays = dict(primary=primary, residual=residual)
        if compared["object"] == "object":
            arrays["object"] = model.probes["object"](residual)
        outlines = {of: similarity.outline(arrays[name]) for of, name in compared.items()}
        shots.append(IndexedShot(number, shot.start, end, outlines))
    return shots


def record_of(model: Encoder, video: SplitVideo, compared: Mapping[str, str]) -> Record:
    """Returns a video's `rows` of tags and its `outlines`, as JSON."""
    outlines = [
        [*shot[:3], {of: _to_text(x) for of, x in shot.outlines.items()}]
        for shot in indexed_shots(model, video, compared)
    ]
    return dict(rows=rows_of(model, video), outlines=outlines)


def shots_of(record: Record) -> list[IndexedShot]:
    """Reads back the shots that `record_of` outlined."""
    return [
        IndexedShot(number, start, end, {of: _from_text(x) for of, x in outlines.items()})
        for number, start, end, outlines in record["outlines"]
    ]


def _to_text(outline: np.ndarray) -> str:
    return base64.b64encode(outline.astype("<f4").tobytes()).decode()


def _from_text(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<f4").reshape(similarity.PARTS, -1)
