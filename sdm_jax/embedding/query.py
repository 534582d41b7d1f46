"""Outlines the shots of a video that is not in the folder that is searched."""

from pathlib import Path
from typing import Any

from sdm_jax.embedding import records
from sdm_jax.embedding.index import IndexedShot
from sdm_jax.errors import UserError
from sdm_jax.sdm.loading import load
from sdm_jax.sdm.tagging import similarity
from sdm_jax.sdm.tagging.shots import split_videos


def shots_of(
    video: Path, model: str | None, manifest: dict[str, Any], source_fps: float | None
) -> list[IndexedShot]:
    """Runs the model that a folder was made with over a video.

    Args:
        video: The query.
        model: Where that model is now. By default it is where it was then.
        manifest: The folder's manifest.
        source_fps: The rate of the query, if it states none.
    """
    encoder = load(model or manifest.get("model_path"))
    compared = similarity.compared_arrays(manifest)
    same = manifest["model"] in (encoder.digest, encoder.weights_digest)
    if compared["object"] == "object":
        readout = encoder.probes.get("object")
        same &= bool(readout and readout.bias.tolist() == manifest["probes"]["object"]["bias"])
    if not same:
        raise UserError(
            f"{video}: is not in the folder, so it needs the model that the folder was made with. "
            "Give that as --model."
        )
    (split,) = split_videos(encoder, [video], source_fps, window=manifest.get("window", 0))
    if split.error:
        raise split.error
    return records.indexed_shots(encoder, split, compared)
