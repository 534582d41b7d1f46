"""A ViT whose features also hold each patch's brightness, which matching needs. It is ours.

Axes are those of `vit.py`.
"""

import dataclasses
import functools

import einops
import jax
import jax.numpy as jnp

from sdm_jax.backbones.vit import ViT
from sdm_jax.errors import UserError
from sdm_jax.layers.grid import LUMA, LUMA_MEAN, LUMA_STD


class BrightnessViT(ViT):
    """A ViT whose patches end with `brightness`² samples of their standardised grey level."""

    brightness: int = 1

    @property
    def extra_channels(self) -> int:
        return self.brightness**2

    def pieces(self, frames: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
        red, green, blue = (x * frames[..., i] for i, x in enumerate(LUMA))
        grey = ((red + green + blue) / 255 - LUMA_MEAN) / LUMA_STD
        # Adding up strided slices is many times faster on a CPU than a mean over such short axes.
        count, side = self.brightness, self.patch_size // self.brightness
        lines = functools.reduce(jnp.add, [grey[..., i::side, :] for i in range(side)])
        cells = functools.reduce(jnp.add, [lines[..., i::side] for i in range(side)]) / side**2
        samples = einops.rearrange(cells, "... (h y) (w x) -> ... (h w) (y x)", y=count, x=count)
        return [*super().pieces(frames), (samples, samples.mean(axis=-2))]


def with_brightness(vit: ViT, cells: int) -> ViT:
    """Returns the same ViT with `cells`² brightness samples in each patch, or with none."""
    if cells and vit.patch_size % cells:
        raise UserError(
            f"config.features.brightness: {cells} does not divide the backbone's patch size, "
            f"{vit.patch_size}. Give {vit.patch_size // 2}, for example."
        )
    fields = {field.name: getattr(vit, field.name) for field in dataclasses.fields(ViT)}
    return BrightnessViT(**fields, brightness=cells) if cells else ViT(**fields)
