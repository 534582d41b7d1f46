"""`sdm export`: writes a model as a folder. PyTorch loads that of SDM without JAX."""

import contextlib
import json
import logging
from pathlib import Path

from sdm_jax.errors import MALFORMED
from sdm_jax.export import folder
from sdm_jax.files import as_path, named_errors
from sdm_jax.scr4tch import trained
from sdm_jax.scr4tch.rules import SCR4TCH
from sdm_jax.sdm.loading import load
from sdm_jax.training import workdir

log = logging.getLogger(__name__)


def run(model: str | None, out: Path, without_backbone: bool = False) -> int:
    if model and _is_scr4tch(model):
        network = trained.load(trained.find(model))
        with named_errors(out, "--out"):
            trained.export(out, network.config, network.step, network.params)
        log.info("The Scr4tch model of step %d is in %s.", network.step, out)
        return 0
    encoder = load(model)
    with named_errors(out, "--out"):
        folder.write(encoder, out, with_backbone=not without_backbone)
    probes = " and ".join(encoder.probes) or "no"
    log.info("The model of step %d is in %s, with %s probes.", encoder.step, out, probes)
    return 0


def _is_scr4tch(model: str) -> bool:
    """Whether `model` names Scr4tch's built-in model, or a run or an export of Scr4tch."""
    with contextlib.suppress(OSError, *MALFORMED):  # SDM's loader names what is wrong.
        return json.loads((as_path(model) / workdir.RECORD).read_bytes())["model"] == SCR4TCH
    return trained.is_export(trained.find(model) if model == SCR4TCH else as_path(model))
