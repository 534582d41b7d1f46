"""Describes a backbone without its weights. Those of the shipped configs need no network."""

from collections.abc import Sequence

from ml_collections import ConfigDict

from sdm_jax.backbones.vit import ViT
from sdm_jax.errors import UserError
from sdm_jax.video.sizes import Size, height_and_width


def _dinov2(width: int, registers: int) -> ViT:
    return ViT(
        blocks=tuple(range(12)),
        width=width,
        heads=width // 64,
        mlp_width=4 * width,
        patch_size=14,
        grid=37,
        registers=registers,
        antialias=registers > 0,
    )


KNOWN = {
    "facebook/dinov2-small": _dinov2(width=384, registers=0),
    "facebook/dinov2-base": _dinov2(width=768, registers=0),
    "facebook/dinov2-with-registers-small": _dinov2(width=384, registers=4),
    "facebook/dinov2-with-registers-base": _dinov2(width=768, registers=4),
    "random": ViT((0, 1), width=32, heads=2, mlp_width=128, patch_size=8, grid=4, registers=4),
}


def with_blocks(name: str, whole: ViT, blocks: Sequence[int] | None) -> ViT:
    """Returns a ViT that outputs only the chosen blocks, in the model's order.

    Args:
        name: The backbone's name, for error messages.
        whole: The ViT with all of its blocks.
        blocks: The blocks to keep. Negative indices count from the end; None or empty means all.

    Raises:
        UserError: If a block is out of range or repeated.
    """
    if blocks is None or len(blocks) == 0:
        return whole
    depth = len(whole.blocks)
    for block in blocks:
        if block not in range(-depth, depth):
            raise UserError(
                f"{name}: block {block!r} is out of range; choose from 0 to {depth - 1}, "
                f"or from -{depth} to -1 to count from the end."
            )
    chosen = tuple(sorted({int(block) % depth for block in blocks}))
    if len(chosen) < len(blocks):
        raise UserError(f"{name}: a block is repeated in {list(blocks)}; name each block once.")
    return whole.clone(blocks=chosen)


def patch_grid(image_size: Size, vit: ViT) -> tuple[int, int]:
    """Returns the numbers of rows and columns of patches in a frame."""
    sides = height_and_width(image_size)
    for side in sides:
        if side % vit.patch_size:
            raise UserError(
                f"config.features.image_size: {side} is not a multiple of the backbone's patch "
                f"size. Give {(side // vit.patch_size + 1) * vit.patch_size}, for example."
            )
    return sides[0] // vit.patch_size, sides[1] // vit.patch_size


def map_shape(features: ConfigDict, vit: ViT) -> tuple[int, int]:
    """Returns the numbers of patches and channels in a frame's features, after any projection."""
    rows, columns = patch_grid(features.image_size, vit)
    if features.projection > vit.channels:
        raise UserError(
            f"config.features.projection: {features.projection} is more than the backbone's "
            f"channels. Give at most {vit.channels}."
        )
    return rows * columns, features.projection or vit.channels
