"""The Structured Dynamics Model. For each transition from frame t-1 to frame t:

    p_t     = extract_p(p_{t-1}; h_{t-1}, h_t)      once_t  = predict_p(h_{t-1}; p_t)
    r_t     = extract_r(r_{t-1}; once_t, h_t)       twice_t = predict_r(once_t; r_t)

p never depends on r and the predictors carry nothing in time, so each of the four runs over the
whole clip before the next starts.

Axes: B clips, T frames, S = T - 1 transitions, N patches, C feature channels, D width.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from sdm_jax.layers.transformer import TOKEN_INIT, Dense, Mlp
from sdm_jax.sdm.extractor import Extractor
from sdm_jax.sdm.predictor import Predictor

Params = dict[str, Any]
Keep = Callable[[jax.Array], jax.Array]  # It picks some of a batch's clips.


class Tokens(NamedTuple):
    """The two motion tokens, each float32 [B, S, D] for a clip or [B, D] for one transition."""

    primary: jax.Array
    residual: jax.Array


class Dynamics(NamedTuple):
    """The tokens of a clip and the maps that they predict."""

    tokens: Tokens
    once: jax.Array  # [B, S, N, D]: the source map moved by the primary token
    twice: jax.Array  # [B, S, N, D]: that map moved by the residual token


def every_clip(clips: jax.Array) -> jax.Array:
    return clips


class SDM(nn.Module):
    """Explains each transition of a clip by a primary and a residual motion token.

    To change the model, subclass it, and name the class in `config.model.variant`.

    Attributes:
        channels: The number of feature channels, C.
        width: The width D of the tokens and of the fused maps.
        heads: The number of attention heads.
        extractor_depth: The number of blocks in each extractor.
        predictor_depth: The number of blocks in each predictor.
        registers: The number of register tokens in each extractor.
        dtype: The type of the activations. The weights and the tokens are always float32.
        flash: Whether the predictors use cuDNN attention.
        remat: Whether the predictors' activations are computed again for the gradient.
        unroll: The number of transitions in each iteration of a scan.
        grid: The rows and columns of the N patches.
    """

    channels: int
    width: int = 768
    heads: int = 12
    extractor_depth: int = 4
    predictor_depth: int = 2
    registers: int = 4
    dtype: DTypeLike = jnp.bfloat16
    # The next three change how the model runs, and not what it computes.
    flash: bool = False
    remat: bool = False
    unroll: int = 1
    grid: tuple[int, int] = (16, 16)

    def setup(self) -> None:
        self.initial_primary = self.param("initial_primary", TOKEN_INIT, (self.width,))
        self.initial_residual = self.param("initial_residual", TOKEN_INIT, (self.width,))
        self.fusion = Mlp(self.width, self.width, self.dtype)
        self.primary_extractor, self.primary_predictor = self.extractor(), self.predictor()
        self.residual_extractor, self.residual_predictor = self.extractor(), self.predictor()
        self.head = Dense(self.channels, dtype=self.dtype)

    def __call__(
        self,
        features: jax.Array,
        last: Tokens | None = None,
        keep: Keep = every_clip,
        maps: jax.Array | None = None,
    ) -> Dynamics:
        """Returns the tokens and the predicted maps for each transition of a batch of clips.

        Args:
            features: The backbone's features [B, T, N, C].
            last: The tokens [B, D] that led to the first frame, to continue a longer video. By
                default, the model starts from its learned initial tokens.
            keep: A function that picks the clips that go through the residual stage. The `residual`
                tokens and `twice` in the result hold only those clips.
            maps: The result of `self.maps(features)`, if the caller has it.
        """
        chex.assert_shape(features, (None, None, math.prod(self.grid), self.channels))
        h = self.maps(features) if maps is None else maps
        return self.explain(h, last or self.initial_tokens(len(features)), keep)

    def explain(self, h: jax.Array, last: Tokens, keep: Keep) -> Dynamics:
        """The model's equations, for maps [B, T, N, D]."""
        p = self.primary_extractor.consecutive(last.primary, h)
        once = self.primary_predictor(h[:, :-1], p)
        r = self.residual_extractor(keep(last.residual), keep(once), keep(h[:, 1:]))
        twice = self.residual_predictor(keep(once), r)
        return Dynamics(Tokens(p, r), once, twice)

    def predict(self, source: jax.Array, tokens: Tokens) -> Dynamics:
        """Moves maps [B, S, N, D] by tokens [B, S, D], which may be those of another clip."""
        once = self.primary_predictor(source, tokens.primary)
        return Dynamics(tokens, once, self.residual_predictor(once, tokens.residual))

    def maps(self, *features: jax.Array) -> jax.Array:
        """Turns features [..., N, C], whole or in parts along axis 1, into maps [..., N, D]."""
        return self.fusion(*features)

    def features(self, maps: jax.Array) -> jax.Array:
        """Turns maps [..., N, D] back into features [..., N, C]."""
        return self.head(maps)

    def initial_tokens(self, clips: int) -> Tokens:
        """Returns the learned tokens p_0 and r_0, each [B, D], for a batch of B = `clips`."""
        initial = (self.initial_primary, self.initial_residual)
        return Tokens(*(jnp.tile(token, (clips, 1)) for token in initial))

    @nn.nowrap
    def extractor(self, kind: type[Extractor] = Extractor) -> Extractor:
        size = (self.width, self.extractor_depth, self.heads, self.registers)
        return kind(self.grid, *size, self.dtype, self.unroll)

    @nn.nowrap
    def predictor(self) -> Predictor:
        size = (self.predictor_depth, self.heads)
        return Predictor(self.grid, *size, self.dtype, self.flash, self.remat)


def init_params(model: SDM, key: jax.Array, head_gain: float = 1.0) -> Params:
    """Returns random float32 weights, which suit any number of frames and patches.

    Kernels are LeCun normal, and `head_gain` multiplies the variance of the head's.
    """
    plain = model.clone(grid=(1, 1), flash=False, remat=False, unroll=1, dtype="float32")
    params = _init(plain, key)
    if "head" in params:
        params["head"]["kernel"] *= head_gain**0.5
    return params


@functools.partial(jax.jit, static_argnums=0, inline=True)  # Each architecture is traced once.
def _init(model: SDM, key: jax.Array) -> Params:
    features = jax.ShapeDtypeStruct((1, 2, 1, model.channels), jnp.float32)
    return model.lazy_init(key, features, method=lambda m, f: m.features(m(f).twice))["params"]
