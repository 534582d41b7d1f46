"""Gives the clips of our two scene generators as sources of labelled videos."""

import abc
import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
from ml_collections import ConfigDict

from sdm_jax.data.sources.folder import walk
from sdm_jax.data.sources.source import Source, Video, clip_name, fingerprint, fingerprint_files
from sdm_jax.errors import UserError
from sdm_jax.scenes import targets
from sdm_jax.scenes.folders import ClipFolder, Clips, WorldClips
from sdm_jax.scenes.synthetic import recipe
from sdm_jax.scenes.synthetic.raycast import StreamedSynthetic
from sdm_jax.scenes.synthetic.recipe import label_of
from sdm_jax.scenes.world import layout, truth
from sdm_jax.scenes.world.clips import StreamedWorld
from sdm_jax.video.images import IMAGE_SUFFIXES, list_images, resize
from sdm_jax.video.sizes import Size, longer_side

Split = TypeVar("Split", bound=ClipFolder)


@dataclasses.dataclass
class Procedural(Source, Generic[Split]):
    """A source of numbered, generated clips. Those of every split but `train` are held out."""

    splits: Sequence[Split]

    def __post_init__(self) -> None:
        self.typical_frames = self.splits[0].frames

    @property
    def stamp(self) -> str:
        return fingerprint([(*self._identity(clips), clips.count) for clips in self.splits])

    def videos(self) -> list[Video]:
        return [
            Video(
                name=clip_name(clips.split, index),
                fingerprint=fingerprint(*self._identity(clips), index),
                frames=functools.partial(self._frames, clips, index),
                label=label_of(clips.split, index),
                held_out=clips.split != "train",
            )
            for clips in self.splits
            for index in range(clips.count)
        ]

    @abc.abstractmethod
    def _identity(self, clips: Split) -> tuple[str | int, ...]:
        """Returns the values that, with a clip's index, decide its frames.

        The frame rate and the image size are left out, since a store has only one of each.
        """

    @abc.abstractmethod
    def _frames(self, clips: Split, index: int, fps: float, size: Size) -> Iterator[np.ndarray]:
        """Returns the frames of one clip, each uint8 [H, W, 3]."""


@dataclasses.dataclass
class Synthetic(Procedural[Clips]):
    """The clips of the built-in ray caster, which are rendered to files before they are read."""

    name: str = "synthetic"
    knows_motion = True

    def streamed(self, config: ConfigDict) -> StreamedSynthetic:
        return StreamedSynthetic.of(config, config.data.frames)

    def true_motion(self, name: str) -> np.ndarray | None:
        (split, index), clips = name.split("/"), self.splits[0]
        scene = recipe.draw_scene(split, int(index), clips.frames, clips.fps)
        if scene.body is None:
            return None
        return targets.transitions(scene.camera_to_world, scene.body.positions)

    def provide(self, videos: Collection[Video] | None = None) -> None:
        names = {video.name for video in videos or ()}
        if not names:
            return
        for clips in self.splits:
            clips.render_these([i for i in clips.missing() if clip_name(clips.split, i) in names])

    def render(self, worker: int = 0, workers: int = 1) -> int:
        """Renders this worker's part of the missing clips, and returns how many it rendered."""
        return sum(clips.render(worker, workers) for clips in self.splits)

    def _identity(self, clips: Clips) -> tuple[int, str, int]:
        return recipe.VERSION, clips.split, clips.frames

    def _frames(self, clips: Clips, index: int, fps: float, size: Size) -> Iterator[np.ndarray]:
        if (fps, longer_side(size)) != (clips.fps, clips.size):
            raise ValueError(f"{clips} cannot give {size} pixels at {fps} fps")
        return iter(resize(clips.read_frames(index), size))


@dataclasses.dataclass
class World(Procedural[WorldClips]):
    """Clips of natural scenes, which are rendered in memory as they are extracted."""

    name: str = "world"
    knows_motion = True

    def streamed(self, config: ConfigDict) -> StreamedWorld:
        photos, digest = self.splits[0].photos, self.splits[0].photos_digest
        return StreamedWorld.of(config, config.data.frames, photos=photos, photos_digest=digest)

    def true_motion(self, name: str) -> np.ndarray:
        split, index = name.split("/")
        return truth.transitions(split, int(index), self.splits[0].frames)

    def _identity(self, clips: WorldClips) -> tuple[str, int, str, str, int]:
        return clips.source, layout.VERSION, clips.photos_digest, clips.split, clips.frames

    def _frames(
        self, clips: WorldClips, index: int, fps: float, size: Size
    ) -> Iterator[np.ndarray]:
        clip = dataclasses.replace(clips, size=longer_side(size)).clip(index)
        return iter(resize(clip.frames, size))


def world(config: ConfigDict) -> World:
    """Returns the training and validation clips that `config.data.world` asks for."""
    options = config.data.world
    root = Path(config.data.root).expanduser()
    shape = (options.frames, longer_side(config.features.image_size), config.features.fps)
    photos = _photos(Path(config.data.photos).expanduser()) if config.data.photos else ()
    digest = fingerprint([fingerprint_files([photo]) for photo in photos]) if photos else ""
    counts = dict(train=options.clips, validation=options.validation_clips)
    splits = [WorldClips(root, split, n, *shape, photos, digest) for split, n in counts.items()]
    return World(splits)


def _photos(root: Path) -> tuple[Path, ...]:
    """Lists the images at any depth under `root`."""
    photos = [path for folder, *_ in walk(root, lambda _: None) for path in list_images(folder)]
    if not photos:
        raise UserError(
            f"config.data.photos: {root} holds no images. Give a folder of "
            f"{', '.join(IMAGE_SUFFIXES)} files."
        )
    return tuple(photos)


def synthetic(config: ConfigDict) -> Synthetic:
    """Returns the training and validation clips of the built-in ray caster."""
    root, options = Path(config.data.root).expanduser(), config.data.synthetic
    shape = (options.frames, longer_side(config.features.image_size), config.features.fps)
    counts = dict(train=options.clips, validation=options.validation_clips)
    return Synthetic([Clips(root, split, count, *shape) for split, count in counts.items()])
