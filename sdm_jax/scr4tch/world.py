"""Renders the natural scenes of docs/scenes.md for Scr4tch, with square pixels.

Axes: N frames, H and W pixels.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from sdm_jax.scenes.synthetic.recipe import label_of
from sdm_jax.scenes.world import clips, layout
from sdm_jax.scenes.world.cameras import Cameras
from sdm_jax.scenes.world.clips import StreamedWorld, WorldClip


class Filmed(NamedTuple):
    """One scene of a split, which can be rendered with its object at any of its times."""

    split: str
    number: int
    frames: int
    size: int

    def render(self, time: int | None = None) -> WorldClip:
        """Renders each frame from its own camera, and all at one frame's `time` if that is given.

        A camera has the same exposure and noise at every time.
        """
        times = np.arange(self.frames) if time is None else np.full(self.frames, time)
        rng = layout.generator(self.split, self.number)
        scene = layout.draw_layout(rng, label_of(self.split, self.number), self.frames)
        return clips.render_layout(rng, _restaged(scene, times), self.split, self.size)


@dataclasses.dataclass(frozen=True)
class StreamedScenes(StreamedWorld):
    """The scenes of `Filmed`, rendered when a batch needs them."""

    labelled = False

    @property
    def digest(self) -> str:
        return f"streamed square pixels {layout.VERSION} {self.length}"

    def staged(self, scene: layout.Layout) -> layout.Layout:
        return _restaged(scene, np.arange(self.length))


def _restaged(scene: layout.Layout, times: np.ndarray) -> layout.Layout:
    """Extends the frame to a square, and puts each frame's objects where they are at `times`."""
    poses, focal_lengths = scene.cameras
    square = focal_lengths.min(axis=1, keepdims=True).repeat(2, axis=1)
    solids = [
        x._replace(rotations=x.rotations[times], positions=x.positions[times]) for x in scene.solids
    ]
    return dataclasses.replace(
        scene, cameras=Cameras(poses, square), solids=solids, movers=scene.movers[times]
    )
