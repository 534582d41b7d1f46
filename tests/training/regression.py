"""A task that is not SDM, and compiles at once."""

import jax
import jax.numpy as jnp
import numpy as np

from sdm_jax.config import load_config
from sdm_jax.training import loop, sharding
from sdm_jax.training.metrics import read_metrics


class Regression:
    """The batch of step `poisoned` gives `poison`."""

    constants = ()

    def __init__(self, mesh, poisoned=None, poison=np.nan):
        self.mesh, self.poisoned, self.poison = mesh, poisoned, poison

    def init(self, key):
        return dict(kernel=jax.random.normal(key, (4, 4)))

    def loss(self, params, x):
        return jnp.sqrt(jnp.mean((x @ params["kernel"] - x) ** 2))

    def batches(self, steps):
        for step in steps:
            x = np.random.default_rng(step).normal(size=(8, 4)).astype(np.float32)
            yield sharding.place_batch(
                x * (self.poison if step + 1 == self.poisoned else 1), self.mesh
            )

    def evaluate(self, params):
        return dict(held_out_loss=float(self.loss(params, jnp.eye(4))))


def train(workdir, fsdp=1, optimizer="adamw", overrides=(), **faults):
    settings = dict(overrides, checkpoint_every=3) | {"optimizer.name": optimizer}
    config = load_config("smoke", settings)
    mesh = sharding.make_mesh(fsdp, config.batch_size)
    workdir.mkdir(exist_ok=True)
    loop.train(Regression(mesh, **faults), config, mesh, workdir)
    return [(row["step"], row["loss"]) for row in read_metrics(workdir)]


def saved(workdir):
    return sorted(int(path.name) for path in (workdir / "checkpoints").iterdir())
