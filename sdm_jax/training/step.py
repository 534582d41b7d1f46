"""One jitted, donated training step for any loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax
from jax.sharding import Mesh, PartitionSpec

from sdm_jax.training import sharding
from sdm_jax.training.optimizer import skip_metrics
from sdm_jax.training.sharding import AXES, BY_CLIP, DATA, FSDP


class State(NamedTuple):
    params: Any
    optimizer: Any


class Trainer:
    """Lays a state out on a mesh, and steps it.

    Args:
        init: From a key to weights.
        loss: From weights, one device's clips and any constants to the clips' mean loss, or to
            that and a dict of other means to log. Each device runs it alone, so nothing inside it,
            such as a scan, can wait on another.
        accumulate: Each device takes its clips in this many parts, one after another.

    `step(state, batch, *constants)` gives the next state and its figures. Constants, such as frozen
    weights, are whole on every device.
    """

    def __init__(
        self,
        init: Callable[[jax.Array], Any],
        loss: Callable[..., Any],
        optimizer: optax.GradientTransformation,
        mesh: Mesh,
        accumulate: int = 1,
    ) -> None:
        def fresh(key: jax.Array) -> State:
            params = init(key)
            return State(params, optimizer.init(params))

        self.shapes: State = sharding.with_shardings(jax.eval_shape(fresh, jax.random.key(0)), mesh)
        shardings = jax.tree.map(lambda x: x.sharding, self.shapes)
        specs = jax.tree.map(lambda x: x.spec, shardings.params)

        def share(params: Any, clips: Any, constants: Any) -> tuple[jax.Array, Any]:
            result = loss(params, clips, *constants)
            value, terms = result if isinstance(result, tuple) else (result, {})
            figures = jax.tree.map(lambda x: x / mesh.size / accumulate, terms | dict(loss=value))
            return figures["loss"], figures

        @jax.shard_map(
            mesh=mesh,
            in_specs=(specs, BY_CLIP, PartitionSpec()),
            out_specs=(PartitionSpec(), specs),
            check_vma=False,
        )
        def loss_and_gradients(shards: Any, batch: Any, constants: Any) -> tuple[Any, Any]:
            params, gradient = jax.tree.map(_gather, shards, specs), jax.grad(share, has_aux=True)
            gradients, figures = _sum_over_parts(
                lambda clips: gradient(params, clips, constants), batch, accumulate
            )
            return jax.lax.psum(figures, AXES), jax.tree.map(_sum_and_scatter, gradients, specs)

        def step(state: State, batch: Any, *constants: Any) -> tuple[State, dict[str, jax.Array]]:
            figures, gradients = loss_and_gradients(state.params, batch, constants)
            with jax.named_scope("optimizer"):
                updates, moments = optimizer.update(gradients, state.optimizer, state.params)
                state = State(optax.apply_updates(state.params, updates), moments)
                figures |= dict(gradient_norm=optax.tree.norm(gradients), **skip_metrics(moments))
                return state, figures

        self.init = jax.jit(fresh, out_shardings=shardings)
        self.step = jax.jit(step, donate_argnums=0, out_shardings=(shardings, None))


def _sum_over_parts(function: Callable[[Any], Any], batch: Any, count: int) -> Any:
    if count == 1:
        return function(batch)
    parts = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), batch)
    zeros = optax.tree.zeros_like(jax.eval_shape(function, jax.tree.map(lambda x: x[0], parts)))
    return jax.lax.scan(lambda total, x: (optax.tree.add(total, function(x)), None), zeros, parts)[
        0
    ]


def _gather(shard: jax.Array, spec: PartitionSpec) -> jax.Array:
    if FSDP not in spec:
        return shard
    return jax.lax.all_gather(shard, FSDP, axis=spec.index(FSDP), tiled=True)


def _sum_and_scatter(gradient: jax.Array, spec: PartitionSpec) -> jax.Array:
    if FSDP not in spec:
        return jax.lax.psum(gradient, AXES)
    shard = jax.lax.psum_scatter(gradient, FSDP, scatter_dimension=spec.index(FSDP), tiled=True)
    return jax.lax.psum(shard, DATA)
