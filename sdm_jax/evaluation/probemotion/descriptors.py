"""Gives the descriptors that probes read: SDM's and Scr4tch's tokens, and frozen baselines.

Other models take part through files. A probe writes the list of each task's clips, and a user saves
descriptors of those clips as FOLDER/NAME/TASK.npz, from where the next probe reads them.

Axes: M clips, T frames, N patches, C stored channels, F backbone channels, D a descriptor's width.
"""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import grain
import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from sdm_jax.backbones.backbone import Backbone
from sdm_jax.data.batch import Batch
from sdm_jax.data.extract import Encoded, encode, frames_per_call
from sdm_jax.data.projection import Projection
from sdm_jax.data.sources.source import Source
from sdm_jax.data.store import Store, Table
from sdm_jax.errors import UNREADABLE, UserError
from sdm_jax.evaluation.probemotion.task import Example
from sdm_jax.scr4tch.trained import Trained
from sdm_jax.sdm.model import SDM, Params, Tokens
from sdm_jax.video.images import resize

BATCH = 32  # at most


CLIPS = "probe_clips"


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
        codes, scales = (
            np.zeros((self._size, frames, *x.shape), x.dtype) for x in self._store.fields
        )
        for row, (table, video, last) in enumerate(self._locations[start : start + self._size]):
            table.read_into(video, last + 1 - frames, codes[row], scales[row])
            pooled = table.read_pooled(video)
            self._pooled[start + row] = self._by_block(pooled[:, last + 1 - frames : last + 1])
        return jax.device_put(Batch(codes, scales, np.zeros(self._size, np.int32)))

    def _encode(self, frames: int, start: int) -> Batch:
        """Returns the clips that `_read` would, from frames. Its padding repeats them."""
        locations, size = self._locations[start : start + self._size], frames_per_call()
        count = len(locations) * frames
        images = np.zeros((count + -count % size, *self._store.fields[0].shape), np.uint8)
        for row, (table, video, last) in enumerate(locations):
            table.read_into(video, last + 1 - frames, images[row * frames : (row + 1) * frames])
        model = self._backbone.vit, self._backbone.params, self._projection
        parts = [encode(*model, x) for x in np.split(images, len(images) // size)]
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


def describe_by_scr4tch(
    model: Trained,
    sources: Sequence[Source],
    clips: Sequence[ClipKey],
    frames: int,
    like: ConfigDict,
) -> dict[str, np.ndarray]:
    """Runs Scr4tch on the same frames that SDM reads, and returns two descriptors of each clip.

    Args:
        model: The trained Scr4tch model.
        sources: The sources that hold the clips' videos.
        clips: The M clips to describe.
        frames: The clip length. Scr4tch reads no more frames than it was trained on.
        like: SDM's `config.features`, which gives the frame rate and the image size.

    Returns:
        Descriptors [M, 2 D] by name. "scr4tch_camera" joins the camera tokens C of the last two
        views. "scr4tch_motion" joins the first motion token and the mean of the motion tokens.
    """
    length = min(frames, model.config.data.frames)
    ends_by_video = collections.defaultdict(set)
    for clip in clips:
        ends_by_video[clip.source, clip.video].add(clip.last)
    names = {video for _, video in ends_by_video}
    videos = {(x.name, video.name): video for x in sources for video in x.find(names)}
    for source in sources:
        source.provide([videos[key] for key in ends_by_video if key[0] == source.name])

    found = {}
    progress = tqdm(ends_by_video.items(), "Describing with Scr4tch", unit="video", mininterval=1)
    for key, ends in progress:
        recent: collections.deque[np.ndarray] = collections.deque(maxlen=length)
        stream = videos[key].frames(like.fps, like.image_size)
        for t, frame in enumerate(itertools.islice(stream, max(ends) + 1)):
            recent.append(frame)
            if t in ends:
                tokens = model.latents(resize(np.array(recent), model.config.features.image_size))
                camera = tokens.cameras.mean(axis=0)[-2:].ravel()
                motion = np.hstack([tokens.motion[0], tokens.motion.mean(axis=0)])
                found[*key, t] = camera, motion
    camera, motion = np.array([found[*clip] for clip in clips]).swapaxes(0, 1)
    return dict(scr4tch_camera=camera, scr4tch_motion=motion)


def list_clips(clips: Sequence[ClipKey], frames: int, fps: float) -> list[dict[str, Any]]:
    """Describes each clip for JSON, with its frames' times in seconds from the video's first."""
    return [
        dict(
            id=_id(clip),
            source=clip.source,
            video=clip.video,
            times=[t / fps for t in range(clip.last + 1 - frames, clip.last + 1)],
        )
        for clip in clips
    ]


def check_folder(setting: str, tasks: Iterable[str]) -> None:
    """Raises a UserError if a folder is set, but holds descriptors for none of these tasks."""
    folder = Path(setting).expanduser()
    if setting and not any(any(folder.glob(f"*/{task}.npz")) for task in tasks):
        raise UserError(
            f"{folder}: holds no descriptors. Give config.probe.descriptors a folder of "
            "NAME/TASK.npz files, such as my_model/dl3dv.npz."
        )


def read_external(
    folder: Path, task: str, clips: Sequence[ClipKey]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the name and the descriptors [M, D] of each model that has a file for the task.

    Raises:
        UserError: If a file is unreadable, or lacks a finite descriptor for one of the M clips.
    """
    for path in sorted(folder.glob(f"*/{task}.npz")):
        advice = f"Save `ids` [M] and `descriptors` [M, D] for the clips in {CLIPS}/{task}.json."
        try:
            with np.load(path, allow_pickle=False) as file:
                ids, values = file["ids"].astype(str).tolist(), file["descriptors"].astype("f4")
        except UNREADABLE as error:
            raise UserError(f"{path}: cannot be read ({error}). {advice}") from error
        if values.ndim != 2 or len(values) != len(ids) or not values.size:
            raise UserError(f"{path}: has descriptors {values.shape} for {len(ids)} ids. {advice}")
        finite = np.isfinite(values).all(axis=1)
        rows = {name: row for row, name in enumerate(ids) if finite[row]}
        if missing := [name for name in map(_id, clips) if name not in rows]:
            raise UserError(
                f"{path}: has no finite descriptor for {len(missing)} clips, such as "
                f"{missing[0]}. {advice}"
            )
        yield f"external_{path.parent.name}", values[[rows[_id(clip)] for clip in clips]]


def _id(clip: ClipKey) -> str:
    return f"{clip.source}/{clip.video}@{clip.last}"
