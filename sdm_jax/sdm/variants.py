"""Builds the model that a config asks for: the paper's, or a variant of it.

`joint` is one of the paper's ablations. The other options are ours. With `matching`, the extractors
fit the tokens to matches between patches. With `warping`, the predictors move the features f
themselves by the tokens' displacements u, so that a map is C channels wide and not D:

    once_t = warp(f_{t-1}; u(p_t))              twice_t = warp(f_{t-1}; u(p_t) + u(r_t))

Axes are those of `model.py`.
"""

import pkgutil
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from sdm_jax.backbones.architectures import map_shape, patch_grid
from sdm_jax.backbones.vit import ViT
from sdm_jax.errors import UserError
from sdm_jax.layers.transformer import LayerNorm, Mlp
from sdm_jax.sdm.extractor import Extractor
from sdm_jax.sdm.matching import fields
from sdm_jax.sdm.matching.fields import Displacement, warp
from sdm_jax.sdm.matching.fitting import PrimaryFit, ResidualFit
from sdm_jax.sdm.matching.matches import Matches, match_frames
from sdm_jax.sdm.model import SDM, Dynamics, Keep, Tokens, every_clip
from sdm_jax.sdm.rules import OPTIONS


def build_model(config: ConfigDict, vit: ViT, **overrides: Any) -> SDM:
    """Returns the model of a config, for the features of a backbone. `overrides` set its fields."""
    sizes = {**config.model, "channels": map_shape(config.features, vit)[1], **overrides}
    sizes["grid"] = patch_grid(config.features.image_size, vit)
    options, name = {key: sizes.pop(key) for key in OPTIONS}, sizes.pop("variant")
    if any(options.values()):
        return Rewired(**sizes, **options, brightness=config.features.brightness)
    return _subclass(name)(**sizes) if name else SDM(**sizes)


def refuse_variant(config: ConfigDict, command: str) -> None:
    """Raises UserError if the model is a subclass, since `command` needs it in PyTorch too."""
    if name := config.model.variant:
        raise UserError(f"`sdm {command}`: {name} exists only in JAX. Port it to PyTorch first.")


def _subclass(name: str) -> type[SDM]:
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"config.model.variant: cannot import {name} ({error}). Give MODULE:CLASS, and put "
            "the module's folder on PYTHONPATH."
        ) from error
    if not (isinstance(found, type) and issubclass(found, SDM)):
        raise UserError(f"config.model.variant: {name} is no subclass of sdm_jax.sdm.model.SDM.")
    return found


class MixingExtractor(Extractor):
    """An extractor that reads, in place of the target map, an MLP of each patch and its change."""

    def setup(self) -> None:
        super().setup()
        self.pair_mlp = Mlp(2 * self.width, self.width, self.dtype)
        self.pair_norm = LayerNorm(self.dtype)

    def pair(self, source: jax.Array, target: jax.Array) -> jax.Array:
        a, b = self.map_norm(source), self.map_norm(target)
        mixed = self.pair_norm(self.pair_mlp(jnp.concatenate([a, 2 * (b - a)], axis=-1)))
        return jnp.concatenate([a, mixed], axis=2)

    def consecutive(self, last: jax.Array, maps: jax.Array) -> jax.Array:
        return self(last, maps[:, :-1], maps[:, 1:])  # A frame has other keys in each of its roles.


class Rewired(SDM):
    """SDM with other extractors, other predictors, or both. A part that is unused has no weights.

    Attributes:
        joint: Whether one extractor gives both tokens at once.
        pair_mixing: Whether the extractors are `MixingExtractor`s.
        matching: Whether the extractors fit the tokens to matches between patches.
        warping: Whether the predictors warp the features by the tokens' displacements.
        brightness: The number of brightness samples along a patch's side. The last `brightness`²
            channels of the features hold them.
    """

    joint: bool = False
    pair_mixing: bool = False
    matching: bool = False
    warping: bool = False
    brightness: int = 0

    def setup(self) -> None:
        super().setup()
        size = (self.width, self.extractor_depth, self.dtype, self.unroll)
        self.joint_extractor = self.extractor()
        self.primary_fit, self.residual_fit = PrimaryFit(*size), ResidualFit(*size)
        self.primary_displacement = Displacement(fields.polynomial_field, self.matching)
        self.residual_displacement = Displacement(fields.residual_field, self.matching)

    def __call__(
        self,
        features: jax.Array,
        last: Tokens | None = None,
        keep: Keep = every_clip,
        maps: jax.Array | None = None,
        matches: Matches | None = None,
    ) -> Dynamics:
        """Is as `SDM`'s. `matches` is the result of `match_frames`, if the caller has it."""
        p0, r0 = last or self.initial_tokens(len(features))
        maps = self.maps(features) if maps is None else maps
        source = maps[:, :-1]
        if self.matching:
            matches = matches or match_frames(features, self.brightness)
            p = self.primary_fit(p0, matches, matches.displacement)
            once = self._once(source, p)
            gap = matches.displacement - fields.polynomial_field(p, features.shape[2])
            r = self.residual_fit(*jax.tree.map(keep, (r0, matches, gap)))
        elif self.joint:
            both = self.joint_extractor.consecutive(jnp.stack([p0, r0], 1), self._fused(maps))
            p, r = both[:, :, 0], keep(both[:, :, 1])
            once = self._once(source, p)
        else:
            h = self._fused(maps)
            p = self.primary_extractor.consecutive(p0, h)
            once = self._once(source, p)
            r = self.residual_extractor(keep(r0), self._fused(keep(once)), keep(h[:, 1:]))
        return Dynamics(Tokens(p, r), once, self._twice(keep(source), keep(once), keep(p), r))

    def predict(self, source: jax.Array, tokens: Tokens) -> Dynamics:
        once = self._once(source, tokens.primary)
        return Dynamics(tokens, once, self._twice(source, once, *tokens))

    def maps(self, *features: jax.Array) -> jax.Array:
        return jnp.hstack(features) if self.warping else self.fusion(*features)

    def features(self, maps: jax.Array) -> jax.Array:
        return maps if self.warping else self.head(maps)

    @nn.nowrap
    def extractor(self, kind: type[Extractor] = Extractor) -> Extractor:
        return super().extractor(MixingExtractor if self.pair_mixing else kind)

    def _fused(self, maps: jax.Array) -> jax.Array:
        return self.fusion(maps) if self.warping else maps

    def _once(self, source: jax.Array, p: jax.Array) -> jax.Array:
        if not self.warping:
            return self.primary_predictor(source, p)
        return warp(source, self.primary_displacement(p, source.shape[2]), self.brightness)

    def _twice(self, source: jax.Array, once: jax.Array, p: jax.Array, r: jax.Array) -> jax.Array:
        if not self.warping:
            return self.residual_predictor(once, r)
        # Every warp blurs the map, so the source is warped once, by the sum of the displacements.
        patches = source.shape[2]
        both = self.primary_displacement(p, patches) + self.residual_displacement(r, patches)
        return warp(source, both, self.brightness)
