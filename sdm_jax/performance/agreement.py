"""Checks a device's loss and gradients against those that a CPU computes in float32."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sdm_jax.errors import UserError, first_line
from sdm_jax.labels import Label
from sdm_jax.sdm.learner import Learner
from sdm_jax.sdm.workload import SdmWorkload

PLAIN, CUDNN = "plain attention", "cuDNN attention"
# These relative errors pass. They allow for bfloat16, which a TPU uses for float32 products too.
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 0.01, 0.05


def check_agreement(workload: SdmWorkload) -> dict[str, dict[str, Any]]:
    """Compares the workload's first device with the CPU, on one random clip of each label.

    Returns:
        A row for plain attention and, if the device and the model allow it, one for cuDNN's. Each
        says whether it `agrees`, and has either the figures of `compare` or an `error`.
    """
    try:
        cpu = jax.devices("cpu")[0]
    except RuntimeError as error:
        raise UserError(
            "JAX_PLATFORMS: leaves out the CPU, which is the reference. Unset it."
        ) from error
    with_flash = {"speed.flash_attention": True, "deterministic": False}
    few = SdmWorkload.of_clips(workload.config, len(Label), with_flash)
    # The head has its full size, so that the loss depends on the prediction.
    learner = dataclasses.replace(few.learner, pattern=tuple(Label), head_gain=1.0)
    learners = {PLAIN: _with(learner, flash=False)}
    if learner.model.flash or (learner.vit.flash and few.config.data.feed == "frames"):
        learners[CUDNN] = learner
    batch = few.random_batch()._replace(labels=np.array(list(Label), np.int32))
    arguments = (jax.jit(learner.init)(jax.random.key(0)), batch, *few.random_constants())

    def run(learner: Learner, device: Any) -> Any:
        loss_and_gradients = jax.jit(jax.value_and_grad(learner.loss))
        return jax.device_get(loss_and_gradients(*jax.device_put(arguments, device)))

    rows = {}
    with ThreadPoolExecutor() as pool:  # The programs compile at the same time.
        expected = pool.submit(run, _with(learner, flash=False, dtype=jnp.float32), cpu)
        found = {name: pool.submit(run, x, jax.devices()[0]) for name, x in learners.items()}
        for name, result in found.items():
            if failure := result.exception():
                rows[name] = dict(agrees=False, error=first_line(failure))
            else:
                rows[name] = compare(result.result(), expected.result())
    return rows


def compare(found: tuple[Any, Any], expected: tuple[Any, Any]) -> dict[str, Any]:
    """Compares two pairs of a loss and its gradients.

    Returns:
        Whether they agree, the relative `loss_error`, and the largest relative `gradient_error` of
        any part of the model, with the name of that `part`. An error that is not finite is None.
    """
    errors = {}
    for part, gradient in expected[1].items():
        difference = optax.tree.norm(optax.tree.sub(found[1][part], gradient))
        errors[part] = float(difference) / max(float(optax.tree.norm(gradient)), 1e-30)
    worst = max(errors, key=lambda part: np.nan_to_num(errors[part], nan=np.inf))
    figures = dict(loss_error=abs(float(found[0] / expected[0]) - 1), gradient_error=errors[worst])
    agrees = figures["loss_error"] <= LOSS_TOLERANCE and errors[worst] <= GRADIENT_TOLERANCE
    finite = {name: x if np.isfinite(x) else None for name, x in figures.items()}
    return dict(agrees=agrees, part=worst, **finite)


def _with(learner: Learner, **fields: Any) -> Learner:
    model, vit = learner.model.clone(**fields), learner.vit.clone(**fields)
    return dataclasses.replace(learner, model=model, vit=vit)
