"""`sdm export`: writes a model as a folder that PyTorch loads without JAX."""

import logging
from pathlib import Path

from sdm_jax.export import folder
from sdm_jax.files import named_errors
from sdm_jax.sdm.loading import load

log = logging.getLogger(__name__)


def run(model: str | None, out: Path, without_backbone: bool = False) -> int:
    encoder = load(model)
    with named_errors(out, "--out"):
        folder.write(encoder, out, with_backbone=not without_backbone)
    probes = " and ".join(encoder.probes) or "no"
    log.info("The model of step %d is in %s, with %s probes.", encoder.step, out, probes)
    return 0
