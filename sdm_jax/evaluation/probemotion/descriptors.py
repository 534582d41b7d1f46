"""Computes the descriptors that probes read: a model's tokens, and frozen-backbone baselines.

Axes: M clips, T frames, N patches, C stored channels, D a descriptor's width.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import grain
import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from sdm_jax.data.batch import Batch
from sdm_jax.data.store import Store, Table
from sdm_jax.evaluation.probemotion.task import Example
from sdm_jax.sdm.model import SDM, Params, Tokens

BATCH = 32


class ClipKey(NamedTuple):
    """Identifies a clip by its video and its last frame. It is an `Example` without the target."""

    source: str
    video: str
    last: int


def clip_of(example: Example) -> ClipKey:
    return ClipKey(*example[:3])


class Describer:
    """Computes descriptors of clips from their stored features, with one row for each clip."""

    def __init__(self, store: Store, clips: Sequence[ClipKey]) -> None:
        self._store = store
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
        starts = range(0, len(self._locations), BATCH)
        dataset = grain.MapDataset.source(starts).map(functools.partial(self._read, longest))
        options = grain.ReadOptions(num_threads=4, prefetch_buffer_size=4)
        with contextlib.closing(iter(dataset.to_iter_dataset(options))) as batches:
            for batch in tqdm(batches, "Describing", len(starts), unit="batch", mininterval=1):
                for chunks, (params, frames) in zip(found, wanted, strict=True):
                    last = _initial(model, params)
                    for t in range(longest - frames, longest - 1):
                        last = _advance(model, params, batch, t, last)
                    chunks.append(np.asarray(last))
        descriptors = []
        for chunks in found:
            p, r = np.concatenate(chunks, axis=1)[:, : len(self._locations)]
            descriptors.append(dict(primary=p, residual=r, both=np.hstack([p, r])))
        return descriptors

    def baselines(self, frames: int) -> Iterator[tuple[str, np.ndarray]]:
        """Yields the names and values [M, D] of the 16 descriptors from the frozen backbone."""
        manifest = self._store.manifest
        blocks = len(manifest["blocks"])
        channels = manifest["backbone_channels"] - manifest["brightness"] ** 2
        for pooling, read in (("cls", Table.read_cls), ("mean", Table.read_means)):
            by_clip = []
            for table, video, last in self._locations:
                pooled = read(table, video)[last + 1 - frames : last + 1, :channels]
                by_clip.append(_pairs(pooled, blocks))
            pairs = np.stack(by_clip)  # [M, which blocks, which pairs, earlier or later, width]
            choices = itertools.product(
                enumerate(["", "_all_blocks"]), enumerate(["", "_all_pairs"])
            )
            for (i, which_blocks), (j, which_pairs) in choices:
                earlier, later = pairs[:, i, j, 0], pairs[:, i, j, 1]
                yield f"{pooling}_concat{which_pairs}{which_blocks}", np.hstack([earlier, later])
                yield f"{pooling}_diff{which_pairs}{which_blocks}", later - earlier

    def _read(self, frames: int, start: int) -> Batch:
        """Reads one batch of clips, padded with zeros so that one compilation serves all."""
        codes = np.zeros((BATCH, frames, self._store.patches, self._store.channels), np.int8)
        scales = np.zeros((BATCH, frames, self._store.channels), np.float32)
        for row, (table, video, last) in enumerate(self._locations[start : start + BATCH]):
            table.read_into(video, last + 1 - frames, codes[row], scales[row])
        return jax.device_put(Batch(codes, scales, np.zeros(BATCH, np.int32)))


def _pairs(pooled: np.ndarray, blocks: int) -> np.ndarray:
    """Reduces a clip's pooled features [T, blocks * width] to four pairs, [2, 2, 2, width].

    The first axis chooses the last block or the mean over blocks. The second chooses the last pair
    of frames or the mean over pairs. The third chooses the earlier or the later frame.
    """
    by_block = pooled.reshape(len(pooled), blocks, -1)
    pairs = []
    for features in (by_block[:, -1], by_block.mean(axis=1)):
        mean_pair = [features[:-1].mean(axis=0), features[1:].mean(axis=0)]
        pairs.append([features[-2:], mean_pair])
    return np.array(pairs)


@functools.partial(jax.jit, static_argnums=0)
def _initial(model: SDM, params: Params) -> Tokens:
    return model.bind({"params": params}).initial_tokens(BATCH)


@functools.partial(jax.jit, static_argnums=0)
def _advance(model: SDM, params: Params, batch: Batch, t: int, last: Tokens) -> Tokens:
    """Returns the tokens of the transition from frame t to t + 1, given those before it.

    By running one transition at a time, one compilation serves every context length.
    """
    codes, scales = (jax.lax.dynamic_slice_in_dim(x, t, 2, axis=1) for x in batch[:2])
    features = Batch(codes, scales, batch.labels).features(jnp.float32)
    p, r = model.bind({"params": params})(features, last).tokens
    return Tokens(p[:, 0], r[:, 0])
