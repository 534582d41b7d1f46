"""A variant of SDM with a third stage, whose token explains what the first two have left.

    export PYTHONPATH=examples
    sdm train --config smoke --config.model.variant=third_token:ThreeTokens --workdir runs/three
    sdm probe --config smoke --workdir runs/three
    sdm embed clip.mp4 --model runs/three --out tokens

The third token s travels beside r, so `residual` is [r, s] and twice as wide wherever it appears.
The loss compares `twice`, which is here the map after all three stages.
"""

import jax
import jax.numpy as jnp

from sdm_jax.layers.transformer import TOKEN_INIT
from sdm_jax.sdm.model import SDM, Dynamics, Keep, Tokens


class ThreeTokens(SDM):
    def setup(self) -> None:
        super().setup()
        self.initial_third = self.param("initial_third", TOKEN_INIT, (self.width,))
        self.third_extractor, self.third_predictor = self.extractor(), self.predictor()

    def initial_tokens(self, clips: int) -> Tokens:
        p0, r0 = super().initial_tokens(clips)
        return Tokens(p0, jnp.hstack([r0, jnp.tile(self.initial_third, (clips, 1))]))

    def explain(self, h: jax.Array, last: Tokens, keep: Keep) -> Dynamics:
        r0, s0 = jnp.split(last.residual, 2, axis=-1)
        (p, r), once, twice = super().explain(h, Tokens(last.primary, r0), keep)
        s = self.third_extractor(keep(s0), twice, keep(h[:, 1:]))
        return Dynamics(Tokens(p, jnp.dstack([r, s])), once, self.third_predictor(twice, s))

    def predict(self, source: jax.Array, tokens: Tokens) -> Dynamics:
        r, s = jnp.split(tokens.residual, 2, axis=-1)
        _, once, twice = super().predict(source, Tokens(tokens.primary, r))
        return Dynamics(tokens, once, self.third_predictor(twice, s))
