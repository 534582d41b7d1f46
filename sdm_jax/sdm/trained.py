"""A trained model, from frames to motion tokens.

Axes: T frames, H and W pixels, N patches, C channels, D width.
"""

import dataclasses
import functools
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from ml_collections import ConfigDict

from sdm_jax.backbones.backbone import Backbone
from sdm_jax.data.images import checked_frames, resize
from sdm_jax.data.projection import Projection
from sdm_jax.data.video import at_rate, iter_frames
from sdm_jax.sdm.model import SDM, Params, Tokens, init_params
from sdm_jax.sdm.readout import Readout, check_finite
from sdm_jax.sdm.windows import check_window, restarts_at

CPU_BATCH, ACCELERATOR_BATCH = 8, 64  # frames per compiled call

Key = TypeVar("Key")
Carry = tuple[jax.Array, Tokens]  # the last frame's features [N, C], and the tokens that led to it


class Motion(NamedTuple):
    """float32 [T - 1, D], whose row t describes the change from frame t to t + 1; or one row."""

    primary: np.ndarray
    residual: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Encoder:
    """Made by `load`. It computes in float32, whatever it was trained in."""

    config: ConfigDict
    step: int
    backbone: Backbone
    projection: Projection | None
    model: SDM
    params: Params
    probes: dict[str, Readout]  # "camera" and "object", if they have been fitted
    history: dict[str, Any]  # JSON: its `data`, `held_out` figures, probe `scores` and `parent`

    def encode(
        self,
        frames: np.ndarray | str | os.PathLike[str],
        window: int = 0,
        source_fps: float | None = None,
    ) -> Motion:
        """The tokens of one video.

        Args:
            frames: A video file, a folder of images, or uint8 RGB [T, H, W, 3] of any size.
            window: The recurrence restarts for each run of this many frames; 0 for never.
                Neighbouring windows share a frame, so every transition still has its tokens.
            source_fps: The rate of an array, of a folder of images, or of a file that states none.
                Without it, an array is taken to be at `config.features.fps`.
        """
        if isinstance(frames, str | os.PathLike):
            fps, size = self.config.features.fps, self.config.features.image_size
            rows = list(self.stream(iter_frames(frames, fps, size, source_fps=source_fps), window))
        else:
            rows = list(self.stream(checked_frames(frames), window, source_fps))
        return Motion(*np.array(rows, np.float32).reshape(-1, 2, self.model.width).swapaxes(0, 1))

    def stream(
        self, frames: Iterable[np.ndarray], window: int = 0, source_fps: float | None = None
    ) -> Iterator[Motion]:
        """The rows of `encode` one by one, from frames [H, W, 3], in constant memory."""
        if source_fps is not None:  # A camera may fill one buffer again while a frame is held.
            frames = at_rate(map(np.array, frames), self.config.features.fps, source_fps)
        return (motion for _, motion in self.stream_many([(None, frames)], window))

    def stream_many(
        self, videos: Iterable[tuple[Key, Iterable[np.ndarray]]], window: int = 0
    ) -> Iterator[tuple[Key, Motion]]:
        """Each transition of each video, with its key. Videos share batches, so few are padded."""
        check_window(window)
        size = self.config.features.image_size
        items = (
            (key, t, resize(checked_frames([frame]), size)[0])
            for key, frames in videos
            for t, frame in enumerate(frames)
        )
        batch = CPU_BATCH if jax.default_backend() == "cpu" else ACCELERATOR_BATCH
        zeros = jnp.zeros(((size // self.backbone.patch_size) ** 2, self.model.channels))
        carry = (zeros, self.model.bind({"params": self.params}).initial_tokens(1))
        carry = jax.device_put(carry, jax.local_devices()[0])  # or the second call compiles again
        waiting: list[tuple[Key, int, np.ndarray]] = []
        tokens: Any = []
        while True:
            # The device works on one batch while the next is decoded.
            chunk = list(itertools.islice(items, batch))
            check_finite(tokens := np.asarray(tokens))
            for (key, t, _), row in zip(waiting, tokens, strict=False):
                if t:  # Frame 0 ends no transition.
                    yield key, Motion(*row)
            if not (waiting := chunk):
                return
            padded = chunk + chunk[-1:] * (batch - len(chunk))  # One compilation serves every T.
            restarts = [restarts_at(t, window) for _, t, _ in padded]
            frames = np.stack([frame for *_, frame in padded])
            carry, tokens = self._advance(self.weights, carry, frames, np.array(restarts))

    @property
    def weights(self) -> tuple[Any, Projection | None, Params]:
        """To pass through a jitted function's arguments, and not into its program."""
        return self.backbone.params, self.projection, self.params

    def features(self, weights: Any, frames: jax.Array) -> jax.Array:
        """uint8 [T, H, W, 3] to what the model reads and predicts, [T, N, C]. Pure."""
        frozen, projection, _ = weights
        patches, _ = self.backbone.apply(frozen, frames)
        return projection(patches) if projection else patches

    @functools.cached_property
    def digest(self) -> str:
        """A hash of all that decides the tokens. It is the same for a run and for its export."""
        # Settings that are off are left out, so that adding an option changes no model's digest.
        settings = {key: x for key, x in self.config.model.items() if x and key != "dtype"}
        facts = [self.weights_digest, sorted(settings.items()), float(self.config.features.fps)]
        return xxhash.xxh3_64_hexdigest(json.dumps(facts).encode())

    @functools.cached_property
    def weights_digest(self) -> str:
        """A hash of the arrays, which is the `digest` that the first release wrote."""
        state = xxhash.xxh3_64(f"{self.backbone.digest} {self.config.features.image_size}".encode())
        for array in jax.tree.leaves((self.projection, self.params)):
            state.update(np.ascontiguousarray(array).data)
        return state.hexdigest()

    @functools.cached_property
    def _advance(self) -> jax.stages.Wrapped:
        @jax.default_matmul_precision("highest")
        def advance(
            weights: Any, carry: Carry, frames: jax.Array, restarts: jax.Array
        ) -> tuple[Carry, jax.Array]:
            """The tokens [T, 2, D] that lead to each frame."""

            def transition(carry: Carry, inputs: Any) -> tuple[Carry, jax.Array]:
                (source, last), (target, restart) = carry, inputs
                sdm = self.model.bind({"params": weights[-1]})
                last = jax.tree.map(
                    functools.partial(jnp.where, restart), sdm.initial_tokens(1), last
                )
                p, r = (x[0] for x in sdm(jnp.stack([source, target])[None], last).tokens)
                return (target, Tokens(p, r)), jnp.concatenate([p, r])

            return jax.lax.scan(transition, carry, (self.features(weights, frames), restarts))

        return jax.jit(advance)


def untrained(config: ConfigDict, backbone: Backbone) -> tuple[SDM, Params]:
    """The float32 model of a config, and the shapes of its weights."""
    channels = config.features.projection or backbone.channels
    model = SDM(channels, **config.model, brightness=backbone.vit.brightness).clone(
        dtype=jnp.float32
    )
    return model, jax.eval_shape(functools.partial(init_params, model), jax.random.key(0))
