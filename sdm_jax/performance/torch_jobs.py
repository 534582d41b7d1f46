"""The PyTorch side of each benchmark, as an object for `remote` to hold."""

import ctypes
import platform
import re
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from sdm_jax.backbones.vit import DTYPES
from sdm_jax.data.batch import count_bytes
from sdm_jax.errors import UserError
from sdm_jax.export import torch_vit
from sdm_jax.performance import oracle
from sdm_jax.performance.baseline import Baseline
from sdm_jax.performance.bench_sdm import COMPILED, JAX_ONLY_OPTIONS
from sdm_jax.performance.timing import Job
from sdm_jax.sdm.workload import SdmWorkload

LITERAL, EAGER = "pytorch literal", "pytorch eager"


class OnDevice:
    """Work on "cpu" or "cuda"."""

    def __init__(self, device: str) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise UserError("JAX has a GPU and PyTorch has none. Install its build for CUDA.")
        self.device = device
        # This matches JAX's default precision on each device.
        torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")

    def wait(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()


class Steps(OnDevice):
    """The training steps of the three baselines, on the batch and in the precision of ours.

    LITERAL, EAGER and COMPILED share one set of weights and one fused AdamW, to spare memory. There
    is also a bare matmul with sides of `size`.
    """

    def __init__(self, device: str, config: dict[str, Any], size: int) -> None:
        super().__init__(device)
        self._config = options = ConfigDict(config)
        workload = SdmWorkload(options, jax.devices()[:1])
        self._batch, self._grid = workload.random_batch(), workload.learner.model.grid
        self._dtype = getattr(torch, options.model.dtype)
        self._model, self._losses = self._baselines(device, self._dtype)
        self._matrix = torch.randn(size, size, dtype=self._dtype, device=device)
        self._optimizer = torch.optim.AdamW(
            self._model.parameters(),
            options.learning_rate,
            (0.9, options.optimizer.beta2),
            weight_decay=options.optimizer.weight_decay,
            fused=True,
        )
        for weight in self._model.parameters():
            weight.grad = torch.zeros_like(weight)
        self._update()  # This makes the optimiser's state, so that no step is charged for it.

    def flops_per_clip(self) -> dict[str, float]:
        """Returns each baseline's FLOPs, as PyTorch counts them on tensors with no data."""
        (_, losses), flops = self._baselines("meta", torch.float32), {}
        for name in (LITERAL, EAGER):
            with FlopCounterMode(display=False) as counter:
                losses[name]().backward()
            flops[name] = counter.get_total_flops() / self._config.batch_size
        return flops | {COMPILED: flops[EAGER]}

    def first_step(self, name: str) -> tuple[float, int | None]:
        """Runs a baseline once, and returns the seconds and the peak bytes that it took."""
        # The batch, the weights and AdamW's two moments stay in memory between steps.
        resident = count_bytes(self._batch[:2]) + 3 * sum(
            x.nbytes for x in self._model.parameters()
        )
        before = self._peak_bytes(reset=True)
        seconds = Job(lambda: self.step(name), self.wait).seconds()
        return seconds, resident + self._peak_bytes() - before if before else None

    def step(self, name: str) -> None:
        """Starts one training step of the baseline with this name."""
        with torch.autocast(self.device, torch.bfloat16, self._dtype == torch.bfloat16):
            loss = self._losses[name]()
        loss.backward()
        self._update()

    def matmul(self) -> None:
        torch.matmul(self._matrix, self._matrix)

    def _baselines(
        self, device: str, dtype: torch.dtype
    ) -> tuple[oracle.Oracle, dict[str, Callable[[], Tensor]]]:
        """Returns a new model, and each baseline's loss of the batch with that model's weights."""
        config, order = self._config, np.argsort(self._batch.labels, kind="stable")
        codes, scales, labels = (
            torch.from_numpy(np.asarray(x)[order]).to(device) for x in self._batch
        )
        size = {k: x for k, x in config.model.items() if k not in ("dtype", *JAX_ONLY_OPTIONS)}
        with torch.device(device):
            model = oracle.Oracle(codes.shape[-1], **size, grid=self._grid)

        def literal() -> Tensor:
            features = codes * scales[:, :, None]
            return oracle.loss(model(features), features, labels, **config.loss)

        in_order = np.sort(self._batch.labels).tolist()
        eager, compiled = (Baseline(model, in_order, dtype, **config.loss) for _ in range(2))
        compiled.compile_parts()
        return model, {
            LITERAL: literal,
            EAGER: lambda: eager(codes, scales),
            COMPILED: lambda: compiled(codes, scales),
        }

    def _update(self) -> None:
        clip_norm = self._config.optimizer.clip_norm
        torch.nn.utils.clip_grad_norm_(self._model.parameters(), clip_norm, foreach=True)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def _peak_bytes(self, reset: bool = False) -> int:
        """Returns the most memory that was in use since a `reset`, or 0 on a CPU without glibc."""
        if self.device == "cuda":
            if reset:
                torch.cuda.reset_peak_memory_stats()
            return torch.cuda.max_memory_allocated()
        if platform.libc_ver()[0] != "glibc":
            return 0
        if reset:
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")  # This resets the high-water mark.
        (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return 1024 * int(kilobytes)


class Backbone(OnDevice):
    """A ViT with the given fields and random weights, on random frames of this shape."""

    def __init__(self, device: str, vit: dict[str, Any], shape: list[int]) -> None:
        super().__init__(device)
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
