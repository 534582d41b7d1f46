"""Gives Kubric scenes as labelled videos, whether we rendered them or they were made elsewhere."""

import dataclasses
import functools
import logging
from collections.abc import Collection
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from sdm_jax.data.sources.download import unreadable
from sdm_jax.data.sources.source import (
    Source,
    Video,
    clip_name,
    fingerprint,
    fingerprint_files,
    unassign_if_none_held_out,
)
from sdm_jax.errors import AbsentError, UserError
from sdm_jax.scenes import targets
from sdm_jax.scenes.kubric import output
from sdm_jax.scenes.kubric.scenes import Assets, Blender, Scenes
from sdm_jax.scenes.synthetic.recipe import PROBE_SPLITS, label_of
from sdm_jax.video.sizes import longer_side

TRAINING_SPLITS = ("train", "validation")

log = logging.getLogger(__name__)

SUFFIXES = dict(objects=(".obj",), backgrounds=(".hdr", ".exr"))

TEST_FRACTION = 0.1  # the fraction of the distinct files that is held out for the test split

# In Kubric's own collections, a mesh of this name lies beside each object. It is skipped.
_COLLISION_MESH = "collision_geometry"


def from_config(config: ConfigDict) -> Source:
    """Returns the scenes in `config.data.kubric.folder` if it is set, and otherwise our own."""
    options = config.data.kubric
    if options.folder:
        return Imported(Path(options.folder).expanduser())
    return Rendered(scenes_of(config, TRAINING_SPLITS))


def scenes_of(config: ConfigDict, splits: tuple[str, ...]) -> Scenes:
    """Returns the scenes that the config asks for in `splits`, without rendering any."""
    options, features = config.data.kubric, config.features
    counts = dict(
        train=options.clips,
        validation=options.validation_clips,
        probe=config.probe.kubric.clips,
        test=config.probe.kubric.test_clips,
    )
    python = Path(options.python).expanduser().absolute()
    return Scenes(
        root=Path(config.data.root).expanduser(),
        counts={split: counts[split] for split in splits},
        frames=options.frames,
        objects=find_assets("objects", options.objects),
        backgrounds=find_assets("backgrounds", options.backgrounds),
        blender=Blender(
            python,
            longer_side(features.image_size),
            features.fps,
            options.samples,
            options.denoise,
            options.threads,
        ),
    )


@dataclasses.dataclass
class Rendered(Source):
    """The Kubric scenes that `sdm render` makes, as a source.

    Scenes of every split but `train` are held out. Only `sdm render` starts Blender.
    """

    scenes: Scenes
    name: str = "kubric"
    knows_motion = True

    def __post_init__(self) -> None:
        self.typical_frames = self.scenes.frames

    def true_motion(self, name: str) -> np.ndarray | None:
        split, index = name.split("/")
        try:
            motion = output.read_metadata(self.scenes.path(split, int(index))).motion
        except UserError:  # A scene may be deleted once it is extracted.
            return None
        if not len(motion.object_positions):
            return None
        return targets.transitions(motion.camera_to_world, motion.object_positions[0])

    @property
    def stamp(self) -> str:
        return fingerprint(self._identity, self.scenes.counts)

    def provide(self, videos: Collection[Video] | None = None) -> None:
        missing = {clip_name(*scene) for scene in self.scenes.missing()}
        if videos is not None:  # The others may have been deleted once they were extracted.
            missing &= {video.name for video in videos}
        if missing:
            raise AbsentError(
                f"{self.scenes.folder}: lacks {len(missing):,} of its "
                f"{sum(self.scenes.counts.values()):,} Kubric scenes. Run `make kubric` once, and "
                "then `sdm render` with this config; docs/scenes.md gives the cost."
            )

    def videos(self) -> list[Video]:
        return [
            Video(
                name=clip_name(split, index),
                fingerprint=fingerprint(self._identity, split, index),
                frames=functools.partial(output.iter_frames, self.scenes.path(split, index)),
                label=label_of(split, index),
                held_out=split != "train",
            )
            for split, index in self.scenes
        ]

    @functools.cached_property
    def _identity(self) -> str:
        return fingerprint(self.scenes.manifest, self.scenes.folder.name)


@dataclasses.dataclass
class Imported(Source):
    """Kubric scenes that were rendered elsewhere, at any depth under a folder, as a source.

    Scenes of a probe's split or of a test split are left out.
    """

    root: Path
    name: str = "kubric"

    @property
    def stamp(self) -> str:
        return fingerprint([(v.name, v.fingerprint, v.label, v.held_out) for v in self.videos()])

    def videos(self) -> list[Video]:
        return self._listing

    @functools.cached_property
    def _listing(self) -> list[Video]:
        found = sorted(path.parent for path in self.root.rglob(output.METADATA))
        # A hidden folder is a scene that was never finished.
        found = [x for x in found if not x.name.startswith(".") or x == self.root]
        videos = [video for folder in found if (video := self._video(folder))]
        if not videos:
            cause = f"has only test scenes ({len(found):,})" if found else "holds no scenes"
            raise UserError(
                f"{self.root}: {cause}. Give config.data.kubric.folder Kubric's output for "
                f"training: {output.LAYOUT}."
            )
        if left_out := len(found) - len(videos):
            log.info("%s: left out %d scenes of test splits", self.root, left_out)
        return unassign_if_none_held_out(videos)

    def _video(self, folder: Path) -> Video | None:
        """Returns the scene in `folder` as a video, or None if its split is left out."""
        relative = folder.relative_to(self.root)
        try:
            motion, flagged = output.read_metadata(folder)
            files = output.frame_files(folder, motion)
        except UserError as error:
            return unreadable(relative.as_posix(), str(error), held_out=False)
        splits = {name.lower() for name in (*flagged, self.root.name, *relative.parts)}
        if splits.intersection(PROBE_SPLITS):
            return None
        return Video(
            name=relative.as_posix(),
            fingerprint=fingerprint_files(files, motion.fps),
            frames=functools.partial(output.iter_frames, folder),
            label=motion.label,
            held_out=bool(splits & {"val", "validation"}),
        )


def find_assets(kind: str, folder: str) -> Assets:
    """Finds the assets under a folder, and splits them by their content.

    Copies of a file therefore land in the same split, and the folder's location does not matter.

    Args:
        kind: Either "objects" or "backgrounds".
        folder: The folder to search, with its subfolders. An empty string gives no assets.

    Raises:
        UserError: If the folder holds fewer than two different files of that kind.
    """
    if not folder:
        return Assets()
    root = Path(folder).expanduser().resolve()
    files = sorted(
        (fingerprint_files([path]), path)
        for path in root.rglob("[!.]*")
        if path.suffix.lower() in SUFFIXES[kind] and path.stem != _COLLISION_MESH
    )
    distinct = sorted({content for content, _ in files})
    if len(distinct) < 2:
        raise UserError(
            f"{root}: holds {len(distinct)} different {' or '.join(SUFFIXES[kind])} files. Give "
            f"config.data.kubric.{kind} a folder with at least 2, so that the test has its own."
        )
    held_out = set(distinct[: max(1, round(TEST_FRACTION * len(distinct)))])
    return Assets(
        train=tuple(path for content, path in files if content not in held_out),
        test=tuple(path for content, path in files if content in held_out),
        digest=fingerprint([content for content, _ in files]),
    )
