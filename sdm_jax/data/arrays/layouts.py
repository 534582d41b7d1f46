"""Works out which axes of a saved array hold the frames, the tokens and the channels.

Axes: T frames, L tokens (any CLS and registers, then the patches), H and W the grid of patches,
K blocks, D the backbone's width, and C = K times D, plus any brightness samples.
"""

import dataclasses

import einops
import numpy as np

from sdm_jax.backbones.vit import ViT
from sdm_jax.data.arrays.files import ArrayFile
from sdm_jax.errors import UserError

ORDERS = (
    *("T L C", "T H W C", "T C H W"),
    *("T K L D", "T L K D", "T K H W D", "T K D H W"),
    *("K T L D", "K T H W D", "K T D H W"),
)


@dataclasses.dataclass(frozen=True)
class Layout:
    """An order of axes, with the size of each. The number of frames is free, and is None."""

    order: str
    sizes: tuple[int | None, ...]

    def __str__(self) -> str:
        return f"[{', '.join(str(size or 'T') for size in self.sizes)}]"

    def count_frames(self, array: ArrayFile) -> int:
        """Returns the array's number of frames, or raises a UserError if it has another layout."""
        if _without_time(self.order, array.shape) != self.sizes:
            raise UserError(
                f"{array.name}: has shape {list(array.shape)}, but the arrays that were checked "
                f"against their videos have {self}. Extract it as those were."
            )
        return array.shape[self.sizes.index(None)]

    def read(self, array: ArrayFile, frame: int) -> np.ndarray:
        """Reads a frame as float32 [L, C], or raises a UserError if any value is not finite."""
        values = array.take(self.sizes.index(None), frame)
        if not np.isfinite(values).all():
            raise UserError(
                f"{array.name}: frame {frame} holds NaN or infinity. Extract it again, in float32 "
                "or bfloat16 if float16 overflowed."
            )
        tokens = "L" if "L" in self.order else "H W"
        channels = "C" if "C" in self.order else "K D"
        return einops.rearrange(values, f"{self.order} -> (T {tokens}) ({channels})")


def possible_layouts(array: ArrayFile, vit: ViT, image_size: int) -> list[Layout]:
    """Returns the layouts in which an array could hold the ViT's features of such images.

    Raises:
        UserError: If there is none. The message says which size is wrong.
    """
    side, grey = image_size // vit.patch_size, vit.brightness**2
    lengths = sorted({side**2 + x for x in (0, vit.cls_token, vit.cls_token + vit.registers)})

    def fits(axis: str, size: int, extra: int) -> bool:
        blocks, rest = divmod(size - extra, vit.width)
        return dict(
            T=True,
            L=size in lengths,
            H=size == side,
            W=size == side,
            K=size >= len(vit.blocks),
            D=size == vit.width and not extra,
            C=blocks >= len(vit.blocks) and not rest,
        )[axis]

    def layouts(extra: int) -> list[Layout]:
        return [
            Layout(order, _without_time(order, array.shape))
            for order in ORDERS
            if len(axes := order.split()) == len(array.shape)
            and all(fits(axis, size, extra) for axis, size in zip(axes, array.shape, strict=True))
        ]

    if found := layouts(grey):
        return found
    if layouts(0):
        raise UserError(
            f"{array.name}: lacks the {grey} brightness samples of each patch that this model "
            "matches frames by (config.features.brightness). Give the videos themselves as "
            "config.data.videos, or train a model without matching, such as --config sdm."
        )
    raise UserError(
        f"{array.name}: has shape {list(array.shape)}, but the config needs [frames, "
        f"{' or '.join(map(str, lengths))} tokens, {vit.channels} channels]: {side} x {side} "
        f"patches at {image_size} pixels, with or without CLS and registers, from blocks "
        f"{list(vit.blocks)} of width {vit.width}. Save every patch token of a video in one file, "
        "and set config.features.backbone, blocks and image_size to what you extracted."
    )


def _without_time(order: str, shape: tuple[int, ...]) -> tuple[int | None, ...]:
    time = order.split().index("T")
    return tuple(None if axis == time else size for axis, size in enumerate(shape))
