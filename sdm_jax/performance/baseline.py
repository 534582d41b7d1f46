"""Runs the oracle as a careful PyTorch programmer would, which makes it a fair baseline.

Attention is fused, and the residual stage and the head run only for clips whose loss reads them.
Shapes are named as in `oracle`.
"""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sdm_jax.performance import oracle
from sdm_jax.performance.oracle import STATIC_CAMERA, STATIC_SCENE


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
