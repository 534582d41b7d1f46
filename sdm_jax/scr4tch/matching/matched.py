"""Matches a stretch of video once, and gives the estimate of any clip in it.

Each pixel's depth is triangulated from its matches, and what no depth can explain is marked as
moving. Disparity is the inverse of depth.

Axes: T frames of the stretch, N frames of a clip; H and W pixels of a frame, h and w of its scene.
"""

import dataclasses
import functools
from typing import Self

import cv2
import numpy as np
import scipy.special

from sdm_jax.scr4tch.cues import MEDIAN_DEPTH, Estimate
from sdm_jax.scr4tch.geometry import camera_of, compose, pixel_centres
from sdm_jax.scr4tch.matching import cameras, flow
from sdm_jax.scr4tch.matching.bundle import NEAREST, Bundle, rays
from sdm_jax.scr4tch.matching.cameras import GAPS, triangulate
from sdm_jax.scr4tch.matching.flow import Matches, blur, in_view, length, sample

FARTHEST = 0.1  # A pixel's disparity is at least this fraction of its frame's median.
NOISE = 0.3  # Matches are precise to about this many pixels.
NOISE_GROWTH = 0.2  # They lose this much more for each pixel of parallax.
FAILURE = 0.25  # A match that does not lead back also loses this much of the camera's own motion.
WOBBLE = 0.15  # Every match of a frame whose parallax is not trusted loses this much of it.
FAST = 8.0  # Where the camera moves the picture by this many pixels, it counts half as a failure.
PIXEL_NOISE = 2e-4  # Squared differences of colour below this mean nothing.
WINDOW = 1.5  # Evidence of motion is averaged by a Gaussian of this many pixels.
UNMATCHED = -4.0  # This is the mask logit of a frame that matches no other.
IN_FRONT = 1.25  # A moving pixel gets this many times the disparity of the scene around it.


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
        disparity, certainty, logits = map(np.array, zip(*(x.maps() for x in views), strict=True))
        moves = np.array([[views[i].moves(t, disparity[i]) for i in contexts] for t in clip])
        middle = clip[len(clip) // 2]
        scale = MEDIAN_DEPTH * float(self.bundle.levels[middle])
        rotations, centres = self.bundle.relative(np.array(clip), middle)
        focals = np.full(len(clip), self.bundle.focal / self.images.shape[2])
        found = camera_of(compose(rotations, scale * centres), focals)
        return Estimate(found, self.images[clip], disparity / scale, certainty, logits, moves)


def estimate(frames: np.ndarray, contexts: np.ndarray) -> Estimate:
    """Returns the estimate of one clip, uint8 [N, H, W, 3], from its own frames alone."""
    return Matched.of(frames, len(frames)).estimate(range(len(frames)), contexts)


@dataclasses.dataclass(frozen=True)
class View:
    """Frame `t` of a clip whose cameras are known."""

    images: np.ndarray  # float32 [T, h, w, 3], from 0 to 1
    matches: Matches
    bundle: Bundle
    t: int

    def maps(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Measures the frame's disparity, certainty and mask logits, each [h, w] as in `Estimate`.

        A moving pixel's depth cannot be triangulated, so it is put just in front of what is around
        it. The same goes for every pixel, at one depth, if the camera hardly travelled.
        """
        if not self._neighbours:
            flat = np.ones(self.images.shape[1:3], np.float32)
            return self._level * flat, 0 * flat, UNMATCHED * flat
        measured, certainty = self._triangulate()
        certainty *= self.t not in self.bundle.flat
        logits = self._mask_logits(measured, fill(measured, certainty, self._level))
        moving = scipy.special.expit(2 * logits)
        # The flow of a moving object spills over its edge, and would give its surroundings a depth.
        certainty *= np.square(1 - cv2.dilate(moving, np.ones((7, 7))))
        disparity = fill(measured, certainty, self._level) * (1 + (IN_FRONT - 1) * moving)
        return disparity, certainty, logits

    def moves(self, other: int, disparity: np.ndarray) -> np.ndarray:
        """Returns the moves [h, w, 3] that carry the pixels' points onto their matches in a frame.

        A move is in this camera's axes and in units of the point's depth. It keeps the point's
        depth in the other camera. Without matches, as at the frame's own time, nothing moves.
        """
        if (self.t, other) not in self.matches:
            return np.zeros((*disparity.shape, 3), np.float32)
        static, (rotation, _) = self._seen(other, disparity), self._relative(other)
        matched = self._rays(self.matches[self.t, other].places) * static[..., 2:]
        return (matched - static) @ rotation

    def _triangulate(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the disparity that best explains each pixel's matches, and its certainty."""
        level, others = self._level, self._neighbours
        places, trust = map(np.array, zip(*(self.matches[self.t, x] for x in others), strict=True))
        terms = []
        for other, seen in zip(others, places, strict=True):
            rotation, shift = self._relative(other)
            terms.append(triangulate(self._own_rays @ rotation.T, shift, self._rays(seen)))
        # With this much information, the noise of a match changes a disparity by its own size.
        doubt = (NOISE / float(self.bundle.focal) / level) ** 2
        weights = trust = np.square(trust) + 1e-3
        for _ in range(2):
            slope, information = (weights[:, None] * terms).sum(axis=0)
            disparity = (slope + 0.01 * doubt * level) / (information + 0.01 * doubt)
            disparity = disparity.clip(FARTHEST * level, NEAREST * level)
            misses = length(np.array([self._places(x, disparity) for x in others]) - places)
            weights = trust / (1 + np.square(misses / (2 * NOISE)))
        return disparity, information / (information + doubt) * weights.max(axis=0).clip(0, 1)

    def _mask_logits(self, measured: np.ndarray, filled: np.ndarray) -> np.ndarray:
        """Weighs the evidence that each pixel moves, given two guesses at its disparity.

        A pixel moves if its match misses the place where a static point would be, and shows a
        better colour than that place does. Beside an object, the background is hidden in either the
        frame before or the one after, so the frame with the weaker evidence counts.

        Flow fails on blank or blurred surfaces when the camera is fast. Such a match does not lead
        back to its pixel, and is no evidence. Before a slow camera, it suggests a fast object.
        """
        evidence, centres = [], pixel_centres(*measured.shape)
        for other in (x for x in self._neighbours if abs(x - self.t) == 1):
            matched, trust = self.matches[self.t, other]
            closest, static, far = (self._places(other, x) for x in (measured, filled, 0 * filled))
            swept = length(static - centres)
            noise = NOISE + NOISE_GROWTH * length(static - far) + FAILURE * swept * (1 - trust)
            noise += WOBBLE * swept * (self.t in self.bundle.flat)
            errors = [self._colour_error(other, x) for x in (closest, static, matched)]
            cues = [length(closest - matched) / noise, np.minimum(*errors[:2]), errors[2]]
            failed = (1 - trust) * swept / (swept + FAST)
            evidence.append(np.where(in_view(static), [*cues, failed], np.nan))
        miss, static_error, matched_error, failed = np.nan_to_num(np.fmin.reduce(evidence))
        gain = np.log((static_error + PIXEL_NOISE) / (matched_error + PIXEL_NOISE))
        logits = 2 * np.log(miss.clip(0.3, 3)) + 1.25 * gain.clip(-1, 2) - 2 * failed - 1.5
        return blur(logits, WINDOW)

    def _colour_error(self, other: int, places: np.ndarray) -> np.ndarray:
        """Returns the local mean squared error [h, w] of a warped frame, at this one's exposure."""
        own, warped = self.images[self.t], sample(self.images[other], places)
        inside = in_view(places)
        exposure = (own.sum(axis=-1)[inside].sum() + 1) / (warped.sum(axis=-1)[inside].sum() + 1)
        return blur(np.square(exposure * warped - own).mean(axis=-1), WINDOW)

    def _places(self, other: int, disparity: np.ndarray) -> np.ndarray:
        """Returns where [h, w, 2] another frame sees the pixels, if they are static."""
        seen = self._seen(other, disparity)
        return float(self.bundle.focal) * seen[..., :2] / seen[..., 2:].clip(0.05) + self._middle

    def _seen(self, other: int, disparity: np.ndarray) -> np.ndarray:
        """Returns the pixels' points [h, w, 3] in another camera's axes, over their own depth."""
        rotation, shift = self._relative(other)
        return self._own_rays @ rotation.T + disparity[..., None] * shift

    def _relative(self, other: int) -> list[np.ndarray]:
        return [x.astype(np.float32) for x in self.bundle.relative(self.t, other)]

    def _rays(self, places: np.ndarray) -> np.ndarray:
        return rays(places - self._middle, float(self.bundle.focal))

    @property
    def _neighbours(self) -> list[int]:
        """The frames near this one in which it has matches."""
        return [self.t + gap for gap in GAPS if (self.t, self.t + gap) in self.matches]

    @functools.cached_property
    def _own_rays(self) -> np.ndarray:
        return self._rays(pixel_centres(*self.images.shape[1:3]))

    @property
    def _middle(self) -> np.ndarray:
        return np.array(self.images.shape[2:0:-1], np.float32) / 2

    @property
    def _level(self) -> float:
        return float(self.bundle.levels[self.t])


def fill(values: np.ndarray, weights: np.ndarray, default: float) -> np.ndarray:
    """Keeps float32 values [h, w] as far as their weights reach 1, and fills in the rest.

    Gaps take the weighted mean of ever wider surroundings, and `default` if nothing has weight.
    """
    if min(values.shape) < 4:
        around = ((weights * values).sum() + 0.05 * default) / (weights.sum() + 0.05)
    else:
        total = cv2.pyrDown(weights) + 1e-9
        coarse = fill(cv2.pyrDown(weights * values) / total, np.minimum(2 * total, 1), default)
        around = cv2.pyrUp(coarse, dstsize=values.shape[::-1])
    return weights * values + (1 - weights) * around
