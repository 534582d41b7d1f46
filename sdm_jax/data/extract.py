"""Extracts the features of videos and writes them to shards.

Threads decode, one jitted function encodes, and the caller's thread writes.

Axes: B frames of a batch, from any videos; H and W pixels, N patches, C channels.
"""

import collections
import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm import tqdm

from sdm_jax.backbones.backbone import Backbone
from sdm_jax.backbones.vit import ViT
from sdm_jax.data import shards, stored_cuts
from sdm_jax.data.batch import quantise
from sdm_jax.data.prefetching import prefetched
from sdm_jax.data.projection import Projection
from sdm_jax.data.sources.source import Video
from sdm_jax.data.store import SHARDS, Store
from sdm_jax.errors import UserError

CPU_BATCH, ACCELERATOR_BATCH = 8, 64  # These are frames per device.
VIDEOS_AHEAD = 2 * min(os.cpu_count() or 1, 16)  # Each is decoded by a thread of its own.
BATCHES_AHEAD = 2  # The devices work on these while an earlier one is written.

Encoded = dict[str, tuple[jax.Array, ...]]  # It holds [B, ...] arrays for each part of a shard.


class _End(NamedTuple):
    """Marks the end of a video in a stream of frames, with the error that ended it, if any."""

    error: UserError | None
    cuts: list[int] | None = None  # These frames begin a new shot, if cuts were looked for.


def extract_videos(
    store: Store,
    source: str,
    videos: Mapping[str, Video],
    backbone: Backbone | None,
    find_cuts: bool = False,
) -> dict[str, str]:
    """Extracts videos and writes them to new shards of a store.

    Args:
        store: The store to add to.
        source: The name of the videos' source.
        videos: The videos to extract, by fingerprint. Stored ones are only searched for cuts.
        backbone: Encodes the frames. With None, the frames themselves are stored.
        find_cuts: Whether to save the videos' cuts too, which are found in the same pass.

    Returns:
        The error message of each video that could not be read, by fingerprint.
    """
    folder, failures = store.folder / source, {}
    stored = shards.scan(folder / SHARDS) if find_cuts else {}
    decoding = ((key, _decode(store, x, find_cuts, key in stored)) for key, x in videos.items())
    with (
        contextlib.closing(prefetched(decoding, VIDEOS_AHEAD)) as decoded,
        contextlib.closing(shards.Writer(folder / SHARDS)) as writer,
        stored_cuts.writing(folder) as save_cuts,
    ):
        if any(video.features for video in videos.values()):
            stream = _given_records(store, videos.values())
        else:
            stream = _records(store, backbone, (x for _, items in decoded for x in items))
        for fingerprint in tqdm(videos, f"Extracting {source}", unit="video", mininterval=1):
            while not isinstance(item := next(stream), _End):
                writer.append(fingerprint, item)
            if item.error:
                writer.drop()
                failures[fingerprint] = str(item.error)
            elif fingerprint not in stored:
                writer.keep(fingerprint)
            if item.cuts is not None:
                save_cuts(fingerprint, item.cuts)
        writer.commit()
    return failures


def _given_records(store: Store, videos: Iterable[Video]) -> Iterator[shards.Record | _End]:
    """Yields the records of videos that come as features, and each one's `_End`."""
    projection = jax.device_put(store.projection)
    for video in videos:
        assert video.features
        try:
            for patches, cls in video.features():
                packed = jax.device_get(_pack(projection, patches, cls))
                yield jax.tree.map(np.ascontiguousarray, packed)
            yield _End(None)
        except UserError as error:
            yield _End(error)


def _records(
    store: Store, backbone: Backbone | None, items: Iterable[np.ndarray | _End]
) -> Iterator[shards.Record | _End]:
    """Turns each frame into the record that the store holds, keeping the order and the ends."""
    if backbone is None or store.manifest["feed"] == "frames":
        return (x if isinstance(x, _End) else dict(frames=[np.ascontiguousarray(x)]) for x in items)
    mesh = Mesh(np.array(jax.local_devices()), ("frames",))
    replicated = NamedSharding(mesh, PartitionSpec())
    by_frame = NamedSharding(mesh, PartitionSpec("frames"))
    params, projection = jax.device_put((backbone.params, store.projection), replicated)
    vit = backbone.vit

    def on_devices(frames: np.ndarray) -> Encoded:
        return _encode_apart(vit, mesh, params, projection, jax.device_put(frames, by_frame))

    return _in_batches(items, on_devices, mesh.size * frames_per_call())


def frames_per_call() -> int:
    """Returns the number of frames that one device encodes at a time."""
    return CPU_BATCH if jax.default_backend() == "cpu" else ACCELERATOR_BATCH


@functools.partial(jax.jit, static_argnums=(0, 1))
def _encode_apart(vit: ViT, mesh: Mesh, *arguments: Any) -> Encoded:
    """Runs `encode` on each device alone, since XLA cannot always split cuDNN attention."""
    whole, by_frame = PartitionSpec(), PartitionSpec("frames")
    specs: Any = dict(in_specs=(whole, whole, by_frame), out_specs=by_frame, check_vma=False)
    return jax.shard_map(functools.partial(encode, vit), mesh=mesh, **specs)(*arguments)


@functools.partial(jax.jit, static_argnums=0)
def encode(
    vit: ViT, params: dict[str, Any], projection: Projection | None, frames: jax.Array
) -> Encoded:
    """Encodes uint8 [B, H, W, 3] frames as quantised patches, CLS tokens and mean patches."""
    patches, cls = (x.astype(jnp.float32) for x in Backbone("", vit, params).apply(params, frames))
    return _pack(projection, patches, cls)


@jax.jit
def _pack(projection: Projection | None, patches: jax.Array, cls: jax.Array) -> Encoded:
    """Turns float32 patches [..., N, C] and CLS tokens [..., C] into the parts of a shard."""
    return dict(
        patches=quantise(projection(patches) if projection else patches),
        pooled=(cls, patches.mean(axis=-2)),
    )


def _in_batches(
    items: Iterable[np.ndarray | _End], encode: Callable[[np.ndarray], Encoded], batch: int
) -> Iterator[shards.Record | _End]:
    """Encodes frames in batches that run across videos, and yields their records in order."""
    running: collections.deque[Iterator[shards.Record | _End]] = collections.deque()
    group: list[np.ndarray | _End] = []
    frames: list[np.ndarray] = []
    for item in items:
        group.append(item)
        if not isinstance(item, _End):
            frames.append(item)
        if len(frames) in (0, batch):  # An end that follows no frame need not wait for a batch.
            running.append(_unpack(group, encode(np.stack(frames)) if frames else {}))
            group, frames = [], []
        if len(running) > BATCHES_AHEAD:
            yield from running.popleft()
    padded = frames + frames[:1] * (batch - len(frames))
    running.append(_unpack(group, encode(np.stack(padded)) if frames else {}))
    yield from itertools.chain(*running)


def _unpack(group: list[np.ndarray | _End], encoded: Encoded) -> Iterator[shards.Record | _End]:
    """Yields a record for each frame of an encoded batch, with the videos' ends in their places.

    As a generator, it waits for the devices only when its first item is asked for.
    """
    arrays = jax.tree.map(np.ascontiguousarray, jax.device_get(encoded))
    rows = itertools.count()
    for item in group:
        if isinstance(item, _End):
            yield item
        else:
            row = next(rows)
            yield {part: [field[row] for field in fields] for part, fields in arrays.items()}


def _decode(
    store: Store, video: Video, find_cuts: bool, stored: bool
) -> Iterator[np.ndarray | _End]:
    """Yields a video's frames, uint8 [H, W, 3], unless it is `stored`, and then its `_End`."""
    options, cuts = (store.manifest["fps"], store.manifest["image_size"]), []
    try:
        if find_cuts and video.marked:
            marked = video.marked(*options)
        else:
            marked = ((frame, None) for frame in video.frames(*options))
        for index, (frame, cut) in enumerate(marked):
            if index and cut is not None:
                cuts.append(index)
            if not stored:
                yield frame
        yield _End(None, cuts if find_cuts else None)
    except UserError as error:
        yield _End(error)
