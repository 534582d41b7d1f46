"""The three-case loss. Axes are those of `sdm.py`; f is a clip's features and e the distance.

unlabelled       e(twice_t, f_t)
static scene     e(once_t, f_t)
static camera    e(twice_t, f_t) + weight * e(once_t, f_{t-1})
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from sdm_jax.data.labels import Label
from sdm_jax.sdm.model import SDM, Params


@dataclasses.dataclass(frozen=True)
class Slots:
    """Picks the clips from `start` to `stop` out of every `period`. By default, all."""

    start: int = 0
    stop: int = 1
    period: int = 1

    def __call__(self, x: jax.Array) -> jax.Array:
        groups = x.reshape(-1, self.period, *x.shape[1:])
        return groups[:, self.start : self.stop].reshape(-1, *x.shape[1:])


def needed_slots(weights: np.ndarray, pattern: Sequence[int] | None) -> Slots:
    """The shortest run of slots that holds every label with a weight other than 0."""
    if pattern is None:
        return Slots()
    needed = np.flatnonzero(weights[list(pattern)]).tolist()
    return Slots(min(needed, default=0), max(needed, default=-1) + 1, len(pattern))


@dataclasses.dataclass(frozen=True)
class Objective:
    """Turning a label's loss off makes its clips count as unlabelled."""

    static_scene: bool = True
    static_camera: bool = True
    static_camera_weight: float = 0.5
    distance: str = "mse"

    def loss(
        self,
        model: SDM,
        params: Params,
        features: jax.Array,
        labels: jax.Array,
        pattern: Sequence[int] | None = None,
    ) -> jax.Array:
        """The mean loss of features [B, T, N, C] with labels [B].

        If the labels are known to repeat `pattern`, work that has no weight is skipped.
        """
        first, second = (needed_slots(weights, pattern) for weights in self._weights())
        sdm = model.bind({"params": params})
        _, once, twice = sdm(features, keep=second)
        once, twice = sdm.head(first(once)), sdm.head(twice)
        with jax.named_scope("loss"):
            total = self._once_term(once, first(features), first(labels)).sum()
            total += self._twice_term(twice, second(features), second(labels)).sum()
        return total / len(labels)

    def diagnose(
        self, model: SDM, params: Params, features: jax.Array, labels: jax.Array
    ) -> dict[str, jax.Array]:
        """Each clip's loss [B]: the model's, that of predicting no change, and `shuffled`.

        `shuffled` gives each clip the tokens of the next. A model can beat `no_change` by
        blurring; only its lead over `shuffled` shows that the tokens carry anything.
        """

        def losses(once: jax.Array, twice: jax.Array) -> jax.Array:
            first = self._once_term(once, features, labels)
            return first + self._twice_term(twice, features, labels)

        sdm = model.bind({"params": params})
        own = sdm(features)
        others = jax.tree.map(lambda tokens: jnp.roll(tokens, -1, axis=0), own.tokens)
        shuffled = sdm.predict(sdm.maps(features)[:, :-1], others)
        return dict(
            loss=losses(sdm.head(own.once), sdm.head(own.twice)),
            no_change=losses(features[:, :-1], features[:, :-1]),
            shuffled=losses(sdm.head(shuffled.once), sdm.head(shuffled.twice)),
        )

    def _weights(self) -> tuple[np.ndarray, np.ndarray]:
        """The weights of the `once` term and of the `twice` term, by label."""
        once, twice = np.zeros(len(Label), np.float32), np.ones(len(Label), np.float32)
        if self.static_scene:
            once[Label.STATIC_SCENE], twice[Label.STATIC_SCENE] = 1, 0
        if self.static_camera:
            once[Label.STATIC_CAMERA] = self.static_camera_weight
        return once, twice

    def _once_term(self, once: jax.Array, features: jax.Array, labels: jax.Array) -> jax.Array:
        moved = (labels == Label.STATIC_SCENE)[:, None, None, None]
        truth = jnp.where(moved, features[:, 1:], features[:, :-1])
        return jnp.take(self._weights()[0], labels) * self._error(once, truth)

    def _twice_term(self, twice: jax.Array, features: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.take(self._weights()[1], labels) * self._error(twice, features[:, 1:])

    def _error(self, prediction: jax.Array, truth: jax.Array) -> jax.Array:
        """[B, S, N, C] twice, to float32 [B]."""
        distance = {"mse": jnp.square, "l1": jnp.abs}[self.distance]
        return distance(prediction.astype(jnp.float32) - truth).mean(axis=(1, 2, 3))
