"""A run's readouts: those in its work directory, or else the best of `sdm probe`'s probes.

A readout is valid only for the weights that it was fitted to, so the file holds their digest.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import xxhash

from sdm_jax.errors import check_format, named_damage
from sdm_jax.files import read_tensors, write_atomically
from sdm_jax.sdm.probe_results import TaskResult
from sdm_jax.sdm.readout import Readout, own_motion

KUBRIC, RAY_CAST = "Kubric scenes", "ray-cast scenes of one solid on a patterned ground"
WORLD = "rendered rooms, streets and fields"
# This gives the motion that each task's probe reads, and the data that it was fitted on. For each
# kind of motion, the first task here that has been probed is used.
SOURCES = dict(
    dl3dv=("camera", "DL3DV videos of static scenes"),
    kubric_camera=("camera", KUBRIC),
    synthetic_camera=("camera", RAY_CAST),
    kubric_object=("object", KUBRIC),
    synthetic_object=("object", RAY_CAST),
)
TRANSLATIONS = ("right", "down", "forward")
ROTATIONS = ("yaw_right_deg", "pitch_up_deg", "roll_clockwise_deg")

FORMAT_VERSION = 1
READOUTS = "readouts.safetensors"


def choose(results: Sequence[TaskResult]) -> dict[str, Readout]:
    """Returns a readout for "camera" motion and one for "object" motion, where each was probed."""
    probed, readouts = {result.name: result for result in results}, {}
    for task, (of, fitted_on) in SOURCES.items():
        if task in probed and of not in readouts:
            readouts[of] = _readout(probed[task], of, fitted_on)
    return readouts


def describe_columns(
    names: Sequence[str], truth: np.ndarray, predicted: np.ndarray
) -> list[dict[str, Any]]:
    """Returns each column's standard deviation and standardised MSE on test examples [M, K]."""
    stds = np.maximum(truth.std(axis=0), 1e-9)
    errors = np.square((predicted - truth) / stds).mean(axis=0)
    return [
        dict(name=name, deviation=float(std), mse=float(error))
        for name, std, error in zip(names, stds, errors, strict=True)
    ]


def _readout(result: TaskResult, of: str, fitted_on: str) -> Readout:
    assert result.truth is not None and result.predicted is not None and result.probe is not None
    truth, predicted = result.truth, result.predicted
    names: Sequence[str]
    if of == "camera":
        names, axes = (*TRANSLATIONS, *ROTATIONS), "the camera's in the earlier frame"
        truth, predicted = own_motion(truth), own_motion(predicted)
    elif result.axes == "camera":
        names, axes = TRANSLATIONS, "the camera's in the later frame"
    else:
        names, axes = ("x", "y", "z"), "the world's, with z up"
    (score,) = (x for x in result.scores if x.headline and x.descriptor == result.token)
    about = dict(
        of=of,
        task=result.name,
        fitted_on=fitted_on,
        axes=axes,
        unit=result.unit,
        validated_mse=score.validated,
        columns=describe_columns([f"{of}_{name}" for name in names], truth, predicted),
    )
    probe = result.probe.astype(np.float32)
    return Readout(probe[:-1], probe[-1], about)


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
    metadata, tensors = read_tensors(path, damaged)
    with named_damage(damaged):
        check_format(path, int(metadata["readouts_format"]), FORMAT_VERSION)
        if metadata["checksum"] != _checksum(tensors):
            raise ValueError("the tensors fail their checksum")
        abouts = json.loads(metadata["about"]).items()
        return metadata["model"], {of: Readout.take(tensors, f"{of}.", x) for of, x in abouts}


def _checksum(tensors: Mapping[str, np.ndarray]) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(tensors[name].tobytes() for name in sorted(tensors)))
