"""The frozen backbone: DINOv2, DINOv3, MAE or SigLIP, as one ViT.

Axes: T frames, H and W pixels, N patches, L tokens, D width, F = D times the chosen blocks.
"""

import math
from types import SimpleNamespace

import torch
from torch import Tensor, nn

from sdm_jax.export.torch_layers import attention, rope_angles
from sdm_jax.layers.grid import LUMA, LUMA_MEAN, LUMA_STD


class ViTBlock(nn.Module):
    def __init__(self, vit: SimpleNamespace) -> None:
        super().__init__()
        self.vit = vit
        self.attention_norm = nn.LayerNorm(vit.width, vit.norm_eps)
        self.qkv = nn.Linear(vit.width, 3 * vit.width)
        self.attention_out = nn.Linear(vit.width, vit.width)
        self.mlp_norm = nn.LayerNorm(vit.width, vit.norm_eps)
        self.mlp_in = nn.Linear(vit.width, vit.mlp_width * (2 if vit.swiglu else 1))
        self.mlp_out = nn.Linear(vit.mlp_width, vit.width)

    def forward(self, x: Tensor, angles: Tensor | None) -> Tensor:
        """Updates the tokens [T, L, D], using RoPE if `angles` are given."""
        q, k, v = self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        x = x + self.attention_out(attention(q, k, v, self.vit.heads, angles, angles))
        y = self.mlp_in(self.mlp_norm(x))
        if self.vit.swiglu:
            gate, y = y.chunk(2, dim=-1)
            y = y * nn.functional.silu(gate)
        else:
            y = nn.functional.gelu(y, approximate="tanh" if self.vit.tanh_gelu else "none")
        return x + self.mlp_out(y)


class ViT(nn.Module):
    """A vision transformer that `vit`, the backbone's entry in config.json, describes."""

    def __init__(self, vit: SimpleNamespace) -> None:
        super().__init__()
        self.vit, self.prefix_length = vit, vit.cls_token + vit.registers
        self.patches = nn.Linear(3 * vit.patch_size**2, vit.width)
        if vit.grid:
            self.positions = nn.Parameter(torch.zeros(vit.grid, vit.grid, vit.width))
        if self.prefix_length:
            self.prefix = nn.Parameter(torch.zeros(self.prefix_length, vit.width))
        self.blocks = nn.ModuleList(ViTBlock(vit) for _ in range(vit.blocks[-1] + 1))

    def forward(self, frames: Tensor) -> Tensor:
        """Returns the chosen blocks' normalised patch tokens [T, N, F] of uint8 [T, H, W, 3]."""
        rows, columns = (side // self.vit.patch_size for side in frames.shape[1:3])
        x = self._embed(frames, rows, columns)
        angles = self._angles(rows, columns, x.device) if self.vit.rope_base else None
        chosen = []
        for i, block in enumerate(self.blocks):
            x = block(x, angles)
            if i in self.vit.blocks:
                patches = x[:, self.prefix_length :]
                chosen.append(nn.functional.layer_norm(patches, x.shape[-1:], eps=1e-6))
        if self.vit.brightness:
            # These samples are float32, so the features are too, even from a 16-bit backbone.
            chosen.append(self._brightness(frames))
        return torch.cat(chosen, dim=-1)

    def _brightness(self, frames: Tensor) -> Tensor:
        """Returns brightness samples [T, N, brightness²], each the mean of a square of pixels."""
        pixels, cells = frames / 255, self.vit.brightness
        grey = ((pixels * pixels.new_tensor(LUMA)).sum(dim=-1) - LUMA_MEAN) / LUMA_STD
        small = nn.functional.avg_pool2d(grey[:, None], self.vit.patch_size // cells)
        return nn.functional.pixel_unshuffle(small, cells).flatten(2).mT

    def _embed(self, frames: Tensor, rows: int, columns: int) -> Tensor:
        vit, pixels = self.vit, frames / 255
        pixels = (pixels - pixels.new_tensor(vit.pixel_mean)) / pixels.new_tensor(vit.pixel_std)
        cells = pixels.unflatten(2, (columns, -1)).unflatten(1, (rows, -1)).transpose(2, 3)
        x = self.patches(cells.flatten(3).flatten(1, 2).to(self.patches.weight.dtype))
        if vit.grid:
            table = self.positions.permute(2, 0, 1)[None].float()
            table = nn.functional.interpolate(
                table, (rows, columns), mode="bicubic", antialias=vit.antialias
            )
            x = x + table.flatten(2).mT.to(self.positions.dtype)
        if self.prefix_length:
            x = torch.cat([self.prefix.expand(len(x), -1, -1), x], dim=1)
        return x

    def _angles(self, rows: int, columns: int, device: torch.device) -> Tensor:
        """Returns DINOv3's RoPE angles. A frame spans -1 to 1 at any size; only patches rotate."""
        index = torch.arange(rows * columns, device=device)
        centres = (index // columns + 0.5) / rows, (index % columns + 0.5) / columns
        pairs = self.vit.width // self.vit.heads // 4
        angles = rope_angles(
            [(2 * math.pi * (2 * x - 1), pairs) for x in centres], self.vit.rope_base
        )
        return nn.functional.pad(angles, (0, 0, self.prefix_length, 0))
