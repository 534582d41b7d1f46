"""The probes that travel with a model, and what their numbers mean."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sdm_jax.sdm.probes.results import TaskResult
from sdm_jax.sdm.readout import Readout, own_motion

KUBRIC, RAY_CAST = "Kubric scenes", "ray-cast scenes of one solid on a patterned ground"
WORLD = "rendered rooms, streets and fields"
# What each task's probe reads and was fitted on. Of those that were probed, the first is used.
SOURCES = dict(
    dl3dv=("camera", "DL3DV videos of static scenes"),
    kubric_camera=("camera", KUBRIC),
    synthetic_camera=("camera", RAY_CAST),
    kubric_object=("object", KUBRIC),
    synthetic_object=("object", RAY_CAST),
)
STEPS = ("right", "down", "forward")
TURNS = ("yaw_right_deg", "pitch_up_deg", "roll_clockwise_deg")


def choose(results: Sequence[TaskResult]) -> dict[str, Readout]:
    """By what they read: "camera" or "object"."""
    probed, readouts = {result.name: result for result in results}, {}
    for task, (of, fitted_on) in SOURCES.items():
        if task in probed and of not in readouts:
            readouts[of] = _readout(probed[task], of, fitted_on)
    return readouts


def describe_columns(
    names: Sequence[str], truth: np.ndarray, predicted: np.ndarray
) -> list[dict[str, Any]]:
    """Each column's standard deviation and standardised MSE, from test examples [M, K]."""
    deviations = np.maximum(truth.std(axis=0), 1e-9)
    errors = np.square((predicted - truth) / deviations).mean(axis=0)
    return [
        dict(name=name, deviation=float(deviation), mse=float(error))
        for name, deviation, error in zip(names, deviations, errors, strict=True)
    ]


def _readout(result: TaskResult, of: str, fitted_on: str) -> Readout:
    assert result.truth is not None and result.predicted is not None and result.probe is not None
    truth, predicted = result.truth, result.predicted
    names: Sequence[str]
    if of == "camera":
        names, axes = (*STEPS, *TURNS), "the camera's in the earlier frame"
        truth, predicted = own_motion(truth), own_motion(predicted)
    elif result.axes == "camera":
        names, axes = STEPS, "the camera's in the later frame"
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
