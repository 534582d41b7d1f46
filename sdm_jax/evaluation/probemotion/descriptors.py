"""Computes the descriptors that probes read: a model's tokens, and frozen-backbone baselines.

Axes: M clips, T frames, N patches, C stored channels, F backbone channels, D a descriptor's width.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import grain
import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from sdm_jax.backbones.backbone import Backbone
from sdm_jax.data.batch import Batch
from sdm_jax.data.extract import Encoded, encode, frames_per_call
from sdm_jax.data.projection import Projection
from sdm_jax.data.store import Store, Table
from sdm_jax.evaluation.probemotion.task import Example
from sdm_jax.sdm.model import SDM, Params, Tokens

BATCH = 32  # at most


class ClipKey(NamedTuple):
    """Identifies a clip by its video and its last frame. It is an `Example` without the target."""

    source: str
    video: str
    last: int


def clip_of(example: Example) -> ClipKey:
    return ClipKey(*example[:3])


class Describer:
    """Computes descriptors of stored clips, with one row for each clip.

    Args:
        store: It holds either features or frames.
        clips: The clips to describe.
        backbone: The backbone of the stored features, or the one to encode the frames with.
        projection: Any projection to apply to the features of frames.
    """

    def __init__(
        self,
        store: Store,
        clips: Sequence[ClipKey],
        backbone: Backbone,
        projection: Projection | None = None,
    ) -> None:
        self._store, self._backbone, self._projection = store, backbone, projection
        # Even batches need little padding, and steps of 4 leave few sizes to compile.
        self._size = min(BATCH, 4 * math.ceil(len(clips) / math.ceil(len(clips) / BATCH) / 4))
        self._pooled: dict[int, np.ndarray] = {}  # `_by_block` of each clip that was last read
        tables = {name: store.table(name) for name in {clip.source for clip in clips}}
        rows = {}
        for source, table in tables.items():
            rows[source] = {video: row for row, video in enumerate(table.names.tolist())}
        self._locations: list[tuple[Table, int, int]] = [
            (tables[source], rows[source][video], last) for source, video, last in clips
        ]

    def tokens(
        self, model: SDM, wanted: Sequence[tuple[Params, int]]
    ) -> list[dict[str, np.ndarray]]:
        """Runs the model over every clip, and returns the tokens of each clip's last transition.

        Args:
            model: The model to run.
            wanted: Pairs of weights and a context length in frames. The model is run with each.

        Returns:
            For each pair, the descriptors [M, D] named "primary", "residual" and "both".
        """
        longest = max(frames for _, frames in wanted)
        found: list[list[np.ndarray]] = [[] for _ in wanted]
        starts = range(0, len(self._locations), self._size)
        read = self._encode if self._store.manifest["feed"] == "frames" else self._read
        dataset = grain.MapDataset.source(starts).map(functools.partial(read, longest))
        options = grain.ReadOptions(num_threads=4, prefetch_buffer_size=4)
        with contextlib.closing(iter(dataset.to_iter_dataset(options))) as batches:
            for batch in tqdm(batches, "Describing", len(starts), unit="batch", mininterval=1):
                for chunks, (params, frames) in zip(found, wanted, strict=True):
                    last = _initial(model, params, self._size)
                    for t in range(longest - frames, longest - 1):
                        last = _advance(model, params, batch, t, last)
                    chunks.append(np.hstack(last))
        descriptors = []
        for chunks in found:
            p, r = np.hsplit(np.concatenate(chunks)[: len(self._locations)], [model.width])
            descriptors.append(dict(primary=p, residual=r, both=np.hstack([p, r])))
        return descriptors

    def baselines(self, frames: int) -> Iterator[tuple[str, np.ndarray]]:
        """Yields the names and values [M, D] of the 16 descriptors from the frozen backbone.

        They come from the same pass over the clips as `tokens`, which must have read `frames`.
        """
        for k, pooling in enumerate(("cls", "mean")):
            # [M, which blocks, which pairs, earlier or later, width]
            pairs = np.stack([_pairs(x[k, :, -frames:]) for _, x in sorted(self._pooled.items())])
            choices = itertools.product(
                enumerate(["", "_all_blocks"]), enumerate(["", "_all_pairs"])
            )
            for (i, which_blocks), (j, which_pairs) in choices:
                earlier, later = pairs[:, i, j, 0], pairs[:, i, j, 1]
                yield f"{pooling}_concat{which_pairs}{which_blocks}", np.hstack([earlier, later])
                yield f"{pooling}_diff{which_pairs}{which_blocks}", later - earlier

    def _read(self, frames: int, start: int) -> Batch:
        """Reads one batch of clips, padded with zeros so that one compilation serves all."""
        codes = np.zeros((self._size, frames, self._store.patches, self._store.channels), np.int8)
        scales = np.zeros((self._size, frames, self._store.channels), np.float32)
        for row, (table, video, last) in enumerate(self._locations[start : start + self._size]):
            table.read_into(video, last + 1 - frames, codes[row], scales[row])
            pooled = np.stack([table.read_cls(video), table.read_means(video)])
            self._pooled[start + row] = self._by_block(pooled[:, last + 1 - frames : last + 1])
        return jax.device_put(Batch(codes, scales, np.zeros(self._size, np.int32)))

    def _encode(self, frames: int, start: int) -> Batch:
        """Returns the clips that `_read` would, from frames. Its padding repeats them."""
        locations, size = self._locations[start : start + self._size], frames_per_call()
        count = len(locations) * frames
        images = np.zeros((count + -count % size, *self._store.fields[0].shape), np.uint8)
        for row, (table, video, last) in enumerate(locations):
            table.read_into(video, last + 1 - frames, images[row * frames : (row + 1) * frames])
        weights = self._backbone.params, self._projection
        parts = [encode(self._backbone, *weights, x) for x in np.split(images, len(images) // size)]
        encoded = _as_clips(parts, self._size, frames)
        for row, pooled in enumerate(np.stack(encoded["pooled"], axis=1)[: len(locations)]):
            self._pooled[start + row] = self._by_block(pooled)
        return Batch(*encoded["patches"], jnp.zeros(self._size, np.int32))  # type: ignore[call-arg]

    def _by_block(self, pooled: np.ndarray) -> np.ndarray:
        """Reduces CLS tokens and mean patches [2, T, F] to [2, 2, T, width].

        The second axis chooses the last block or the mean over blocks.
        """
        blocks, width = len(self._backbone.blocks), self._backbone.vit.width
        by_block = pooled[..., : blocks * width].reshape(2, -1, blocks, width)
        return np.stack([by_block[:, :, -1], by_block.mean(axis=2)], axis=1)


def _pairs(pooled: np.ndarray) -> np.ndarray:
    """Reduces a clip's pooled features [2, T, width] to four pairs, [2, 2, 2, width].

    The second axis chooses the last pair of frames or the mean over pairs. The third chooses the
    earlier or the later frame.
    """
    mean_pair = np.stack([pooled[:, :-1].mean(axis=1), pooled[:, 1:].mean(axis=1)], axis=1)
    return np.stack([pooled[:, -2:], mean_pair], axis=1)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _as_clips(parts: Sequence[Encoded], clips: int, frames: int) -> Encoded:
    """Joins the arrays of encoded frames, and cuts or repeats them to [clips, frames, ...]."""
    return jax.tree.map(
        lambda *x: jnp.resize(jnp.concatenate(x), (clips, frames, *x[0].shape[1:])), *parts
    )


@functools.partial(jax.jit, static_argnums=(0, 2))
def _initial(model: SDM, params: Params, clips: int) -> Tokens:
    return model.bind({"params": params}).initial_tokens(clips)


@functools.partial(jax.jit, static_argnums=0)
def _advance(model: SDM, params: Params, batch: Batch, t: int, last: Tokens) -> Tokens:
    """Returns the tokens of the transition from frame t to t + 1, given those before it.

    By running one transition at a time, one compilation serves every context length.
    """
    codes, scales = (jax.lax.dynamic_slice_in_dim(x, t, 2, axis=1) for x in batch[:2])
    features = Batch(codes, scales, batch.labels).features(jnp.float32)
    p, r = model.bind({"params": params})(features, last).tokens
    return Tokens(p[:, 0], r[:, 0])
