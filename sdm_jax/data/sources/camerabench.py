"""Reads CameraBench, whose short videos each have several labels for their camera motion."""

import functools
import json
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from sdm_jax.data.sources.download import Download, read_text, walk
from sdm_jax.data.sources.source import Video, fingerprint_files
from sdm_jax.errors import UserError
from sdm_jax.video.reading import iter_frames

LABELS = "test.jsonl"
DOWNLOAD = Download(
    "camerabench",
    "CameraBench (syCen/CameraBench and syCen/Videos4CameraBench on Hugging Face)",
    f"{LABELS}, and videos/NAME.mp4 or videos_gif/NAME.gif",
)


class LabelledVideo(NamedTuple):
    name: str
    labels: frozenset[str]  # These are in lower case, with hyphens between words
    path: Path | None  # It is None if the download lacks the video.

    def video(self) -> Video:
        """Returns this as a held-out video for the store. The download must have its file."""
        assert self.path
        frames = functools.partial(iter_frames, self.path)
        return Video(self.name, fingerprint_files([self.path]), frames, held_out=True)


def read(setting: str) -> list[LabelledVideo]:
    """Lists the labelled videos, sorted by name, given the folder in `config.data.camerabench`."""
    root = DOWNLOAD.root(setting)
    files = [folder / name for folder, _, names in walk(root) for name in names]
    table = DOWNLOAD.only(root, LABELS, [x for x in files if x.name.lower() == LABELS])
    # The GIFs are previews, so an mp4 takes their place.
    media: dict[str, Path] = {}
    for suffix in (".gif", ".mp4"):
        media |= {file.stem: file for file in files if file.suffix.lower() == suffix}
    labels = _read_labels(table)
    clips = [LabelledVideo(name, labels[name], media.get(name)) for name in sorted(labels)]
    if not any(clip.path for clip in clips):
        raise DOWNLOAD.absent(f"{root} has none of the videos that {LABELS} lists")
    return clips


def _read_labels(path: Path) -> dict[str, frozenset[str]]:
    labels: dict[str, frozenset[str]] = {}
    # `splitlines` would also cut at the Unicode separators that a caption may hold.
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            name = PureWindowsPath(row["path"].strip()).stem  # It splits at either slash.
            if not isinstance(row["labels"], list):
                raise TypeError
            own = {"-".join(x.lower().replace("_", " ").split()) for x in row["labels"]}
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f'{path}: line {number} is not a JSON object with "path" and a list of "labels". '
                f"Fetch {LABELS} from {DOWNLOAD.origin}; its files of questions will not do."
            ) from error
        labels[name] = labels.get(name, frozenset()) | own
    return labels
