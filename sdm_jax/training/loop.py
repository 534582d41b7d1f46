"""Trains any task, from the start or from the work directory's last checkpoint."""

import contextlib
import logging
import math
from collections.abc import Generator
from pathlib import Path
from typing import Any, Protocol

import jax
from jax.sharding import Mesh
from ml_collections import ConfigDict
from tqdm import tqdm

from sdm_jax.config import compile_cache
from sdm_jax.errors import UserError, named_exhaustion
from sdm_jax.files import optional_upload
from sdm_jax.training import hosts, sharding, watching
from sdm_jax.training.checkpoints import Checkpoints
from sdm_jax.training.metrics import Metrics, WandbLog
from sdm_jax.training.optimizer import Optimizer
from sdm_jax.training.step import State, Trainer
from sdm_jax.training.watching import Meter, SkipWatch
from sdm_jax.training.workdir import CHECKPOINTS

LESS_MEMORY = (
    "Raise config.speed.accumulate, or set config.speed.remat=true; "
    "`sdm plan --compile` shows the effect."
)

log = logging.getLogger(__name__)


class Task(Protocol):
    """What the loop needs of a model: its weights, its loss and its data.

    A task may also have a dict `optimizer_settings`, with further fields for its `Optimizer`,
    and a method `review(step, metrics)`, which sees each evaluation.
    """

    @property
    def constants(self) -> tuple[Any, ...]:
        """The arrays that `loss` needs and that are not trained. Every device has them whole."""

    def init(self, key: jax.Array) -> Any:
        """Returns freshly initialised weights."""

    def loss(self, params: Any, batch: Any, *constants: Any) -> Any:
        """Returns a microbatch's mean loss, or that and a dict of other means to log."""

    def batches(self, steps: range) -> Generator[Any]:
        """Yields each step's sharded batch, which must not depend on where the range starts."""

    def evaluate(self, params: Any) -> dict[str, float]:
        """Returns metrics on held-out data, by the names under which they are logged."""


def train(task: Task, config: ConfigDict, mesh: Mesh, workdir: Path, initial: Any = None) -> None:
    """Runs the steps that remain, with logging, evaluation and checkpoints.

    Every process calls this, and the first writes the logs. On SIGTERM it saves and returns.

    Args:
        task: The model and its data.
        config: It gives the schedule, the optimiser, and the intervals of logs and checkpoints.
        mesh: The devices to train on.
        workdir: The run's folder. If it has a checkpoint, training resumes from the newest.
        initial: The weights of a new run, on the host. They default to the task's fresh ones.
    """
    optimizer = Optimizer.of(config, task)
    trainer = trainer_of(task, optimizer, mesh, sharding.microbatches(config, mesh.size))
    schedule = sharding.replicate(optimizer.schedule, mesh)
    with contextlib.ExitStack() as stack:

        def closing(thing: Any) -> Any:
            return stack.enter_context(contextlib.closing(thing))

        stack.enter_context(named_exhaustion(LESS_MEMORY))
        stop_asked = stack.enter_context(hosts.stop_requests())
        checkpoints = closing(Checkpoints(workdir / CHECKPOINTS, config.keep_checkpoints))
        start, first = checkpoints.latest or 0, hosts.is_first()
        if start >= config.steps:
            log.info("%s is at step %d already. Raise config.steps to go on.", workdir, start)
            return
        state = _first_state(trainer, checkpoints, config.seed, initial)
        metrics = closing(Metrics(workdir, start)) if first else None
        mirror = closing(WandbLog(config, workdir)) if first and config.get("wandb") else None
        batches = closing(task.batches(range(start, config.steps)))
        bar = tqdm(None, "Training", config.steps, initial=start, mininterval=1, disable=not first)
        stack.enter_context(bar)
        traced = _traced_steps(config, start) if first else range(0)
        trace = stack.enter_context(contextlib.ExitStack())
        meter = Meter(config.batch_size)
        previous, skips = None, SkipWatch()

        for step in range(start + 1, config.steps + 1):
            with jax.profiler.StepTraceAnnotation(watching.STEP, step_num=step):
                batch = meter.wait_for(batches)
                with compile_cache.current_scopes(bool(traced)):
                    state, outputs = trainer.step(state, batch, *task.constants, **schedule)
                # One step late, so that the devices always have the next step queued.
                _check_finite(previous, step - 1, checkpoints)
                if previous:
                    skips.add(previous, step - 1)
            if step == config.steps:
                skips.add(outputs, step, last=True)
            previous = outputs
            checkpoints.check()
            bar.update()
            if step in traced[-1:]:
                jax.block_until_ready(state)
                with optional_upload(workdir, "the trace"):
                    trace.close()

            last, stop = step == config.steps, stop_asked(step)
            evaluate = last or step % config.eval_every == 0
            evaluate |= step == 1 and config.get("eval_at_start", True)
            if evaluate or step == 1 or step % config.log_every == 0:
                row = _check_finite(outputs, step, checkpoints) | meter.read()
                row["learning_rate"] = float(optimizer.rate(step - 1))
                if evaluate:
                    row |= _evaluate(task, state, step, checkpoints)
                elif step == 1:
                    log.info("Step 1: loss %.4f", row.get("loss", math.nan))
                for output in filter(None, (metrics, mirror)):
                    output.write(step, row)
                bar.set_postfix(loss=f"{row.get('loss', math.nan):.4f}", refresh=False)
                meter.reset()
            if last or stop or step % config.checkpoint_every == 0:
                _check_finite(outputs, step, checkpoints)
                if metrics:
                    metrics.sync()
                checkpoints.save(step, **state._asdict())
            if stop:
                break
            if step + 1 in traced[:1]:
                program = trainer.step.lower(state, batch, *task.constants, **schedule).compile()
                jax.block_until_ready(state)
                trace.enter_context(watching.tracing(workdir / watching.PROFILE, program))
    if step < config.steps:  # Only now is the checkpoint whole and the progress bar closed.
        log.warning(
            "Stopped by SIGTERM at step %d of %d, which is saved in %s. The run is not finished: "
            "the same command resumes it.",
            *(step, config.steps, workdir),
        )


def trainer_of(task: Task, optimizer: Optimizer, mesh: Mesh, accumulate: int) -> Trainer:
    """Returns the task's trainer, which serves any schedule."""
    return Trainer(task.init, task.loss, optimizer.build(), mesh, accumulate)


def _traced_steps(config: ConfigDict, start: int) -> range:
    """Returns the steps to trace. A process's first step compiles, so it is never among them."""
    if not config.profile_steps:
        return range(0)
    first, last = config.profile_steps
    if not (steps := range(max(first, start + 2), min(last, config.steps) + 1)):
        log.warning(
            "config.profile_steps: nothing is traced. Choose among steps %d to %d.",
            *(start + 2, config.steps),
        )
    return steps


def _first_state(trainer: Trainer, checkpoints: Checkpoints, seed: int, initial: Any) -> State:
    """Restores the newest checkpoint, or else initialises a new state."""
    count = sum(x.size for x in jax.tree.leaves(trainer.shapes.params))
    log.info("%.2fM parameters on %d %s", count / 1e6, jax.device_count(), jax.default_backend())
    if checkpoints.latest is None:
        return trainer.init(jax.random.key(seed)) if initial is None else trainer.start(initial)
    log.info("Resuming from step %d", checkpoints.latest)
    return State(**checkpoints.restore(checkpoints.latest, **trainer.shapes._asdict()))


def _evaluate(task: Task, state: State, step: int, checkpoints: Checkpoints) -> dict[str, float]:
    metrics = _check_finite(task.evaluate(state.params), step, checkpoints)
    if headline := [f"{name} {x:.4f}" for name, x in metrics.items() if "/" not in name]:
        log.info("Step %d: %s", step, ", ".join(headline))
    if review := getattr(task, "review", None):
        review(step, metrics)
    return metrics


def _check_finite(outputs: Any, step: int, checkpoints: Checkpoints) -> dict[str, float]:
    """Waits for a step's metrics and returns them, or stops the run before NaNs can be saved."""
    values = {name: float(x) for name, x in jax.device_get(outputs or {}).items()}
    if values.pop("skipped", False):  # The state is the one from before the step.
        return {name: x for name, x in values.items() if math.isfinite(x)}
    for name, value in values.items():
        if not math.isfinite(value):
            kept = f"The checkpoint of step {checkpoints.latest} is kept"
            raise UserError(
                f"The {name} is {value} at step {step}. "
                f"{kept if checkpoints.latest else 'No checkpoint was written'}. "
                "Run again with a lower config.learning_rate."
            )
    return values
