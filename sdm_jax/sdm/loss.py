"""SDM's loss, which has one case for each label that a clip can have:

    unlabelled       e(twice_t, f_t)
    static scene     e(once_t, f_t)
    static camera    e(twice_t, f_t) + weight * e(once_t, f_{t-1})

Here f is a clip's features and e is the distance. Axes are those of `model.py`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdm_jax.labels import Label
from sdm_jax.sdm.distances import Chunked, Direct, Distance, Squared
from sdm_jax.sdm.model import SDM, Params

FIRST_AND_LATER = (slice(1), slice(1, None))  # frames


class Terms(NamedTuple):
    """One value for each term of the loss."""

    scene: Any  # e(once_t, f_t)
    camera: Any  # e(once_t, f_{t-1})
    twice: Any  # e(twice_t, f_t)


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
        keep = Terms(*(needed_slots(weights, pattern) for weights in self._weights()))
        # The loss reads the later frames apart from the first. The fusion reads the same two
        # arrays, so that the widest array of the step is written only once.
        sdm, parts = model.bind({"params": params}), _first_and_later(features)
        _, once, twice = sdm(features, keep=keep.twice, maps=sdm.maps(*parts))
        with jax.named_scope("loss"):
            distance = self._distance(model, params)
            targets, once = _targets(distance, parts, keep), jax.lax.optimization_barrier(once)
            terms = self._terms(distance, targets, once, twice, labels, keep)
            return jnp.concatenate(terms).sum() / len(labels)

    def diagnose(
        self,
        model: SDM,
        params: Params,
        features: jax.Array,
        labels: jax.Array,
        tokens: bool = False,
    ) -> dict[str, jax.Array]:
        """Returns each clip's `loss` [B], and its loss under two baselines.

        `no_change` predicts that the features stay as they are. `shuffled` gives each clip the
        tokens of the next clip. A model can beat `no_change` by blurring, so only its lead over
        `shuffled` shows that the tokens carry information.

        With `tokens`, the result also has `primary` and `residual`, each [B, S, D].
        """

        every = Terms(Slots(), Slots(), Slots())

        def losses(distance: Distance, *predictions: tuple[jax.Array, jax.Array]) -> list[Any]:
            targets = _targets(distance, _first_and_later(features), every)
            return [sum(self._terms(distance, targets, *x, labels, every)) for x in predictions]

        sdm = model.bind({"params": params})
        own = sdm(features)
        others = jax.tree.map(lambda tokens: jnp.roll(tokens, -1, axis=0), own.tokens)
        swapped = sdm.predict(sdm.maps(features)[:, :-1], others)
        distance, predictions = self._distance(model, params), (own[1:], swapped[1:])
        if isinstance(distance, Chunked):  # XLA could not split its loop over the devices.
            distance, predictions = Direct(self.distance), jax.tree.map(sdm.features, predictions)
        loss, shuffled = losses(distance, *predictions)
        (no_change,) = losses(Direct(self.distance), (features[:, :-1], features[:, :-1]))
        found = dict(loss=loss, no_change=no_change, shuffled=shuffled)
        return found | own.tokens._asdict() if tokens else found

    def _weights(self) -> Terms:
        """Returns each term's weights, one for each label."""
        scene, camera = np.zeros((2, len(Label)), np.float32)
        scene[Label.STATIC_SCENE] = self.static_scene
        camera[Label.STATIC_CAMERA] = self.static_camera * self.static_camera_weight
        return Terms(scene, camera, twice=1 - scene)

    def _distance(self, model: SDM, params: Params) -> Distance:
        if "head" not in params:  # The maps are features already.
            return Direct(self.distance)
        if self.distance == "mse":
            return Squared(**params["head"], dtype=model.dtype)
        return Chunked(self.distance, lambda maps: model.bind({"params": params}).features(maps))

    def _terms(
        self,
        distance: Distance,
        targets: Terms,
        once: jax.Array,
        twice: jax.Array,
        labels: jax.Array,
        keep: Terms,
    ) -> list[jax.Array]:
        """Returns each term's weighted distances, for the clips that `keep` picks for it."""
        predictions = Terms(keep.scene(once), keep.camera(once), twice)
        return [
            jnp.take(weights, slots(labels)) * distance(maps, target)
            for weights, slots, maps, target in zip(
                self._weights(), keep, predictions, targets, strict=True
            )
        ]


def _first_and_later(features: jax.Array) -> list[jax.Array]:
    # Without the barrier, XLA would make the features again for each reader.
    return jax.lax.optimization_barrier([features[:, t] for t in FIRST_AND_LATER])


def _targets(distance: Distance, parts: list[jax.Array], keep: Terms) -> Terms:
    """Returns what each term is compared with. No frame is prepared twice, or needlessly."""
    later, first = distance.target(parts[1]), distance.target(keep.camera(parts[0]))
    earlier = jax.tree.map(
        lambda first, later: jnp.concatenate([first, keep.camera(later)[:, :-1]], axis=1),
        *(first, later),
    )
    return Terms(jax.tree.map(keep.scene, later), earlier, jax.tree.map(keep.twice, later))
