"""Times jobs in alternation, so that changes in a machine's speed affect all of them alike."""

import logging
import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from sdm_jax.performance import counting
from sdm_jax.reporting import terminal
from sdm_jax.training.workload import RunningStep, Workload, device_bytes

MIN_SECONDS = 0.5  # A timing lasts at least this long, so that an accelerator's queue stays full.

log = logging.getLogger(__name__)


class Job(NamedTuple):
    """Some work to time, which may run asynchronously."""

    start: Callable[[], Any]
    wait: Callable[[], Any] = lambda: None  # It blocks until all that was started is done.

    def seconds(self, repeats: int = 1) -> float:
        """Starts the job `repeats` times, waits for it, and returns the mean seconds of one run."""
        began = time.perf_counter()
        for _ in range(repeats):
            self.start()
        self.wait()
        return (time.perf_counter() - began) / repeats


def jax_job(function: Callable[..., Any], *arguments: Any) -> Job:
    """Returns the job of calling a jitted function."""
    last: dict[str, Any] = {}
    return Job(lambda: last.update(y=function(*arguments)), lambda: jax.block_until_ready(last))


def interleave(jobs: Mapping[str, Job], rounds: int) -> dict[str, list[float]]:
    """Returns each job's seconds in each round. Every job must have run once already."""
    timings: dict[str, list[float]] = {name: [] for name in jobs}
    for i in range(rounds):
        if rounds > 1:
            log.info("Round %d of %d", i + 1, rounds)
        for name, job in jobs.items():
            seconds = job.seconds()
            if seconds < MIN_SECONDS:
                seconds = job.seconds(math.ceil(MIN_SECONDS / seconds))
            timings[name].append(seconds)
    return timings


def warm_up_and_interleave(jobs: Mapping[str, Job], rounds: int) -> dict[str, list[float]]:
    """Runs each job once, untimed, and then returns what `interleave` does."""
    for job in jobs.values():
        job.seconds()
    return interleave(jobs, rounds)


def in_words(seconds: float) -> str:
    """Returns a duration such as "3.5 days", in the longest unit of which it has two."""
    units = dict(years=365 * 86_400, days=86_400, hours=3_600, minutes=60)
    name = next((name for name, length in units.items() if seconds >= 2 * length), "seconds")
    return f"{seconds / units.get(name, 1):.1f} {name}"


def rate(unit: str, amount: float, seconds: list[float]) -> dict[str, Any]:
    """Returns the median of amount / seconds as "<unit>_per_s", and its range as "spread"."""
    rates = [amount / x for x in seconds]
    return {f"{unit}_per_s": statistics.median(rates), "spread": [min(rates), max(rates)]}


def compile_step(workload: Workload) -> tuple[Job, dict[str, Any]]:
    """Returns the step as a job to time, and its compile time, memory and FLOPs per clip."""
    began = time.perf_counter()
    step = RunningStep(workload)
    row = dict(
        compile_s=time.perf_counter() - began,
        peak_bytes=device_bytes(step.program),
        flops_per_clip=sum(counting.flops_per_clip(workload).values()),
    )
    return Job(step, step.wait), row


def steps_table(title: str, steps: dict[str, dict[str, Any]]) -> str:
    """Formats the rows of `compile_step`, with their `rate` and any MFU, by their names."""
    rows = [(title, "Clips/s", "Per clip", "Compiling", "Peak memory", "MFU")]
    for name, x in steps.items():
        work = terminal.with_si_prefix(x["flops_per_clip"], "FLOP")
        memory = terminal.with_si_prefix(x["peak_bytes"], "B") if x["peak_bytes"] else "unknown"
        speed, mfu = terminal.rate(x, "clips"), f"{x.get('mfu', 0):.0%}"
        rows.append((name, speed, work, f"{x['compile_s']:.0f} s", memory, mfu))
    has_mfu = all("mfu" in x for x in steps.values())
    return terminal.columns([row if has_mfu else row[:-1] for row in rows])
