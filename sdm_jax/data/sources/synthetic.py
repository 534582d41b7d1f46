"""Gives ray-cast clips as a source of labelled videos."""

import dataclasses
from collections.abc import Collection, Iterator

import numpy as np
from ml_collections import ConfigDict

from sdm_jax.data.sources.procedural import Procedural
from sdm_jax.data.sources.source import Video, clip_name
from sdm_jax.scenes import targets
from sdm_jax.scenes.folders import Clips
from sdm_jax.scenes.synthetic import recipe
from sdm_jax.scenes.synthetic.raycast import StreamedSynthetic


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

    def _frames(self, clips: Clips, index: int, fps: float, size: int) -> Iterator[np.ndarray]:
        if (fps, size) != (clips.fps, clips.size):
            raise ValueError(f"{clips} cannot give {size} pixels at {fps} fps")
        return iter(clips.read_frames(index))
