"""What the probes read: a model's tokens, and baselines from the frozen backbone.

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
    """An example without its target."""

    source: str
    video: str
    last: int


def clip_of(example: Example) -> ClipKey:
    return ClipKey(*example[:3])


class Describer:
    """Computes descriptors of clips from a store."""

    def __init__(self, store: Store, clips: Sequence[ClipKey]) -> None:
        self._store = store
        tables = {name: store.table(name) for name in {clip.source for clip in clips}}
        rows = {name: {x: i for i, x in enumerate(t.names.tolist())} for name, t in tables.items()}
        self._places: list[tuple[Table, int, int]] = [
            (tables[source], rows[source][video], last) for source, video, last in clips
        ]

    def tokens(
        self, model: SDM, wanted: Sequence[tuple[Params, int]]
    ) -> list[dict[str, np.ndarray]]:
        """For each pair of weights and a context length, the last step's tokens [M, D] by name."""
        longest = max(frames for _, frames in wanted)
        found: list[list[np.ndarray]] = [[] for _ in wanted]
        starts = range(0, len(self._places), BATCH)
        dataset = grain.MapDataset.source(starts).map(functools.partial(self._read, longest))
        options = grain.ReadOptions(num_threads=4, prefetch_buffer_size=4)
        with contextlib.closing(iter(dataset.to_iter_dataset(options))) as batches:
            for batch in tqdm(batches, "Describing", len(starts), unit="batch", mininterval=1):
                for parts, (params, frames) in zip(found, wanted, strict=True):
                    last = _initial(model, params)
                    for t in range(longest - frames, longest - 1):
                        last = _advance(model, params, batch, t, last)
                    parts.append(np.asarray(last))
        tokens = (np.concatenate(parts, axis=1)[:, : len(self._places)] for parts in found)
        return [dict(primary=p, residual=r, both=np.hstack([p, r])) for p, r in tokens]

    def baselines(self, frames: int) -> Iterator[tuple[str, np.ndarray]]:
        """The 16 descriptors [M, D] that the frozen backbone gives, with their names."""
        manifest = self._store.manifest
        blocks = len(manifest["blocks"])
        channels = manifest["backbone_channels"] - manifest["brightness"] ** 2
        for pooling, read in (("cls", Table.read_cls), ("mean", Table.read_means)):
            pairs = np.stack(  # [M, which blocks, which pairs, earlier or later, width]
                [
                    _pairs(read(table, video)[last + 1 - frames : last + 1, :channels], blocks)
                    for table, video, last in self._places
                ]
            )
            choices = itertools.product(
                enumerate(["", "_all_blocks"]), enumerate(["", "_all_pairs"])
            )
            for (i, which_blocks), (j, which_pairs) in choices:
                earlier, later = pairs[:, i, j, 0], pairs[:, i, j, 1]
                yield f"{pooling}_concat{which_pairs}{which_blocks}", np.hstack([earlier, later])
                yield f"{pooling}_diff{which_pairs}{which_blocks}", later - earlier

    def _read(self, frames: int, start: int) -> Batch:
        """Padded with zeros, so that one compilation serves every batch."""
        codes = np.zeros((BATCH, frames, self._store.patches, self._store.channels), np.int8)
        scales = np.zeros((BATCH, frames, self._store.channels), np.float32)
        for row, (table, video, last) in enumerate(self._places[start : start + BATCH]):
            table.read_into(video, last + 1 - frames, codes[row], scales[row])
        return jax.device_put(Batch(codes, scales, np.zeros(BATCH, np.int32)))


def _pairs(pooled: np.ndarray, blocks: int) -> np.ndarray:
    """[T, blocks * width] to [last block or mean, last pair or mean, earlier or later, width]."""
    by_block = pooled.reshape(len(pooled), blocks, -1)
    return np.array(
        [
            [x[-2:], [x[:-1].mean(axis=0), x[1:].mean(axis=0)]]
            for x in (by_block[:, -1], by_block.mean(axis=1))
        ]
    )


@functools.partial(jax.jit, static_argnums=0)
def _initial(model: SDM, params: Params) -> Tokens:
    return model.bind({"params": params}).initial_tokens(BATCH)


@functools.partial(jax.jit, static_argnums=0)
def _advance(model: SDM, params: Params, batch: Batch, t: int, last: Tokens) -> Tokens:
    """The tokens from frame t to t + 1. One step at a time serves every context length."""
    codes, scales = (jax.lax.dynamic_slice_in_dim(x, t, 2, axis=1) for x in batch[:2])
    features = Batch(codes, scales, batch.labels).features(jnp.float32)
    p, r = model.bind({"params": params})(features, last).tokens
    return Tokens(p[:, 0], r[:, 0])
