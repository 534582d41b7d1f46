"""The smoke model with random weights, so that no head is still at its zero start."""

import jax
import numpy as np

from sdm_jax.config import load_config
from sdm_jax.scr4tch.loss import Draws, Learner
from sdm_jax.scr4tch.model import Network

FRAMES = np.random.default_rng(0).random((3, 16, 16, 3), np.float32)


def network(overrides=None):
    model, rng = Learner.of(load_config("scr4tch_smoke", overrides)).model, np.random.default_rng(1)
    shapes = jax.eval_shape(Learner(model, None).init, jax.random.key(0))

    def drawn(path, x):
        return (path[-1].key == "scale") + 0.2 * rng.standard_normal(x.shape, np.float32)

    return Network(model, jax.tree.map_with_path(drawn, shapes))


def draws(net, **fixed):
    drawn = jax.jit(Draws.of, static_argnums=(1, 2, 3))(jax.random.key(2), net.model, 3, True)
    return drawn._replace(**{name: np.asarray(x) for name, x in fixed.items()})
