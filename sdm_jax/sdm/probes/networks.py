"""Keeps a run's network readouts in its work directory.

A readout is valid only for the weights that it was fitted to, so the file holds their digest.
"""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
import xxhash

from sdm_jax.errors import check_format, named_damage
from sdm_jax.files import on_disk, write_atomically
from sdm_jax.sdm.readout import Readout

FORMAT_VERSION = 1
READOUTS = "readouts.safetensors"


def save(workdir: Path, model: str, readouts: Mapping[str, Readout]) -> None:
    """Saves the readouts that were fitted to the model whose digest is `model`."""
    tensors = {}
    for of, readout in readouts.items():
        for name, tensor in readout.tensors.items():
            tensors[f"{of}.{name}"] = tensor
    about = json.dumps({of: readout.about for of, readout in readouts.items()})
    metadata = dict(readouts_format=str(FORMAT_VERSION), model=model, about=about)
    metadata["checksum"] = _checksum(tensors)
    write_atomically(workdir / READOUTS, safetensors.numpy.save(tensors, metadata))


def restore(workdir: Path) -> tuple[str | None, dict[str, Readout]]:
    """Returns the digest of the readouts' model and the readouts, or (None, {}) without a file."""
    if not (path := workdir / READOUTS).exists():
        return None, {}
    damaged = f"{path}: is damaged. Delete it, and run `sdm train` again to fit the readouts anew."
    with named_damage(damaged, safetensors.SafetensorError):
        with on_disk(path) as local, safetensors.safe_open(local, framework="numpy") as file:
            metadata, tensors = file.metadata() or {}, safetensors.numpy.load_file(local)
        check_format(path, int(metadata["readouts_format"]), FORMAT_VERSION)
        if metadata["checksum"] != _checksum(tensors):
            raise safetensors.SafetensorError("the tensors fail their checksum")
        abouts = json.loads(metadata["about"])
        return metadata["model"], {
            of: Readout.take(tensors, f"{of}.", x) for of, x in abouts.items()
        }


def _checksum(tensors: Mapping[str, np.ndarray]) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(tensors[name].tobytes() for name in sorted(tensors)))
