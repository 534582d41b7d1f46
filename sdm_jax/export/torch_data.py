"""Feeds videos to the PyTorch model, through a Dataset and a collate function.

Axes: B clips, T frames, S = T - 1 transitions, H and W pixels.
"""

import contextlib
import itertools
import numbers
import os
from collections.abc import Generator, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.utils.data
from torch import Tensor

from sdm_jax.errors import UserError, named
from sdm_jax.video.bars import pictures_of
from sdm_jax.video.images import checked_frames
from sdm_jax.video.reading import at_rate, iter_frames, listed_clips
from sdm_jax.video.sizes import Size

# A video is a file, a folder of images, or uint8 RGB frames [H, W, 3] of any size.
VideoInput = str | os.PathLike[str] | Iterable[np.ndarray] | Iterable[Tensor]


class Example(NamedTuple):
    """One video of a `VideoDataset`."""

    frames: Tensor  # uint8 [T, H, W, 3], at the model's rate and size
    label: Any = None


class Batch(NamedTuple):
    """Videos that `collate` has padded to one length, by repeating their last frames."""

    clips: Tensor  # uint8 [B, T, H, W, 3]
    mask: Tensor  # bool [B, S], which is False for the transitions that are padding
    labels: Any  # a tensor [B, ...] of numbers, a sequence of strings, or None

    def unpadded(self) -> list[Tensor]:
        """Returns each clip without its padding, as `encode_batch` takes them."""
        lengths = (self.mask.sum(dim=1) + 1).tolist()
        return [clip[:length] for clip, length in zip(self.clips, lengths, strict=True)]


class VideoDataset(torch.utils.data.Dataset):
    """Videos that are decoded when they are asked for. `SDM.dataset` makes one that suits a model.

    It holds no model, so a DataLoader's workers can share it.

    Args:
        videos: Files, folders of images, or uint8 RGB frames [T, H, W, 3] of any length and size.
        labels: One label for each video, such as a class's index or an array of numbers.
        fps: The rate of the frames that it gives.
        image_size: The side in pixels of the frames that it gives, or their height and width.
        max_frames: If it is given, only this many frames are read from the start of each video.
        source_fps: The rate of arrays, of folders of images, and of files that state none.
    """

    def __init__(
        self,
        videos: Iterable[VideoInput],
        labels: Iterable[Any] | None = None,
        *,
        fps: float,
        image_size: Size,
        max_frames: int | None = None,
        source_fps: float | None = None,
    ) -> None:
        self.videos = listed_clips(videos)
        self.labels = [None] * len(self.videos) if labels is None else list(labels)
        self.fps, self.image_size = fps, image_size
        self.max_frames, self.source_fps = max_frames, source_fps
        if len(self.labels) != len(self.videos):
            raise UserError(
                f"There are {len(self.videos)} videos and {len(self.labels)} labels. Give one "
                "label for each video."
            )
        if max_frames is not None:
            check_count("max_frames", max_frames, 2)

    def __len__(self) -> int:
        return len(self.videos)

    def __getitem__(self, index: int) -> Example:
        stream = model_frames(self.videos[index], self.fps, self.image_size, self.source_fps)
        with named(f"Clip {index}"), contextlib.closing(stream):
            if not (frames := list(itertools.islice(stream, self.max_frames))):
                raise UserError("It has no frames. Give an array or a path, and not an iterator.")
        return Example(torch.stack(frames), self.labels[index])


def collate(examples: Sequence[Example]) -> Batch:
    """Pads videos to the longest, and to at least two frames. It is a DataLoader's `collate_fn`.

    Args:
        examples: Items of a `VideoDataset`.
    """
    videos, labels = zip(*examples, strict=True)
    steps = torch.arange(max(2, *map(len, videos)))
    return Batch(
        clips=torch.stack([x[steps.clamp(max=len(x) - 1)] for x in videos]),
        mask=torch.stack([steps[1:] < len(x) for x in videos]),
        labels=None if labels[0] is None else torch.utils.data.default_collate(labels),
    )


def model_frames(
    clip: VideoInput, fps: float, size: Size, source_fps: float | None
) -> Generator[Tensor, None, None]:
    """Yields a video's pictures, without bars, at the rate `fps`, as uint8 [H, W, 3]."""
    if isinstance(clip, str | os.PathLike):
        clip, source_fps = iter_frames(clip, fps, None, source_fps=source_fps), None
    arrays = (checked_frames([x.cpu().numpy() if isinstance(x, Tensor) else x]) for x in clip)
    for frame in pictures_of((x[0] for x in at_rate(arrays, fps, source_fps)), size):
        yield torch.from_numpy(frame)


def check_count(name: str, count: int, least: int) -> None:
    """Raises UserError unless the argument `name` is a whole number of at least `least`."""
    if not (isinstance(count, numbers.Integral) and count >= least):
        raise UserError(f"{name} is {count!r}. Give a whole number of at least {least}.")
