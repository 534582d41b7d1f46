"""Turns a video that was read into a journal's record, and into an index's shots."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sdm_jax.embedding import index
from sdm_jax.embedding.index import IndexedShot, outlined
from sdm_jax.embedding.library import Record
from sdm_jax.errors import UserError
from sdm_jax.sdm.loading import load
from sdm_jax.sdm.trained import Encoder
from sdm_jax.tagging.shots import Video, read_videos, rows_of


def record_of(model: Encoder, video: Video, manifest: Mapping[str, Any]) -> Record:
    """Returns a video's `rows` of tags and its `outlines`, as JSON."""
    outlines = [
        [*shot[:3], {of: _to_text(x) for of, x in shot.outlines.items()}]
        for shot in _outlined(model, video, manifest)
    ]
    return dict(rows=rows_of(model, video), outlines=outlines)


def shots_of(record: Record) -> list[IndexedShot]:
    """Reads back the shots that `record_of` outlined."""
    return [
        IndexedShot(number, start, end, {of: _from_text(x) for of, x in outlines.items()})
        for number, start, end, outlines in record["outlines"]
    ]


def query_shots(
    path: Path, model: str | None, manifest: dict[str, Any], source_fps: float | None
) -> list[IndexedShot]:
    """Outlines a video that is not in a folder, with the model that the folder was made with.

    Args:
        path: The video.
        model: Where that model is now. By default it is where it was then.
        manifest: The folder's manifest.
        source_fps: The rate of the video, if it states none.
    """
    encoder = load(model or manifest.get("model_path"))
    same = manifest["model"] in (encoder.digest, encoder.weights_digest)
    if index.compared_arrays(manifest)["object"] == "object":
        readout = encoder.probes.get("object")
        same &= bool(readout and readout.bias.tolist() == manifest["probes"]["object"]["bias"])
    if not same:
        raise UserError(
            f"{path}: is not in the folder, so it needs the model that the folder was made with. "
            "Give that as --model."
        )
    (video,) = read_videos(encoder, [Video(path)], source_fps, window=manifest.get("window", 0))
    if video.error:
        raise video.error
    return _outlined(encoder, video, manifest)


def _outlined(model: Encoder, video: Video, manifest: Mapping[str, Any]) -> list[IndexedShot]:
    return outlined(video.arrays | model.motions(video.arrays), video.bounds, manifest)


def _to_text(outline: np.ndarray) -> str:
    return base64.b64encode(outline.astype("<f4").tobytes()).decode()


def _from_text(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<f4").reshape(index.PARTS, -1)
