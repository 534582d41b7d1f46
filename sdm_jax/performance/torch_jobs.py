"""The PyTorch side of each benchmark, as an object for `remote` to hold.

`Baseline` runs the oracle as a careful PyTorch programmer would, which makes the comparison fair.
Attention is fused, and the residual stage and the head run only for clips whose loss reads them.
Shapes are named as in `oracle`.
"""

import copy
import ctypes
import platform
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from sdm_jax.backbones.vit import DTYPES
from sdm_jax.data.batch import count_bytes
from sdm_jax.errors import UserError
from sdm_jax.export import torch_vit
from sdm_jax.performance import oracle
from sdm_jax.performance.bench_sdm import COMPILED, JAX_ONLY_OPTIONS
from sdm_jax.performance.oracle import STATIC_CAMERA, STATIC_SCENE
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


class Baseline(nn.Module):
    """The oracle's loss, computed faster and with the same weights.

    Args:
        literal: The oracle, whose weights are shared and not copied.
        labels: The labels of the clips, in sorted order. Every batch must have these.
        dtype: The dtype of matmuls. The arguments after it are those of `oracle.loss`.
    """

    def __init__(
        self,
        literal: oracle.Oracle,
        labels: Sequence[int],
        dtype: torch.dtype = torch.float32,
        static_scene: bool = True,
        static_camera: bool = True,
        static_camera_weight: float = 0.5,
        distance: str = "mse",
    ) -> None:
        super().__init__()
        self.model = copy.deepcopy(literal, {id(x): x for x in literal.parameters()})
        for module in self.model.modules():
            if isinstance(module, oracle.Attention):
                module.attend = nn.functional.scaled_dot_product_attention
        scenes, cameras = labels.count(STATIC_SCENE), labels.count(STATIC_CAMERA)
        self.scenes = slice(0, scenes * static_scene)
        self.cameras = slice(scenes, scenes + cameras * static_camera)
        self.moving = slice(self.scenes.stop, len(labels))
        self.dtype, self.camera_weight = dtype, static_camera_weight
        self.distance = dict(mse=nn.functional.mse_loss, l1=nn.functional.l1_loss)[distance]

    def forward(self, codes: Tensor, scales: Tensor) -> Tensor:
        """Returns the loss of features stored as int8 codes [B, T, N, C] with scales [B, T, C]."""
        clips, frames, patches, channels = codes.shape
        geometry = (self.model.grid, self.model.pairs, codes.device)
        angles = oracle.angles_2d(*geometry), oracle.angles_3d(*geometry)
        fused = [self.fuse(codes[:, t], scales[:, t]) for t in range(frames)]
        f, h = zip(*fused, strict=True)
        p = self.model.initial_primary.repeat(clips, 1, 1)
        r = self.model.initial_residual.repeat(clips, 1, 1)
        r = r if self.model.joint else r[self.moving].clone()
        total = scales.new_zeros(())
        for t in range(1, frames):
            p, r, error = self.transition(p, r, h[t - 1], h[t], f[t - 1], f[t], *angles)
            total = total + error
        return total / (clips * (frames - 1) * patches * channels)

    def fuse(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """Returns one frame's features [B, N, C], in the matmuls' dtype, and its map [B, N, D]."""
        features = (codes * scales[:, None]).to(self.dtype)
        return features, self.model.fusion(features)

    def transition(
        self,
        p: Tensor,
        r: Tensor,
        source: Tensor,
        target: Tensor,
        before: Tensor,
        after: Tensor,
        map_angles: Tensor,
        pair_angles: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Runs one transition from the map `source` to the map `target`.

        Returns:
            The next primary and residual tokens, and the summed error against the features of the
            two frames, `before` and `after`.
        """
        model, moving = self.model, self.moving
        if model.joint:
            both = model.joint_extractor(torch.cat([p, r], dim=1), source, target, pair_angles)
            p, r = (x.contiguous() for x in both.chunk(2, dim=1))
        else:
            p = model.primary_extractor(p, source, target, pair_angles)
        once = model.primary_predictor(source, p, map_angles)
        error = self._error(once[self.scenes], after[self.scenes])
        error += self.camera_weight * self._error(once[self.cameras], before[self.cameras])
        if moving.start < moving.stop:
            if not model.joint:
                r = model.residual_extractor(r, once[moving], target[moving], pair_angles)
            twice = model.residual_predictor(
                once[moving], r[moving] if model.joint else r, map_angles
            )
            error += self._error(twice, after[moving])
        return p, r, error

    def compile_parts(self) -> None:
        """Compiles one transition and uses it for all, which spares most of the compile time."""
        for name in ("fuse", "transition"):
            setattr(self, name, torch.compile(getattr(self, name), dynamic=False))

    def _error(self, maps: Tensor, truth: Tensor) -> Tensor:
        if not len(maps):
            return maps.new_zeros((), dtype=torch.float32)
        return self.distance(self.model.head(maps).float(), truth.float(), reduction="sum")
