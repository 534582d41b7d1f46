"""Gives natural scenes as a source of labelled videos."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from sdm_jax.data.sources.folder import walk
from sdm_jax.data.sources.procedural import Procedural
from sdm_jax.data.sources.source import fingerprint, fingerprint_files
from sdm_jax.errors import UserError
from sdm_jax.scenes.folders import WorldClips
from sdm_jax.scenes.world import layout, truth
from sdm_jax.scenes.world.clips import StreamedWorld
from sdm_jax.video.images import IMAGE_SUFFIXES, list_images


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

    def _frames(self, clips: WorldClips, index: int, fps: float, size: int) -> Iterator[np.ndarray]:
        return iter(dataclasses.replace(clips, size=size).clip(index).frames)


def from_config(config: ConfigDict) -> World:
    """Returns the training and validation clips that `config.data.world` asks for."""
    options = config.data.world
    root = Path(config.data.root).expanduser()
    shape = (options.frames, config.features.image_size, config.features.fps)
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
