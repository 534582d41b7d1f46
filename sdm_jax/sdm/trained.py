"""A trained SDM, which turns frames into motion tokens.

Axes: T frames, H and W pixels, N patches, C channels, D width.
"""

import dataclasses
import functools
import itertools
import json
import math
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from ml_collections import ConfigDict

from sdm_jax.backbones.backbone import Backbone
from sdm_jax.backbones.vit import DTYPES
from sdm_jax.data.extract import frames_per_call
from sdm_jax.data.projection import Projection
from sdm_jax.errors import UserError, named
from sdm_jax.sdm.matching.matches import Matches, match_frames
from sdm_jax.sdm.model import SDM, Params, Tokens, init_params
from sdm_jax.sdm.readout import PROBED_TOKENS, Readout, check_finite
from sdm_jax.sdm.variants import build_model
from sdm_jax.tagging import shots
from sdm_jax.tagging.shots import Arrays, Row
from sdm_jax.video import reading
from sdm_jax.video.bars import pictures_of
from sdm_jax.video.images import checked_frames

Key = TypeVar("Key")
# The recurrence carries the last frame's features [N, C], and the tokens that led to that frame.
Carry = tuple[jax.Array, Tokens]


class Motion(NamedTuple):
    """The motion tokens of a video, each float32 [T - 1, D], or those of one transition, each [D].

    Row t describes the change from frame t to frame t + 1.
    """

    primary: np.ndarray
    residual: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Encoder:
    """A trained SDM with its backbone, as `sdm_jax.load` returns it.

    It computes in float32, whatever precision it was trained in. `with_dtype` changes that.

    Attributes:
        config: The config that the model was trained with.
        step: The training step that its weights are from.
        backbone: The frozen image model that turns frames into features.
        projection: The projection of those features to fewer channels, if there is one.
        model: The Flax module.
        params: The module's weights.
        probes: The "camera" and "object" readouts, if they have been fitted.
        history: A JSON record of the training `data`, the `held_out` metrics, the probes' `scores`
            and the `parent` model that training started from.
    """

    config: ConfigDict
    step: int
    backbone: Backbone
    projection: Projection | None
    model: SDM
    params: Params
    probes: dict[str, Readout]
    history: dict[str, Any]

    def encode(
        self,
        frames: np.ndarray | str | os.PathLike[str],
        window: int = 0,
        source_fps: float | None = None,
    ) -> Motion:
        """Returns the motion tokens of one video's picture, without any bars or captions.

        Args:
            frames: A video file, a folder of images, or uint8 RGB [T, H, W, 3] of any size.
            window: The recurrence restarts for each run of this many frames, or never if it is 0.
                Neighbouring windows share a frame, so every transition still has its tokens.
            source_fps: The frame rate of an array, a folder of images, or a file that states none.
                Without it, an array is taken to be at `config.features.fps`.

        Returns:
            The primary and residual tokens, each [T - 1, D] for T frames at the model's rate.
        """
        return self._joined(list(self.stream(self._at_rate(frames, source_fps), window)))

    def encode_batch(
        self,
        clips: Iterable[np.ndarray | str | os.PathLike[str]],
        window: int = 0,
        source_fps: float | None = None,
    ) -> list[Motion]:
        """Returns what `encode` gives for each of several videos, which share batches.

        Args:
            clips: The videos, of any lengths and sizes, each as `encode` takes it.
            window: The recurrence restarts for each run of this many frames, or never if it is 0.
            source_fps: The rate of arrays, of folders of images, and of files that state none.
        """

        def frames(index: int, clip: Any) -> Iterator[np.ndarray]:
            with named(f"Clip {index}"):
                yield from self._at_rate(clip, source_fps)

        videos = [(i, frames(i, clip)) for i, clip in enumerate(reading.listed_clips(clips))]
        rows: list[list[Motion]] = [[] for _ in videos]
        for index, motion in self.stream_many(videos, window):
            rows[index].append(motion)
        return list(map(self._joined, rows))

    def tag(
        self,
        video: str | os.PathLike[str],
        source_fps: float | None = None,
        cuts: Sequence[float] | None = None,
    ) -> list[Row]:
        """Splits a video at its edits, and says how the camera and the objects move in each shot.

        Args:
            video: A video file, or a folder of images.
            source_fps: The frame rate of a folder of images, or of a file that states none.
            cuts: The times in seconds at which to split it, in place of the edits that are found.

        Returns:
            One dict for each shot, with the columns of the shots.csv that `sdm tag` writes.
        """
        shots.check_can_tag(self)
        (read,) = shots.read_videos(self, [shots.Video(Path(video), cuts)], source_fps)
        return shots.rows_of(self, read)

    def stream(
        self, frames: Iterable[np.ndarray], window: int = 0, source_fps: float | None = None
    ) -> Iterator[Motion]:
        """Yields the rows of `encode` one by one, in constant memory.

        Args:
            frames: The video's frames, each uint8 RGB [H, W, 3] of any size.
            window: The recurrence restarts for each run of this many frames, or never if it is 0.
            source_fps: The rate of the frames. Without it, they are taken to be at the model's.
        """
        if source_fps is not None:
            # Each frame is copied, because a camera may refill its buffer while the frame is held.
            frames = reading.at_rate(map(np.array, frames), self.config.features.fps, source_fps)
        return (motion for _, motion in self.stream_many([(None, frames)], window))

    def stream_many(
        self, videos: Iterable[tuple[Key, Iterable[np.ndarray]]], window: int = 0
    ) -> Iterator[tuple[Key, Motion]]:
        """Yields the tokens of each transition of each video, together with the video's key.

        Videos share batches, so few batches need padding.

        Args:
            videos: Pairs of any key and a video's uint8 RGB frames [H, W, 3] at the model's rate.
            window: The recurrence restarts for each run of this many frames, or never if it is 0.
        """
        reading.check_window(window)
        size = self.config.features.image_size
        items = (
            ((key, t), frame, reading.restarts_at(t, window))
            for key, frames in videos
            for t, frame in enumerate(pictures_of((checked_frames([x])[0] for x in frames), size))
        )
        # Frame 0 ends no transition.
        return ((key, motion) for (key, t), motion, _ in self.transitions(items) if t)

    def transitions(
        self, items: Iterable[tuple[Key, np.ndarray, bool]]
    ) -> Iterator[tuple[Key, Motion, Matches | None]]:
        """Yields each item's key, with the tokens and any matches that lead to its frame.

        Args:
            items: Any key, a uint8 frame [H, W, 3] at the model's size, and whether the recurrence
                restarts for the transition to that frame from the item before it.
        """
        items, batch = iter(items), frames_per_call()
        zeros = jnp.zeros((math.prod(self.model.grid), self.model.channels))
        carry = (zeros, self.model.bind({"params": self.params}).initial_tokens(1))
        # Unless the first carry is committed to a device, the second call compiles again.
        carry = jax.device_put(carry, jax.local_devices()[0])
        keys: list[Key] = []
        outputs: Any = None
        while True:
            # The device works on one batch while the next is decoded.
            chunk = list(itertools.islice(items, batch))
            outputs = jax.device_get(outputs)
            for i, key in enumerate(keys):
                tokens, matches = jax.tree.map(operator.itemgetter(i), outputs)
                check_finite(np.hstack(tokens))
                yield key, Motion(*tokens), matches
            if not chunk:
                return
            keys = [key for key, *_ in chunk]
            # One compilation serves every T.
            _, frames, restarts = zip(*chunk, *chunk[-1:] * (batch - len(chunk)), strict=True)
            carry, outputs = self._advance(
                self.weights, carry, np.array(frames), np.array(restarts)
            )

    def motions(self, arrays: Arrays, refined: bool = True) -> Arrays:
        """Returns each readout's motion [S, any], which is NaN where a transition is unreadable.

        Args:
            arrays: A video's tokens and `steps`, as `sdm embed` saves them.
            refined: Whether geometry may refine the camera's motion, if its readout asks for that.
        """
        steps, motions = np.reshape(arrays.get("steps", 1), (-1, 1)), {}  # 0.2.0 saved no steps.
        for of, readout in self.probes.items():
            if not refined:
                readout = dataclasses.replace(readout, about=readout.about | dict(epipolar=False))
            check_finite(values := readout(arrays[PROBED_TOKENS[of]]))
            motions[of] = np.where(steps > 0, steps, np.nan) * values
        return motions

    def with_dtype(self, dtype: str) -> "Encoder":
        """Returns the same model with the backbone's matmuls in "float32" or "bfloat16".

        The second is faster on accelerators and on CPUs that have instructions for it. The rest of
        the model stays in float32.
        """
        if dtype not in DTYPES:
            raise UserError(f"dtype: {dtype!r} is not allowed. Give {' or '.join(DTYPES)}.")
        return dataclasses.replace(self, backbone=self.backbone.with_dtype(dtype))

    @property
    def dtype(self) -> str:
        """The type of the backbone's matmuls."""
        return jnp.dtype(self.backbone.vit.dtype).name

    @property
    def weights(self) -> tuple[Any, Projection | None, Params]:
        """The backbone's weights, the projection and the model's weights.

        Pass these to a jitted function as an argument, so that they are not compiled into it.
        """
        return self.backbone.params, self.projection, self.params

    def features(self, weights: Any, frames: jax.Array) -> jax.Array:
        """Returns the features that the model reads and predicts. It is a pure function.

        Args:
            weights: The value of the `weights` property.
            frames: The frames at the model's size, uint8 [T, H, W, 3].

        Returns:
            The features [T, N, C].
        """
        frozen, projection, _ = weights
        patches, _ = self.backbone.apply(frozen, frames)
        return projection(patches) if projection else patches.astype(jnp.float32)

    @functools.cached_property
    def digest(self) -> str:
        """A hash of everything that decides the tokens. A run and its export have the same one."""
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

    def _joined(self, rows: list[Motion]) -> Motion:
        """Stacks the tokens of a video's transitions, of which there may be none."""
        none = self.model.bind({"params": self.params}).initial_tokens(0)
        return Motion(*map(np.vstack, zip(none, *rows, strict=True)))

    def _at_rate(self, clip: Any, source_fps: float | None) -> Iterator[np.ndarray]:
        """Returns the frames of a path or an array at the model's rate, and at their own size."""
        if isinstance(clip, str | os.PathLike):
            return reading.iter_frames(clip, self.config.features.fps, None, source_fps=source_fps)
        return reading.at_rate(checked_frames(clip), self.config.features.fps, source_fps)

    @functools.cached_property
    def _advance(self) -> jax.stages.Wrapped:
        """The jitted function that takes the recurrence through one batch of frames."""

        @jax.default_matmul_precision("highest")
        def advance(
            weights: Any, carry: Carry, frames: jax.Array, restarts: jax.Array
        ) -> tuple[Carry, Any]:
            """Returns the new carry, and the tokens [T, D] and matches up to each frame."""

            def transition(carry: Carry, inputs: Any) -> tuple[Carry, Tokens]:
                source, last = carry
                target, restart, known = inputs
                sdm = self.model.bind({"params": weights[-1]})
                last = jax.tree.map(
                    functools.partial(jnp.where, restart), sdm.initial_tokens(1), last
                )
                tokens = sdm(jnp.stack([source, target])[None], last, **known).tokens
                p, r = tokens.primary[0], tokens.residual[0]
                return (target, Tokens(p, r)), Tokens(p[0], r[0])

            features, known = self.features(weights, frames), {}
            if self.config.model.matching:  # No pair's matches depend on the tokens.
                video = jnp.concatenate([carry[0][None], features])
                matches = match_frames(video[None], self.config.features.brightness)
                known = dict(matches=jax.tree.map(lambda x: x[0, :, None, None], matches))
            carry, tokens = jax.lax.scan(transition, carry, (features, restarts, known))
            return carry, (tokens, jax.tree.map(lambda x: x[:, 0, 0], known.get("matches")))

        return jax.jit(advance)


def untrained(config: ConfigDict, backbone: Backbone) -> tuple[SDM, Params]:
    """Returns the float32 model that a config describes, and the shapes of its weights."""
    model = build_model(config, backbone.vit, dtype=jnp.float32)
    return model, jax.eval_shape(functools.partial(init_params, model), jax.random.key(0))
