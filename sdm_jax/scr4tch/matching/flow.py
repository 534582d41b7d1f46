"""Matches every pixel of a frame in the frames near it, with OpenCV's DIS optical flow.

Axes: T frames, H and W pixels of a frame, h = H / SHRINK and w = W / SHRINK pixels of the scene.
"""

from typing import Any, NamedTuple

import cv2
import numpy as np

from sdm_jax.scr4tch.cues import SHRINK
from sdm_jax.scr4tch.geometry import pixel_centres

FEATURES = 500  # SIFT finds at most this many in a frame.
MIN_FEATURES = 10  # A homography must agree with this many of them.
FAR = 3.0  # If it moves the scene by more pixels than this, a search also starts from it.
ROUND_TRIP = 0.4  # A match is trusted half if matching back misses by this many pixels.


class Match(NamedTuple):
    """Where the pixels of one frame are in another."""

    places: np.ndarray  # [h, w, 2]: x and y, in the scene's pixels
    trust: np.ndarray  # [h, w], from 0 to 1: it is low where a pixel is hidden or out of view


Matches = dict[tuple[int, int], Match]  # by the indices of the two frames


def match(frames: np.ndarray, reach: int) -> Matches:
    """Matches uint8 frames [T, H, W, 3] both ways, for all pairs that are at most `reach` apart."""
    greys = [cv2.cvtColor(np.ascontiguousarray(x), cv2.COLOR_RGB2GRAY) for x in frames]
    sift = cv2.SIFT.create(FEATURES, contrastThreshold=0.015)
    features = [sift.detectAndCompute(x, None) for x in greys]
    matches: Matches = {}
    for gap in range(1, reach + 1):
        for i, j in enumerate(range(gap, len(frames))):
            homography = _homography(features[i], features[j])
            forward = _search(greys[i], greys[j], homography)
            backward = _search(greys[j], greys[i], np.linalg.inv(homography))
            if gap > 1:  # A small, fast object may be found only by way of the frames between.
                forward = _better(greys[i], greys[j], forward, _chained(matches, i, j - 1, j))
                backward = _better(greys[j], greys[i], backward, _chained(matches, j, j - 1, i))
            matches[i, j] = Match(forward, _trust(forward, backward))
            matches[j, i] = Match(backward, _trust(backward, forward))
    return matches


def shrink(image: np.ndarray) -> np.ndarray:
    """Averages an image [H, W, ...] down to the scene's size [h, w, ...]."""
    size = image.shape[1] // SHRINK, image.shape[0] // SHRINK
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def sample(image: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Samples an image bilinearly at places [h, w, 2]. Its border repeats."""
    indices = np.asarray(places - 0.5, np.float32)
    return cv2.remap(image, indices, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)  # type: ignore[call-overload]


def blur(image: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(np.asarray(image, np.float32), (0, 0), sigma)


def length(vectors: np.ndarray) -> np.ndarray:
    """Returns the lengths [...] of vectors [..., 2]."""
    return np.hypot(vectors[..., 0], vectors[..., 1])


def in_view(places: np.ndarray) -> np.ndarray:
    """Returns which of the places [h, w, 2] lie within an image of that size."""
    (height, width), x, y = places.shape[:2], places[..., 0], places[..., 1]
    return (x > 0) & (x < width) & (y > 0) & (y < height)


def _homography(first: Any, second: Any) -> np.ndarray:
    """Fits a homography [3, 3] to two frames' SIFT features. It is the identity if none fits."""
    if min(len(first[0]), len(second[0])) < MIN_FEATURES:
        return np.eye(3)
    nearest = cv2.BFMatcher().knnMatch(first[1], second[1], k=2)
    distinct = [best for best, other in nearest if best.distance < 0.8 * other.distance]
    if len(distinct) < MIN_FEATURES:
        return np.eye(3)
    before = np.array([first[0][x.queryIdx].pt for x in distinct]) + 0.5
    after = np.array([second[0][x.trainIdx].pt for x in distinct]) + 0.5
    homography, agrees = cv2.findHomography(before, after, cv2.RANSAC, 8.0)
    if homography is None or agrees.sum() < MIN_FEATURES or np.linalg.det(homography) < 0.05:
        return np.eye(3)
    return homography


def _search(source: np.ndarray, target: np.ndarray, homography: np.ndarray) -> np.ndarray:
    """Returns the places [h, w, 2] in one grey frame [H, W] of the pixels of another.

    DIS cannot follow a large turn, so the target is also searched after the homography has undone
    it. That would lose an object which the camera follows, so each pixel keeps its better match.
    """
    centres = pixel_centres(*source.shape)
    dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)

    def places_in(image: np.ndarray) -> np.ndarray:
        return shrink(centres + dis.calc(source, image, None))  # type: ignore[call-overload]

    plain = places_in(target) / SHRINK
    undone = cv2.perspectiveTransform(centres, homography)
    if length(undone - centres)[::8, ::8].mean() < FAR * SHRINK:
        return plain
    aligned = cv2.perspectiveTransform(places_in(sample(target, undone)), homography) / SHRINK
    return _better(source, target, aligned, plain)


def _chained(matches: Matches, first: int, middle: int, last: int) -> np.ndarray:
    """Returns the places [h, w, 2] of one frame's pixels in another, by way of a third."""
    halfway, onward = matches[first, middle].places, matches[middle, last].places
    return halfway + sample(onward - pixel_centres(*onward.shape[:2]), halfway)


def _better(
    source: np.ndarray, target: np.ndarray, usual: np.ndarray, other: np.ndarray
) -> np.ndarray:
    """Chooses between two guesses [h, w, 2] at a match, taking `other` where it clearly wins."""
    source, target = (shrink(x).astype(np.float32) for x in (source, target))

    def error(places: np.ndarray) -> np.ndarray:
        difference = sample(target, places) - source
        return blur(np.abs(difference - blur(difference, 6)), 3)  # Exposure may have changed.

    wins = (error(other) < 0.8 * error(usual)) & in_view(usual)
    return np.where(wins[..., None], other, usual)


def _trust(forward: np.ndarray, backward: np.ndarray) -> np.ndarray:
    """Returns how well [h, w] the matches lead back to where they began."""
    miss = length(sample(backward, forward) - pixel_centres(*forward.shape[:2]))
    return in_view(forward) / (1 + np.square(miss / ROUND_TRIP))
