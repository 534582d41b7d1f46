"""A folder of natural scenes with their ground truth, which `sdm render` fills."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from sdm_jax.data.synthetic import clip_file
from sdm_jax.data.synthetic.clips import ClipFolder
from sdm_jax.data.world import layout
from sdm_jax.data.world.clips import WorldClip, render_clip

FORMAT = 1

_STORED_AS = dict(
    frames=np.uint8,
    depth=np.float16,
    movers=np.uint8,
    camera_to_world=np.float64,
    intrinsics=np.float64,
    mover_positions=np.float64,
    label=np.uint8,
)


@dataclasses.dataclass(frozen=True)
class WorldClips(ClipFolder):
    """A folder of natural scenes, whose textures may be cropped from `photos`."""

    source = "world"
    photos: tuple[Path, ...] = dataclasses.field(default=(), repr=False)
    photos_digest: str = ""  # It changes when the content of the photos does.

    @property
    def versions(self) -> dict[str, Any]:
        return dict(format=FORMAT, recipe=layout.VERSION, photos=self.photos_digest)

    def clip(self, index: int) -> WorldClip:
        """Renders a clip in memory, whether or not it has a file."""
        return render_clip(self.split, index, self.frames, self.size, self.photos)

    def encoded(self, index: int) -> bytes:
        return clip_file.encode_fields(self.clip(index), _STORED_AS)

    def read(self, index: int) -> WorldClip:
        self._check_manifest()
        return WorldClip(**clip_file.read_fields(self.path(index), *_STORED_AS))
