"""Checks a list of clips that a user gives to a model, and says which one is at fault."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

from sdm_jax.errors import UserError


def listed_clips(clips: Iterable[Any]) -> list[Any]:
    """Returns the clips as a list. Raises UserError for one video, or an entry that is none."""
    if isinstance(clips, str | os.PathLike) or getattr(clips, "ndim", None) == 4:
        raise UserError("The clips are one video. Give a list of videos, such as [video].")
    clips = list(clips)
    for index, clip in enumerate(clips):
        if not isinstance(clip, os.PathLike | Iterable):
            raise UserError(f"Clip {index}: is {clip!r}. Give a path, or uint8 RGB frames.")
    return clips


@contextlib.contextmanager
def named_clip(index: int) -> Iterator[None]:
    """Starts the message of a UserError with the index of the clip that caused it."""
    try:
        yield
    except UserError as error:
        raise UserError(f"Clip {index}: {error}") from error
