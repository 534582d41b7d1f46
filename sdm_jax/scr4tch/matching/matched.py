"""Matches a stretch of video once, and gives the estimate of any clip in it.

Axes: T frames of the stretch, N frames of a clip; H and W pixels of a frame, h and w of its scene.
"""

import dataclasses
from typing import Self

import numpy as np
from scipy.spatial.transform import Rotation

from sdm_jax.scr4tch.estimate import MEDIAN_DEPTH, Estimate
from sdm_jax.scr4tch.geometry import Camera
from sdm_jax.scr4tch.matching import cameras, flow
from sdm_jax.scr4tch.matching.bundle import Bundle
from sdm_jax.scr4tch.matching.depth import Maps, View
from sdm_jax.scr4tch.matching.flow import Matches


@dataclasses.dataclass(frozen=True)
class Matched:
    """Consecutive frames with their matches and cameras."""

    images: np.ndarray  # float32 [T, h, w, 3], from 0 to 1
    matches: Matches  # except those across a lost step
    bundle: Bundle
    lost: np.ndarray  # bool [T - 1]: the steps with too few matches, which count as no motion

    @classmethod
    def of(cls, frames: np.ndarray, clip_length: int, focal: float | None = None) -> Self:
        """Matches two or more uint8 frames [T, H, W, 3], and finds their cameras.

        Args:
            frames: The frames, with even H and W.
            clip_length: The most frames that a clip will have.
            focal: The likely focal length in the scene's pixels, if earlier frames have shown it.
        """
        images = np.array([flow.shrink(x) for x in frames]) / np.float32(255)
        matches = flow.match(frames, max(*cameras.GAPS, clip_length - 1))
        bundle, lost = cameras.find(images, matches, focal)
        sound = {x: match for x, match in matches.items() if not lost[min(x) : max(x)].any()}
        return cls(images, sound, bundle, lost)

    def estimate(self, clip: range, contexts: np.ndarray) -> Estimate:
        """Returns the estimate of some frames, in the axes and at the scale of their middle one.

        `contexts` holds the indices, within the clip, of the frames that give the Gaussians.
        """
        views = [View(self.images, self.matches, self.bundle, t) for t in clip]
        maps = Maps(*map(np.array, zip(*(x.maps() for x in views), strict=True)))
        moves = [[views[i].moves(t, maps.disparity[i]) for i in contexts] for t in clip]
        middle = clip[len(clip) // 2]
        scale = MEDIAN_DEPTH * float(self.bundle.levels[middle])
        rotations, centres = self.bundle.relative(np.array(clip), middle)
        quaternions = Rotation.from_matrix(rotations).as_quat(scalar_first=True)
        focals = np.full(len(clip), self.bundle.focal / self.images.shape[2])
        return Estimate(
            Camera._make(x.astype(np.float32) for x in (quaternions, scale * centres, focals)),
            self.images[clip],
            maps.disparity / scale,
            maps.certainty,
            maps.mask_logits,
            np.array(moves),
        )


def estimate(frames: np.ndarray, contexts: np.ndarray) -> Estimate:
    """Returns the estimate of one clip, uint8 [N, H, W, 3], from its own frames alone."""
    return Matched.of(frames, len(frames)).estimate(range(len(frames)), contexts)
