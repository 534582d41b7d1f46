"""Adds up an XProf trace of training steps by stage, and puts that beside their FLOPs."""

import collections
import re
import shlex
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.profiler import ProfileData

from sdm_jax.errors import UserError, first_line
from sdm_jax.performance import counting
from sdm_jax.performance.counting import OTHER, STAGES, stage_of
from sdm_jax.reporting.terminal import columns, with_si_prefix
from sdm_jax.training import watching
from sdm_jax.training.workload import RunningStep, Workload

STEPS = 3

MODULE, UNATTRIBUTED = "jit_step", "unattributed"


class Span(NamedTuple):
    """One execution of a compiled instruction, with its start and end in nanoseconds."""

    instruction: str
    start: float
    end: float
    queued: bool = False  # True if the span may also cover the time of other instructions


def trace_step(step: RunningStep, folder: Path) -> None:
    """Warms a step up, and then traces it STEPS times into `folder`."""
    step()
    step.wait()
    with watching.tracing(folder, step.program):
        for i in range(STEPS):
            with jax.profiler.StepTraceAnnotation(watching.STEP, step_num=i):
                step()
                step.wait()


def profile(workload: Workload, folder: Path, read_data: bool) -> dict[str, Any]:
    """Returns each stage's seconds and FLOPs, from the newest trace in `folder`."""
    seconds, totals = read_times(newest_trace(folder) or folder)
    flops = counting.flops_per_clip(workload)
    stages = {
        stage: dict(seconds=seconds.get(stage, 0.0), flops_per_clip=flops.get(stage, 0.0))
        for stage in STAGES
        if stage in seconds or stage in flops
    }
    return dict(totals, trace=str(folder), stages=stages) | (
        {} if read_data else dict(data_wait=None)
    )


def as_text(metrics: dict[str, Any]) -> str:
    """Formats the result of `profile` for the terminal."""
    unknown, wait = dict(seconds=metrics["unattributed"], flops_per_clip=0), metrics["data_wait"]
    stages = metrics["stages"] | dict(
        unattributed=unknown, idle=unknown | dict(seconds=metrics["idle"])
    )
    total = {key: sum(x[key] for x in stages.values()) for key in unknown}
    rows = [("Stage", "ms per step", "Share", "Matmuls per clip")]
    rows += [
        (
            name,
            f"{1e3 * x['seconds']:,.1f}",
            f"{x['seconds'] / total['seconds']:.1%}",
            with_si_prefix(x["flops_per_clip"], "FLOP") if x["flops_per_clip"] else "",
        )
        for name, x in (stages | dict(total=total)).items()
    ]
    rows.append(("data wait", "no data read" if wait is None else f"{1e3 * wait:,.1f}", "", ""))
    lines = [columns(rows), ""]
    if unknown["seconds"] > total["seconds"] / 10:
        lines.append(
            "Much of the time has no operation's name. On a GPU, trace again without command "
            "buffers, by setting XLA_FLAGS=--xla_gpu_enable_command_buffer= (with no value)."
        )
    lines.append(
        f"A device's mean over {metrics['steps']} steps, gradients included. To open the trace:"
    )
    lines.append(f"  pip install xprof && xprof --logdir {shlex.quote(metrics['trace'])}")
    return "\n".join(lines)


def newest_trace(folder: Path) -> Path | None:
    """Returns the newest trace file in a profiler's folder, or None if it has none."""
    return max(folder.glob("plugins/profile/*/*.xplane.pb"), key=str, default=None)


def read_times(path: Path) -> tuple[dict[str, float], dict[str, Any]]:
    """Reads a trace file and the compiled program beside it, and adds up the time of each stage.

    Returns:
        Each stage's seconds, per step and device. Then the number of `steps`, and the seconds of
        each in which `unattributed` work ran, the devices were `idle`, or there was a `data_wait`.

    Raises:
        UserError: If the trace is damaged or holds no training step.
    """
    stages = stages_by_instruction((path.parent / watching.PROGRAM).read_text())
    try:
        planes = list(ProfileData.from_serialized_xspace(path.read_bytes()).planes)
    except (RuntimeError, ValueError) as error:
        raise UserError(f"{path}: is damaged ({first_line(error)}). Trace again.") from error
    durations = collections.defaultdict(list)
    for plane in planes:
        for line in plane.lines:
            for event in line.events:
                if event.name in (watching.STEP, watching.DATA_WAIT):
                    durations[event.name].append(event.duration_ns / 1e9)
    devices = spans_by_device(planes)
    steps = len(durations[watching.STEP])
    if not steps or not devices:
        raise UserError(f"{path}: holds no training step. Trace again.")
    seconds: dict[str, float] = collections.defaultdict(float)
    for spans in devices.values():
        for stage, busy in time_by_stage(spans, stages).items():
            seconds[stage] += busy / 1e9 / steps / len(devices)
    extents = [max(x.end for x in own) - min(x.start for x in own) for own in devices.values()]
    idle = max(statistics.fmean(extents) / 1e9 / steps - sum(seconds.values()), 0)
    unattributed = seconds.pop(UNATTRIBUTED, 0.0)
    wait = statistics.fmean(durations[watching.DATA_WAIT] or [0])
    return seconds, dict(steps=steps, unattributed=unattributed, idle=idle, data_wait=wait)


def time_by_stage(spans: Iterable[Span], stages: dict[str, str]) -> dict[str, float]:
    """Returns the nanoseconds of each stage, and those that are UNATTRIBUTED.

    A span that names no instruction of a stage may be a loop, a command buffer or a kernel inside
    one. It counts only while no named instruction runs.
    """
    # A GPU's kernel has the name of its fusion, with underscores.
    stages = {re.sub("[.-]", "_", name): stage for name, stage in stages.items()} | stages
    return time_by_instruction(
        Span(stages.get(name, UNATTRIBUTED), start, end, queued or name not in stages)
        for name, start, end, queued in spans
    )


def spans_by_device(planes: Iterable[Any]) -> dict[Any, list[Span]]:
    """Returns the spans of the training step's instructions on each device that ran any."""
    devices: dict[Any, list[Span]] = collections.defaultdict(list)
    for plane in planes:
        if plane.name.startswith("/device:TPU"):
            devices[plane.name] += _tpu_spans(plane)
            continue
        if plane.name.startswith("/device:GPU"):
            devices[plane.name] += _gpu_spans(plane)
            continue
        events = [(event, dict(event.stats)) for line in plane.lines for event in line.events]
        # On a CPU, an event covers only the launch. A second event marks the end.
        ends = {x["_c"]: event.end_ns for event, x in events if event.name.startswith("end: ")}
        for event, stats in events:
            if stats.get("hlo_module") == MODULE and "hlo_op" in stats:
                spans = devices[plane.name, stats.get("device_ordinal")]
                spans.append(Span(stats["hlo_op"], event.start_ns, event.end_ns))
                if (end := ends.get(stats.get("_p"), 0)) > event.end_ns:
                    spans.append(Span(stats["hlo_op"], event.end_ns, end, queued=True))
    return {device: spans for device, spans in devices.items() if spans}


def time_by_instruction(spans: Iterable[Span]) -> dict[str, float]:
    """Returns the nanoseconds that each instruction took.

    Instructions that run at once divide that time equally, so the sum is the time spent busy. A
    queued one may be waiting for a thread, so it is charged only while no other is seen to run.
    """
    edges = []
    for name, start, end, queued in spans:
        edges += [(start, -1, name, queued), (end, 1, name, queued)]
    busy: dict[str, float] = collections.defaultdict(float)
    # A clock is what an instruction would have been charged had it run from the very beginning.
    # So a span costs the clock at its end minus the clock at its start. Both lists have an entry
    # for running instructions and one for queued ones.
    counts, clocks, last = [0, 0], [0.0, 0.0], 0.0
    for now, sign, name, queued in sorted(edges):
        charged = not counts[0]
        clocks[charged] += (now - last) / counts[charged] if counts[charged] else 0
        busy[name] += sign * clocks[queued]
        counts[queued] -= sign
        last = now
    return busy


def stages_by_instruction(program: str) -> dict[str, str]:
    """Returns the stage of each instruction in the text of a compiled program.

    Loops, calls and conditionals are left out, as their bodies are traced too. An instruction that
    the compiler made takes the stage of what it calls or reads.
    """
    stages: dict[str, str] = {}
    loops, computation = set(), ""
    for line in program.splitlines():
        names = re.findall(r"%([\w.-]+)", line)
        if names and line.endswith("{"):
            computation = names[0]
        elif names:
            stage = stage_of("".join(re.findall(r'op_name="([^"\[]*)"', line)))
            others = (stages.get(name, OTHER) for name in [*names[-1:], *names[1:]])
            stages[names[0]] = next((x for x in [stage, *others] if x != OTHER), OTHER)
            if stages[names[0]] != OTHER:
                stages[computation] = stages[names[0]]
            if re.search(r" (while|call|conditional)\(", line):
                loops.add(names[0])
    return {name: stage for name, stage in stages.items() if name not in loops}


def _gpu_spans(plane: Any) -> Iterator[Span]:
    """Yields the kernels on a GPU's streams, apart from those known to be of another program.

    One that runs inside a command buffer may lack its instruction's name, and then goes by its own.
    """
    for line in (x for x in plane.lines if x.name.startswith("Stream")):
        for event in line.events:
            stats = dict(event.stats)
            if stats.get("hlo_module", MODULE) == MODULE and "MemcpyH2D" not in event.name:
                name = stats.get("hlo_op", "command_buffer")
                name = event.name if name.startswith("command_buffer") else name
                yield Span(name, event.start_ns, event.end_ns)


def _tpu_spans(plane: Any) -> Iterator[Span]:
    """Yields the operations in a TPU's trace that started during a training step."""
    lines = {line.name: list(line.events) for line in plane.lines}
    steps = [x for x in lines.get("XLA Modules", []) if x.name.startswith(MODULE)]
    for event in lines.get("XLA Ops", []):
        if any(step.start_ns <= event.start_ns < step.end_ns for step in steps):
            yield Span(event.name.split()[0].lstrip("%"), event.start_ns, event.end_ns)
