"""A backbone's shape, without its weights. Those of the shipped configs need no network."""

from collections.abc import Sequence

from ml_collections import ConfigDict

from sdm_jax.backbones.vit import ViT
from sdm_jax.errors import UserError

KNOWN = {
    f"facebook/dinov2{variant}-{size}": ViT(
        tuple(range(12)), width, width // 64, 4 * width, 14, 37, registers, antialias=registers > 0
    )
    for variant, registers in [("", 0), ("-with-registers", 4)]
    for size, width in [("small", 384), ("base", 768)]
}
KNOWN["random"] = ViT((0, 1), width=32, heads=2, mlp_width=128, patch_size=8, grid=4, registers=4)


def with_blocks(name: str, whole: ViT, blocks: Sequence[int] | None) -> ViT:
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


def with_brightness(vit: ViT, cells: int) -> ViT:
    if cells and vit.patch_size % cells:
        raise UserError(
            f"config.features.brightness: {cells} does not divide the backbone's patch size, "
            f"{vit.patch_size}. Give {vit.patch_size // 2}, for example."
        )
    return vit.clone(brightness=cells)


def map_shape(features: ConfigDict, vit: ViT) -> tuple[int, int]:
    """The patches and channels of a frame's features, after any projection."""
    side, rest = divmod(features.image_size, vit.patch_size)
    if rest:
        raise UserError(
            f"config.features.image_size: {features.image_size} is not a multiple of the "
            f"backbone's patch size. Give {(side + 1) * vit.patch_size}, for example."
        )
    if features.projection > vit.channels:
        raise UserError(
            f"config.features.projection: {features.projection} is more than the backbone's "
            f"channels. Give at most {vit.channels}."
        )
    return side**2, features.projection or vit.channels
