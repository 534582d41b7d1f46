"""SDM's loss, which has one case for each label that a clip can have:

    unlabelled       e(twice_t, f_t)
    static scene     e(once_t, f_t)
    static camera    e(twice_t, f_t) + weight * e(once_t, f_{t-1})

Here f is a clip's features and e is the distance. Axes are those of `model.py`.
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
    """Picks the clips from `start` to `stop` out of every `period`. By default, it picks all."""

    start: int = 0
    stop: int = 1
    period: int = 1

    def __call__(self, x: jax.Array) -> jax.Array:
        groups = x.reshape(-1, self.period, *x.shape[1:])
        return groups[:, self.start : self.stop].reshape(-1, *x.shape[1:])


def needed_slots(weights: np.ndarray, pattern: Sequence[int] | None) -> Slots:
    """Returns the shortest run of slots that holds every label whose weight is not 0.

    Args:
        weights: The weight of one term of the loss, for each label.
        pattern: The labels that the batch repeats. If it is None, every slot is needed.
    """
    if pattern is None:
        return Slots()
    needed = np.flatnonzero(weights[list(pattern)]).tolist()
    return Slots(min(needed, default=0), max(needed, default=-1) + 1, len(pattern))


@dataclasses.dataclass(frozen=True)
class Objective:
    """The loss and its settings. Turning a label's loss off makes its clips count as unlabelled.

    Attributes:
        static_scene: Whether the primary token alone must explain a static-scene clip.
        static_camera: Whether the primary token must leave a static-camera clip unchanged.
        static_camera_weight: The weight of that static-camera term.
        distance: The distance between predicted and true features, "mse" or "l1".
    """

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
        """Returns the mean loss of a batch.

        Args:
            model: The model to run.
            params: Its weights.
            features: The backbone's features [B, T, N, C].
            labels: Each clip's `Label`, [B].
            pattern: The labels that the batch is known to repeat, if any. Work whose weight in the
                loss is 0 is then skipped.
        """
        once_weights, twice_weights = self._weights()
        keep_once = needed_slots(once_weights, pattern)
        keep_twice = needed_slots(twice_weights, pattern)
        sdm = model.bind({"params": params})
        _, once, twice = sdm(features, keep=keep_twice)
        once, twice = sdm.head(keep_once(once)), sdm.head(twice)
        with jax.named_scope("loss"):
            total = self._once_term(once, keep_once(features), keep_once(labels)).sum()
            total += self._twice_term(twice, keep_twice(features), keep_twice(labels)).sum()
        return total / len(labels)

    def diagnose(
        self, model: SDM, params: Params, features: jax.Array, labels: jax.Array
    ) -> dict[str, jax.Array]:
        """Returns each clip's `loss` [B], and its loss under two baselines.

        `no_change` predicts that the features stay as they are. `shuffled` gives each clip the
        tokens of the next clip. A model can beat `no_change` by blurring, so only its lead over
        `shuffled` shows that the tokens carry information.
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
        """Returns each label's weight in the `once` term, and in the `twice` term."""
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
        """Returns each clip's mean distance, float32 [B], between two arrays [B, S, N, C]."""
        distance = {"mse": jnp.square, "l1": jnp.abs}[self.distance]
        return distance(prediction.astype(jnp.float32) - truth).mean(axis=(1, 2, 3))
