"""Measures a model on its held-out clips, on any number of hosts."""

import contextlib
import math
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from tqdm import tqdm

from sdm_jax.training import hosts

Choice = TypeVar("Choice")


def for_each_clip(
    clips: Sequence[Choice],
    batch_size: int,
    read: Callable[[Callable[[int, int], Choice], range, int], Generator[Any]],
    measure: Callable[[Any], Mapping[str, jax.Array]],
    title: str = "Evaluating",
) -> dict[str, np.ndarray]:
    """Returns named arrays with one row for each clip, or nothing if there are no clips.

    Args:
        clips: Whatever tells `read` which clip to put in a slot.
        batch_size: The last batch is filled up with the first clips again, which do not count.
        read: Yields batches, given the clip for each step and slot, the steps and the batch size.
        measure: Gives each named array [B, ...] of a batch.
        title: Names the progress bar, which appears if the work is slow.
    """
    if not clips:
        return {}

    def clip_at(step: int, slot: int) -> Choice:
        return clips[(step * batch_size + slot) % len(clips)]

    steps = range(math.ceil(len(clips) / batch_size))
    with contextlib.closing(read(clip_at, steps, batch_size)) as batches:
        slow: Any = dict(unit="batch", delay=5, leave=False, disable=not hosts.is_first())
        shown = tqdm(batches, title, len(steps), **slow)
        rows = [multihost_utils.process_allgather(measure(x), tiled=True) for x in shown]
    return {name: np.concatenate([row[name] for row in rows])[: len(clips)] for name in rows[0]}
