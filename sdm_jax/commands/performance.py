"""The commands that count and time a run: plan, bench, profile and tune. They need no data.

`plan` and `bench` run on a bare accelerator image, so what needs another library is imported late.
"""

import importlib
import logging
import os
from collections.abc import Sequence
from json import dumps
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies
from ml_collections import ConfigDict

from sdm_jax.config.models import model_name, model_of
from sdm_jax.data.shares import check_clip_length
from sdm_jax.errors import UserError, first_line
from sdm_jax.files import named_errors, write_atomically
from sdm_jax.performance import h100, profiling
from sdm_jax.performance import plan as planning
from sdm_jax.reporting.terminal import columns, stage, with_si_prefix
from sdm_jax.training import watching
from sdm_jax.training.workload import RunningStep, Workload, workload_class, workload_of

MAX_DEVICES = 1024
RANDOM_TRACE, TUNE_FOLDER, TUNE_RESULTS = "profile_random", "tune", "tune.json"

log = logging.getLogger(__name__)


def plan(
    config: ConfigDict,
    devices: int | None,
    topology: str | None,
    rate: float | None,
    disk: float,
    json: bool,
    compile: bool = False,
    cores: int = planning.CORES,
    target: str | None = None,
    hlo: Path | None = None,
) -> int:
    """Prints the plan for `rate` clips/s per device, and for disks that read `disk` GB/s."""
    if (devices or 0) > MAX_DEVICES:
        raise UserError(f"--devices: {devices} is past the limit of {MAX_DEVICES}.")
    if target and topology:
        raise UserError("--target: does not go with --topology, which is for TPUs. Give one.")
    with stage("Building the model"):
        if target:
            chosen = h100.devices(devices or 1)
        else:
            chosen = _topology_devices(topology) if topology else _real_or_fake(devices)
        workload = workload_of(config, chosen)
    check_clip_length(workload.config)
    metrics = planning.plan(
        workload, rate, disk * 1e9, any([compile, topology, target, hlo]), cores, hlo
    )
    print(dumps(metrics) if json else _plan_text(metrics, disk, cores))
    return 0


def _real_or_fake(count: int | None) -> Sequence[Any]:
    """Returns `count` of this host's devices or, if it has too few, simulated CPU devices."""
    if count is None:
        return jax.devices()
    jax.config.update("jax_num_cpu_devices", count)
    return (jax.devices() if jax.device_count() >= count else jax.devices("cpu"))[:count]


def _topology_devices(topology: str) -> Sequence[Any]:
    """Returns TPU devices that can be compiled for, although they are not attached."""
    jax.config.update("jax_platforms", "cpu")
    # Or libtpu asks Google Cloud's metadata server what this machine is.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost")
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
    try:
        return topologies.get_topology_desc(topology, "tpu").devices
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"--topology: cannot compile for {topology!r} ({first_line(error)}). It needs libtpu, "
            "from the `tpu` extra, and a name such as v5e:2x2 or v6e:2x4."
        ) from error


def _plan_text(metrics: dict[str, Any], disk: float, cores: int) -> str:
    rate = metrics["clips_per_s_per_device"]
    state, memory = (with_si_prefix(metrics[f"{x}bytes_per_device"], "B") for x in ("state_", ""))
    memory += f" as compiled for {metrics['backend']}" if metrics["compiled"] else " (estimate)"
    rows = [
        ("Devices", str(metrics["devices"])),
        ("Feed", metrics["feed"]),
        ("Parameters", f"{metrics['params']:,}"),
        ("Work per clip", with_si_prefix(metrics["flops_per_clip"], "FLOP")),
        ("Memory per device", f"{memory}; {state} of it is weights and optimiser state"),
        ("Sent per device and step", with_si_prefix(metrics["collective_bytes_per_device"], "B")),
    ]
    feeds = [("Feed", "Store (estimate)", f"Reading at {rate:,.0f} clips/s per device")] + [
        (name, with_si_prefix(x["store_bytes"], "B"), with_si_prefix(x["read_bytes_per_s"], "B/s"))
        for name, x in metrics["feeds"].items()
    ]
    stages = [("Stage", "Hours (modelled)", "Limited by", "Writes")]
    for name, x in metrics["stages"].items():
        limit = dict(cores=f"{cores} cores").get(x["limited_by"], f"the {x['limited_by']}")
        written = with_si_prefix(x["bytes"], "B") if x["bytes"] else ""
        stages.append((name, f"{x['hours']:,.1f}", limit, written))
    notes = [f"With disks that read {disk:g} GB/s, use data.feed={metrics['recommended_feed']}."]
    if metrics["rate_from"] == "flops":
        notes.append("The hours follow from the FLOPs. Add --target h100 to model each kernel.")
    if not metrics["compiled"]:
        notes.append("Add --compile for the memory that the compiled step needs.")
    if uncounted := metrics["sources_not_counted"]:
        notes.append(f"The stores and their extraction leave out {' and '.join(uncounted)}.")
    if not metrics["skips_unneeded_work"]:
        notes.append("A device's clips do not hold the mix whole, so the step can skip no work.")
    kernels = [_kernels(metrics)] if "kernels" in metrics else []
    return "\n\n".join([columns(rows), *kernels, columns(feeds), columns(stages), "\n".join(notes)])


def _kernels(metrics: dict[str, Any]) -> str:
    rows = [("One H100's step", "Kernels", "Moves", "Matmuls", "Sends", "ms (modelled)")]
    for name, x in (metrics["by_stage"] | dict(total=metrics)).items():
        units = dict(bytes_moved="B", matmul_flops="FLOP", bytes_sent="B")
        moved, flops, sent = (
            with_si_prefix(x[k], unit) if x[k] else "" for k, unit in units.items()
        )
        rows.append(
            (name, f"{x['kernels']:,}", moved, flops, sent, f"{x['model_seconds'] * 1e3:,.1f}")
        )
    ratio = metrics["matmul_flops"] / metrics["counted_flops"]
    return f"{columns(rows)}\nThe kernels do {ratio:.1%} of the FLOPs that the traced step counts."


def bench(
    config: ConfigDict, parts: Sequence[str], rounds: int, no_compile: bool, json: bool
) -> int:
    """Times each of `parts` for `rounds` rounds, and prints the medians."""
    if not (module := model_of(config).benchmarks):
        raise UserError(f"`sdm bench`: the model {model_name(config)} has no benchmarks.")
    benchmarks = importlib.import_module(module)
    measured = benchmarks.measure(config, parts, rounds, compiled=not no_compile)
    metrics = dict(backend=jax.default_backend(), device=jax.devices()[0].device_kind, **measured)
    print(dumps(metrics) if json else benchmarks.as_text(metrics))
    return 0


def profile(config: ConfigDict, workdir: Path, json: bool) -> int:
    """Reads the run's newest trace or, if there is none, traces the config's step on noise."""
    with named_errors(workdir, "--workdir"):
        folder = workdir / watching.PROFILE
        if traced := bool(profiling.newest_trace(folder)):
            workload = _as_run(config, workdir)
        else:
            log.info("%s has no trace (see config.profile_steps). Using random clips.", workdir)
            folder, workload = workdir / RANDOM_TRACE, workload_of(config, jax.devices())
            profiling.trace_step(RunningStep(workload), folder)
        metrics = profiling.profile(workload, folder, read_data=traced)
    print(dumps(metrics) if json else profiling.as_text(metrics))
    return 0


def _as_run(config: ConfigDict, workdir: Path) -> Workload:
    """Returns one device's part of the run's step. The run may have had more than this host."""
    from sdm_jax.training.workdir import read_record

    record = read_record(workdir, model_name(config))
    config.update({key: x for key, x in record["config"].items() if key in config})
    config.batch_size //= record["devices"]
    config.mesh.fsdp = 1
    return workload_class(config).of_run(config, record, jax.devices()[:1])


def tune(config: ConfigDict, workdir: Path, rounds: int, compile: bool, json: bool) -> int:
    """Prints and saves each part as it ends. The status is 1 if the device computes wrongly."""
    from sdm_jax.performance import tune as tuning

    if model_name(config) != "sdm":
        raise UserError("`sdm tune`: is for SDM. For another model, run `sdm bench`.")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
    device, folder = jax.devices()[0], workdir / TUNE_FOLDER
    results: dict[str, Any] = dict(
        jax=jax.__version__, device=device.device_kind, devices=jax.device_count()
    )

    def save() -> None:
        with named_errors(workdir, "--workdir"):
            write_atomically(folder / TUNE_RESULTS, dumps(results, indent=1).encode())

    save()
    if not json:
        print(f"On {results['devices']} x {results['device']}, with JAX {results['jax']}.")
    for part, figures in tuning.tune(config, folder, rounds, compile):
        results[part] = figures
        save()
        if not json:
            print(f"\n{tuning.as_text(part, figures)}", flush=True)
    agrees = results["agreement"][tuning.PLAIN]["agrees"]
    if json:
        print(dumps(results))
    else:
        warning = "" if agrees else " This device disagrees with the CPU, so do not train on it."
        print(f"\nThe figures are in {folder / TUNE_RESULTS}.{warning}")
    return 0 if agrees else 1
