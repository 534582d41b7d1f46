"""Builds AdamW or Muon, with gradient clipping and a warm-up, hold and cosine schedule."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

SKIP_AFTER = 200  # steps into a phase; the first gradients of a new loss are large by nature


class Skipping(NamedTuple):
    """The state of an optimiser that skips updates whose gradient is too large."""

    done: jax.Array  # int [], the number of updates, including those that were skipped
    skips: jax.Array  # int [], the number that were skipped
    skipped: jax.Array  # bool [], whether the last one was skipped
    inner: Any


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """The optimiser of a run of `steps` steps.

    Its other fields are `config.optimizer`'s keys, apart from the last three. Those come from a
    task whose loss changes during the run.
    """

    learning_rate: float
    steps: int
    name: str = "adamw"
    warmup_steps: int = 0
    hold: float = 0.0
    beta2: float = 0.999
    weight_decay: float = 0.0
    clip_norm: float = 1.0
    skip_norm: float = 0.0  # If set, a larger or non-finite gradient makes no update.
    phase_starts: tuple[int, ...] = (0,)  # A new loss begins at each of these steps.
    decay_idle: bool = True  # If False, a weight that gets no gradient stays as it is.

    @classmethod
    def of(cls, config: Any, task: object) -> "Optimizer":
        """Returns a config's optimiser, with any `optimizer_settings` of a task or a workload."""
        settings = {**config.optimizer, **getattr(task, "optimizer_settings", {})}
        return cls(config.learning_rate, config.steps, **settings)

    @property
    def schedule(self) -> dict[str, np.ndarray]:
        """The fields that say when a run does what, as arrays to pass to a compiled step."""
        counts = dict.fromkeys(("steps", "warmup_steps", "phase_starts"), np.int32)
        types = dict(learning_rate=np.float32, hold=np.float32) | counts
        return {name: np.asarray(getattr(self, name), kind) for name, kind in types.items()}

    def rate(self, done: Any) -> jax.Array:
        """Returns the learning rate after `done` updates. It is never 0 within a run."""
        return _rate(done, self.learning_rate, self.steps, self.warmup_steps, self.hold)

    def build(self) -> optax.GradientTransformationExtraArgs:
        """Returns the optax optimiser. Norms, biases and tokens get neither decay nor Muon.

        Its `update` takes the entries of any `schedule` as keywords, in place of this one's. So one
        compiled step serves runs of every length and learning rate.
        """

        def update(gradients: Any, state: Any, params: Any = None, **schedule: Any) -> Any:
            return dataclasses.replace(self, **schedule)._chain().update(gradients, state, params)

        return optax.GradientTransformationExtraArgs(self._chain().init, update)

    def _clipped(self, gradients: Any, params: Any) -> Any:
        return optax.tree.scale(jnp.minimum(self.clip_norm / global_norm(gradients), 1), gradients)

    def _chain(self) -> optax.GradientTransformation:
        if self.name == "muon":
            matrix = optax.contrib.MuonDimensionNumbers()
            update = optax.contrib.muon(
                self.rate,
                weight_decay=self.weight_decay,
                adam_b2=self.beta2,
                consistent_rms=0.2,  # AdamW's size of update, so that the same rate suits both
                muon_weight_dimension_numbers=lambda tree: _by_kind(tree, matrix, None),
            )
        else:
            update = optax.adamw(
                self.rate,
                b2=self.beta2,
                weight_decay=self.weight_decay,
                mask=lambda tree: _by_kind(tree, True, False),
            )
        clipped = optax.chain(optax.stateless(self._clipped), update)
        clipped = clipped if self.decay_idle else _sparing_idle(clipped)
        return _skipping(clipped, self.skip_norm, self.phase_starts) if self.skip_norm else clipped


def global_norm(tree: Any) -> jax.Array:
    """Returns `optax.tree.norm`, in one kernel for each matrix and a few for all the vectors."""
    leaves = jax.tree.leaves(tree)
    squares = [jnp.square(x).sum(axis=-1) if x.ndim > 1 else jnp.square(x) for x in leaves]
    joined = jnp.concatenate([x.ravel() for x in squares])
    return jnp.sqrt(jax.lax.optimization_barrier(joined).sum())  # XLA would split the sum again.


def skip_metrics(state: Any) -> dict[str, jax.Array]:
    """Returns whether the last update was skipped, and the fraction of all that were."""
    if not isinstance(state, Skipping):
        return {}
    return dict(skipped=state.skipped, skipped_share=state.skips / state.done)


@jax.jit
def _rate(done: Any, peak: float, steps: int, warmup_steps: int, hold: float) -> jax.Array:
    warm_up = jnp.minimum((done + 1) / jnp.maximum(warmup_steps, 1), 1)
    start = warmup_steps + hold * jnp.maximum(steps - warmup_steps, 0)
    # optax's schedules take no traced lengths, so this one gets the fraction that is done.
    progress = jnp.maximum(done - start, 0) / jnp.maximum(steps - start, 1)
    return peak * warm_up * optax.cosine_decay_schedule(1.0, decay_steps=1)(progress)


def _sparing_idle(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Wraps an optimiser so that it leaves alone each array whose whole gradient is 0.

    Otherwise weight decay would shrink the layers that only a later phase uses.
    """

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        updates, state = inner.update(gradients, state, params)
        return jax.tree.map(lambda g, x: jnp.where(g.any(), x, 0), gradients, updates), state

    return optax.GradientTransformation(inner.init, update)


def _skipping(
    inner: optax.GradientTransformation, limit: float, starts: tuple[int, ...]
) -> optax.GradientTransformation:
    """Wraps an optimiser so that it skips gradients that are not finite or exceed `limit`.

    A skip leaves the weights and moments as they are. Step counts still advance, and so does the
    schedule. For SKIP_AFTER steps after each of `starts`, only gradients that are not finite count.
    """

    def init(params: Any) -> Skipping:
        return Skipping(jnp.int32(0), jnp.int32(0), jnp.bool_(False), inner.init(params))

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Skipping]:
        norm = global_norm(gradients)
        since = state.done - jnp.array(starts)
        in_grace = ((since >= 0) & (since < SKIP_AFTER)).any()
        skip = ~jnp.isfinite(norm) | ((norm > limit) & ~in_grace)
        updates, moved = inner.update(gradients, state.inner, params)
        kept = jax.tree.map(
            lambda old, new: new if new.dtype == jnp.int32 else jnp.where(skip, old, new),
            *(state.inner, moved),
        )
        updates = jax.tree.map(lambda x: jnp.where(skip, 0, x), updates)
        return updates, Skipping(state.done + 1, state.skips + skip, skip, kept)

    return optax.GradientTransformation(init, update)


def _by_kind(params: Any, kernel: Any, other: Any) -> Any:
    """Returns a tree like `params`, with `kernel` for each kernel and `other` for the rest."""
    return jax.tree.map_with_path(lambda at, _: kernel if at[-1].key == "kernel" else other, params)
