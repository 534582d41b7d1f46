"""Compiles for H100s that are not there, and models the time of each kernel of the program.

The kernels and their bytes are the compiler's. Their time is a model: a launch, and then whichever
takes longer of moving the bytes and of multiplying. It leaves out the L2 cache and all overlap.
"""

import collections
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.experimental import topologies

from sdm_jax.errors import UserError, first_line
from sdm_jax.performance.counting import STAGES, stage_of

LAUNCH_SECONDS = 2e-6
FLOPS = 650e12  # per second, in bfloat16 matmuls: two thirds of the peak
BANDWIDTH = 2.7e12  # bytes per second from the memory: four fifths of the peak
LINK_BANDWIDTH = 450e9  # bytes per second to the other devices: NVLink's peak in one direction

# XLA's description of an H100 SXM with 80 GB.
_DEVICE = dict(
    core_count=132,
    fpus_per_core=128,
    clock_rate_ghz=1.98,
    device_memory_size=84_978_434_048,
    memory_bandwidth=3_352_320_000_000,
    l2_cache_size=50 << 20,
    shared_memory_per_core=228 << 10,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=227 << 10,
    registers_per_core_limit=65_536,
    registers_per_block_limit=65_536,
    threads_per_core_limit=2_048,
    threads_per_block_limit=1_024,
    threads_per_warp=32,
    block_dim_limit_x=2**31 - 1,
    block_dim_limit_y=65_535,
    block_dim_limit_z=65_535,
    cuda_compute_capability="{ major: 9 }",
)
_TARGET = (
    'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
    "dnn_version_info { major: 9 minor: 10 } "
    f"gpu_device_info {{ {' '.join(f'{key}: {x}' for key, x in _DEVICE.items())} }}"
)

# These instructions only name memory, or wait. Every other one counts as a kernel.
_FREE = re.compile(
    r"parameter|constant|tuple|get-tuple-element|bitcast|after-all|add-dependency|opt-barrier|.*-done"
)
_CALLERS = ("while", "conditional", "call", "async-start")
# Each of the n devices in a ring sends this multiple of its input.
_SENT = {
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "reduce-scatter": lambda n: (n - 1) / n,
    "all-gather": lambda n: n - 1,
}


class Instruction(NamedTuple):
    """One line of a compiled program's text."""

    shape: str
    kind: str
    operands: list[str]
    attributes: str


Computation = dict[str, Instruction]


class Kernel(NamedTuple):
    """What one instruction costs on one device, each time that it runs."""

    stage: str
    runs: int
    bytes_moved: float
    flops: float = 0
    bytes_sent: float = 0

    @property
    def seconds(self) -> float:
        limits = self.bytes_moved / BANDWIDTH, self.flops / FLOPS, self.bytes_sent / LINK_BANDWIDTH
        return LAUNCH_SECONDS + max(limits)


def devices(count: int) -> Sequence[Any]:
    """Returns H100s in one host, which can be compiled for but run nothing."""
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # That check needs a driver.
    try:
        shape = dict(topology=f"1x1x{count}", target_config=_TARGET)
        return topologies.get_topology_desc("h100", "cuda", **shape).devices
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"--target: cannot compile for an H100 ({first_line(error)}). That needs no GPU, but "
            "it needs the `cuda` extra: pip install '.[cuda]'."
        ) from error


def census(kernels: Iterable[Kernel]) -> dict[str, Any]:
    """Adds up kernels. Returns the totals, and the same figures `by_stage`."""
    rows: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for x in kernels:
        own = dict(kernels=1, bytes_moved=x.bytes_moved, matmul_flops=x.flops)
        own |= dict(bytes_sent=x.bytes_sent, model_seconds=x.seconds)
        for name in (x.stage, "total"):
            rows[name].update({key: x.runs * value for key, value in own.items()})
    return dict(rows["total"], by_stage={name: dict(rows[name]) for name in STAGES if name in rows})


def kernels(text: str) -> Iterator[Kernel]:
    """Yields the kernels of a compiled program, given its text. Every branch counts."""
    program = _parse(text)
    partitions = re.search(r"num_partitions=(\d+)", text)

    def of(name: str, runs: int) -> Iterator[Kernel]:
        for line in program[name].values():
            if line.kind in _CALLERS:
                for inner in re.findall(r"%([\w.-]+)", line.attributes):
                    if inner in program:
                        yield from of(inner, runs * _trips(line))
            elif not _FREE.fullmatch(line.kind):
                yield kernel(line, [program[name][x].shape for x in line.operands], runs)

    def kernel(line: Instruction, inputs: list[str], runs: int) -> Kernel:
        read = sum(map(_bytes, inputs))
        if sent := _SENT.get(line.kind.removesuffix("-start")):
            ring = _group_size(line) or int(partitions[1] if partitions else 1)
            return Kernel("collectives", runs, 2 * read, bytes_sent=sent(ring) * read)
        stage = stage_of(_field(line, r'op_name="(.*?)"'))
        if line.kind == "fusion":
            return Kernel(stage, runs, *_fused(line, program[_field(line, r"calls=%([\w.-]+)")]))
        return Kernel(stage, runs, read + _result_bytes(line), _library_flops(line, inputs))

    return of("ENTRY", 1)


def _parse(text: str) -> dict[str, Computation]:
    program: dict[str, Computation] = {}
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) \(", line):
            computation = program.setdefault("ENTRY" if header[1] else header[2], {})
        elif found := re.match(
            r" +(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([a-z-]+)\((.*?)\)(,.*)?$", line
        ):
            name, shape, kind, operands, attributes = found.groups("")
            names = re.findall(r"%([\w.-]+)", operands)
            computation[name] = Instruction(shape, kind, names, attributes)
    return program


def _fused(fusion: Instruction, inner: Computation) -> tuple[float, float]:
    """Returns the bytes that a fusion reads and writes, and the FLOPs of its matmuls."""
    readers = collections.defaultdict(list)
    for line in inner.values():
        for name in set(line.operands):
            readers[name].append(line)
    moved, flops = _bytes(fusion.shape), 0
    for name, line in inner.items():
        if line.kind == "parameter":
            sliced = all(x.kind in ("slice", "dynamic-slice") for x in readers[name])
            parts = sum(_bytes(x.shape) for x in readers[name]) if sliced else math.inf
            moved += min(_bytes(line.shape), parts)
        elif line.kind == "dynamic-update-slice":  # It touches only the slice of its first operand.
            moved += _bytes(inner[line.operands[1]].shape) - 2 * _bytes(line.shape)
        elif line.kind == "dot":
            summed = _field(line, r"lhs_contracting_dims={(.*?)}")
            flops += _matmul_flops(line, inner[line.operands[0]].shape, summed)
    return max(moved, 0), flops


def _library_flops(call: Instruction, inputs: list[str]) -> int:
    """Returns the FLOPs of a call of cuBLAS or of cuDNN's attention, and 0 for anything else."""
    target = _field(call, r'custom_call_target="(.*?)"')
    if target.startswith("__cublas"):
        summed = _field(call, r'"lhs_contracting_dimensions": ?\[(.*?)\]')
        return _matmul_flops(call, inputs[0], summed)
    if "fmha" not in target:
        return 0
    # Attention has two products. Its gradient has four, and makes the logits again.
    products, keys = 5 if "Backward" in target else 2, _sizes(inputs[1])[1]
    return 2 * products * math.prod(_sizes(inputs[0])) * keys


def _matmul_flops(product: Instruction, left: str, summed: str) -> int:
    depth = math.prod(_sizes(left)[int(axis)] for axis in re.findall(r"\d+", summed))
    return 2 * depth * math.prod(_sizes(product.shape))


def _result_bytes(line: Instruction) -> float:
    """Leaves out the workspace that a call of cuBLAS returns beside its result."""
    return _bytes(
        re.sub(r"s8\[\d+\]", "", line.shape) if "__cublas" in line.attributes else line.shape
    )


def _trips(line: Instruction) -> int:
    if line.kind != "while":
        return 1
    if not (count := _field(line, r'"known_trip_count": ?{"n": ?"(\d+)"')):
        raise UserError("--target: the step has a loop whose length depends on its data.")
    return int(count)


def _group_size(line: Instruction) -> int:
    """Returns the number of devices in each group of a collective, or 0 if it names none."""
    if sizes := dict(re.findall(r"'(\w+)'=(\d+)", _field(line, r"replica_groups=mesh\[(.*?)\]"))):
        axes = re.findall(r"\w+", _field(line, r"replica_groups=mesh\[.*?{(.*?)}"))
        return math.prod(int(sizes[axis]) for axis in axes)
    listed = _field(line, r"replica_groups={{(.*?)}")
    return len(listed.split(",")) if listed else int(_field(line, r"groups=\[\d+,(\d+)\]") or 0)


def _field(line: Instruction, pattern: str) -> str:
    return found[1] if (found := re.search(pattern, line.attributes)) else ""


def _sizes(shape: str) -> list[int]:
    """Returns the axes' sizes of a shape such as "f32[8,3]{1,0}", or of a tuple's first array."""
    return [int(x) for x in re.findall(r"\d+", shape[shape.index("[") : shape.index("]")])]


def _bytes(shape: str) -> float:
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)(\[[\d,]*\])", shape)
    return sum(int(bits or 8) / 8 * math.prod(_sizes(sizes)) for bits, sizes in arrays)
