"""Finds a trained model in the package, a work directory or an export, or on the hub."""

import dataclasses
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from sdm_jax.backbones.backbone import Backbone
from sdm_jax.data.projection import Projection
from sdm_jax.errors import UserError
from sdm_jax.files import as_path, in_bucket
from sdm_jax.sdm import exports, probe_results, run_readouts
from sdm_jax.sdm.hub import CONFIG, fetch
from sdm_jax.sdm.trained import Encoder, untrained
from sdm_jax.training import workdir
from sdm_jax.training.checkpoints import restore_params
from sdm_jax.training.metrics import read_metrics

MODEL = "sdm"
# The models in the package: "builtin" is our own design, and "small" the paper's architecture.
PACKAGED = {name: Path(__file__).parents[1] / name for name in ("builtin", "small")}
BACKBONE, PROJECTION = "backbone.safetensors", "projection.safetensors"


def load(model_dir: str | Path | None = None) -> Encoder:
    """Loads a trained SDM.

    The models in the package download their backbone at first use. A work directory, or an export
    that holds its backbone, needs no network, store or config file.

    Args:
        model_dir: A work directory, whose newest checkpoint is loaded; an export's folder; or an
            export's Hugging Face name, OWNER/NAME. Unless a folder has that name, "builtin" gives
            the built-in model, as None does, and "small" a small one of the paper's architecture.

    Returns:
        An `Encoder`, which turns videos into motion tokens.

    Raises:
        UserError: If the model cannot be found, is damaged, or needs a newer sdm-jax.
    """
    if model_dir is None or (model_dir in PACKAGED and not Path(model_dir).is_dir()):
        return exports.read(PACKAGED[str(model_dir or "builtin")])
    folder = as_path(model_dir) if in_bucket(model_dir) else fetch(model_dir)
    if (folder / CONFIG).exists() and not (folder / workdir.RECORD).exists():
        return exports.read(folder)
    return load_run(folder)


def location(model_dir: str | Path | None) -> str | None:
    """Returns an argument of `load` in a form that holds from any current folder."""
    if model_dir is None or in_bucket(model_dir) or not as_path(model_dir).is_dir():
        return None if model_dir is None else str(model_dir)
    return str(as_path(model_dir).resolve())


def load_run(folder: Path) -> Encoder:
    """Loads a work directory's newest checkpoint, with its readouts and scores."""
    record = read_run(folder)
    config = ConfigDict(record["config"])
    backbone = Backbone.restore(folder / BACKBONE)
    projection = read_projection(folder, config)
    if digests(backbone, projection) != record["features"]:
        raise UserError(
            f"{folder}: its backbone or projection is not the one it was trained with. "
            "Copy the whole work directory again."
        )
    model, shapes = untrained(config, backbone)
    step = workdir.saved_step(folder)
    params = restore_params(folder / workdir.CHECKPOINTS, step, shapes)

    run = Encoder(config, step, backbone, projection, model, params, probes={}, history={})
    results = probe_results.restore_all(folder, step, run.digest)
    rows = [row for row in read_metrics(folder) if row["step"] == step]
    held_out: dict[str, Any] = {}
    for row in rows:
        held_out.update({name: x for name, x in row.items() if name.startswith("held_out")})
    scores: list[dict[str, Any]] = []
    for result in results:
        scores.extend(score._asdict() for score in result.scores if score.headline)
    history = dict(
        data={source: x["share"] for source, x in record["data"].items()},
        held_out=held_out,
        scores=scores,
        parent=record.get("parent"),
    )
    fitted_to, readouts = run_readouts.restore(folder)
    probes = readouts if readouts and fitted_to == run.digest else run_readouts.choose(results)
    return dataclasses.replace(run, probes=probes, history=history)


def read_run(folder: Path) -> dict[str, Any]:
    """Returns a run's record. Raises UserError if the run has no checkpoint yet."""
    record = workdir.read_record(folder, MODEL)
    if not workdir.saved_step(folder):
        raise UserError(f"{folder}: has no checkpoint yet. Train until config.checkpoint_every.")
    return record


def read_projection(folder: Path, config: ConfigDict) -> Projection | None:
    """Returns the projection saved in a work directory, or None if its config uses none."""
    return Projection.restore(folder / PROJECTION) if config.features.projection else None


def digests(backbone: Backbone, projection: Projection | None) -> dict[str, str | None]:
    """Returns the digests of the backbone and projection that make a model's features."""
    return dict(backbone=backbone.digest, projection=projection.digest if projection else None)
