"""The PyTorch side of each benchmark, as an object for `remote` to hold."""

import ctypes
import functools
import platform
import re
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import jax
import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from sdm_jax.backbones.vit import DTYPES
from sdm_jax.errors import UserError
from sdm_jax.export import torch_vit
from sdm_jax.performance import oracle
from sdm_jax.performance.baseline import Baseline
from sdm_jax.performance.bench_sdm import COMPILED, JAX_ONLY_OPTIONS
from sdm_jax.performance.timing import Job
from sdm_jax.sdm.workload import SdmWorkload
from sdm_jax.training.workload import Workload

LITERAL, EAGER = "pytorch literal", "pytorch eager"

T = TypeVar("T")


class OnDevice:
    """Work on "cpu" or "cuda"."""

    def __init__(self, device: str) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise UserError("JAX has a GPU and PyTorch has none. Install its build for CUDA.")
        self.device = device

    def wait(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()


class Steps(OnDevice):
    """The training steps of `torch_steps`, and a bare matmul with sides of `size`."""

    def __init__(self, device: str, config: dict[str, Any], size: int) -> None:
        super().__init__(device)
        self._workload = SdmWorkload(ConfigDict(config), jax.devices()[:1])
        self._steps = TorchSteps(self._workload, device)
        self._steps.start()
        self._matmul = self._steps.matmul(size)

    def flops_per_clip(self) -> dict[str, float]:
        return flops_per_clip(self._workload)

    def first_step(self, name: str) -> tuple[float, int | None]:
        """Runs a baseline once, and returns the seconds and the peak bytes that it took."""
        growth_of = cuda_growth if self.device == "cuda" else host_growth
        seconds, growth = growth_of(Job(lambda: self.step(name), self.wait).seconds)
        return seconds, None if growth is None else growth + self._steps.resident_bytes

    def step(self, name: str) -> None:
        self._steps.step(name)

    def matmul(self) -> None:
        self._matmul()


class Backbone(OnDevice):
    """A ViT with the given fields and random weights, on random frames of this shape."""

    def __init__(self, device: str, vit: dict[str, Any], shape: list[int]) -> None:
        super().__init__(device)
        torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")  # as JAX
        self._vits = {
            dtype: torch_vit.ViT(SimpleNamespace(**vit)).to(device, getattr(torch, dtype))
            for dtype in DTYPES
        }
        self._frames = torch.randint(256, shape, dtype=torch.uint8, device=device)

    @torch.inference_mode()
    def encode(self, dtype: str) -> None:
        self._vits[dtype](self._frames)


class Embedding(OnDevice):
    """An exported model, and the frames in a .npy file."""

    def __init__(self, device: str, folder: str, frames: str) -> None:
        from sdm_jax.export import torch_model  # It needs the video libraries.

        super().__init__(device)
        self._frames = np.load(frames, allow_pickle=False)
        self._models = {
            dtype: torch_model.SDM.from_pretrained(folder).to(device, getattr(torch, dtype))
            for dtype in DTYPES
        }

    def encode(self, dtype: str) -> None:
        self._models[dtype].encode(self._frames)


class TorchSteps:
    """The training steps of the three PyTorch baselines: LITERAL, EAGER and COMPILED.

    They share one set of weights and one fused AdamW, to spare memory.
    """

    def __init__(self, workload: Workload, device: str) -> None:
        config, batch = workload.config, workload.random_batch()
        self._workload, self._device = workload, device
        self._dtype = getattr(torch, config.model.dtype)
        # This matches JAX's default precision on each device.
        torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")
        order = np.argsort(batch.labels, kind="stable")
        codes, scales, labels = (
            torch.from_numpy(x[order]).to(device) for x in map(np.asarray, batch)
        )
        size = {
            key: x for key, x in config.model.items() if key not in ("dtype", *JAX_ONLY_OPTIONS)
        }
        with torch.device(device):
            self._model = oracle.Oracle(codes.shape[-1], **size)

        def literal() -> Tensor:
            features = codes * scales[:, :, None]
            return oracle.loss(self._model(features), features, labels, **config.loss)

        make_baseline = functools.partial(
            Baseline, self._model, np.sort(batch.labels).tolist(), self._dtype, **config.loss
        )
        self._compiled = make_baseline()
        self.losses: dict[str, Callable[[], Tensor]] = {
            LITERAL: literal,
            EAGER: functools.partial(make_baseline(), codes, scales),
            COMPILED: functools.partial(self._compiled, codes, scales),
        }
        # The batch, the weights and AdamW's two moments stay in memory between steps.
        self.resident_bytes = codes.nbytes + scales.nbytes
        self.resident_bytes += 3 * sum(x.nbytes for x in self._model.parameters())

    def start(self) -> None:
        """Makes the optimiser's state, so that no step is charged for it."""
        config = self._workload.config
        self._optimizer = torch.optim.AdamW(
            self._model.parameters(),
            config.learning_rate,
            (0.9, config.optimizer.beta2),
            weight_decay=config.optimizer.weight_decay,
            fused=True,
        )
        for weight in self._model.parameters():
            weight.grad = torch.zeros_like(weight)
        self._update()
        self._compiled.compile_parts()

    def step(self, name: str) -> None:
        """Starts one training step of the baseline with this name."""
        with torch.autocast(self._device, torch.bfloat16, self._dtype == torch.bfloat16):
            loss = self.losses[name]()
        loss.backward()
        self._update()

    def wait(self) -> None:
        if self._device == "cuda":
            torch.cuda.synchronize()

    def matmul(self, size: int) -> Callable[[], Tensor]:
        """Returns a function that multiplies two square matrices of this size."""
        x = torch.randn(size, size, dtype=self._dtype, device=self._device)
        return lambda: x @ x

    def _update(self) -> None:
        clip_norm = self._workload.config.optimizer.clip_norm
        torch.nn.utils.clip_grad_norm_(self._model.parameters(), clip_norm, foreach=True)
        self._optimizer.step()
        self._optimizer.zero_grad()


def flops_per_clip(workload: Workload) -> dict[str, float]:
    """Returns each baseline's FLOPs per clip, as PyTorch counts them on tensors with no data."""
    steps = TorchSteps(workload.changed({"model.dtype": "float32"}), "meta")
    flops = {}
    for name in (LITERAL, EAGER):
        with FlopCounterMode(display=False) as counter:
            steps.losses[name]().backward()
        flops[name] = counter.get_total_flops() / workload.config.batch_size
    return flops | {COMPILED: flops[EAGER]}


def host_growth(call: Callable[[], T]) -> tuple[T, int | None]:
    """Returns a call's result, and how many bytes resident memory rose by during the call.

    Without glibc, the second is None.
    """
    if platform.libc_ver()[0] != "glibc":
        return call(), None
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the high-water mark.
    before = _high_water()
    return call(), _high_water() - before


def cuda_growth(call: Callable[[], T]) -> tuple[T, int | None]:
    """Returns a call's result, and how many bytes PyTorch's GPU memory rose by during the call."""
    import torch

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return call(), torch.cuda.max_memory_allocated() - before


def _high_water() -> int:
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)
