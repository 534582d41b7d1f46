"""Finds a clip's cameras from its matches: first pair by pair, and then all together.

Places are in the scene's pixels, from its centre. Axes: T frames, J neighbours of a frame, M points
in a frame, h and w pixels.
"""

import itertools
import math

import cv2
import numpy as np
import scipy.optimize

from sdm_jax.scr4tch.geometry import pixel_centres
from sdm_jax.scr4tch.matching import bundle
from sdm_jax.scr4tch.matching.bundle import Bundle, Tracks, rays
from sdm_jax.scr4tch.matching.flow import Matches, blur, length, sample

USUAL_FOCAL = 0.85  # The search starts from this focal length, in units of the longer side.
FOCALS = (0.35, 5.0)  # A camera that only turns has its focal length sought in this range.
CELL = 7  # Each square of this many pixels gives one point, or of fewer in a small image.
GAPS = (1, -1, 2, -2)  # A frame's neighbours are this many frames after it.
NEXT, PREVIOUS = GAPS.index(1), GAPS.index(-1)
CORNER = 2e-4  # A point counts half if its corner score is this.
PARALLAX = 0.1  # A camera only turned, if a turn puts half the points within this many pixels.
SWIFT = 10.0  # That doubles as the picture's motion grows to this many pixels.
TURNING = 2.0  # A step shows the lens only if the picture moves by this many pixels.
# Parallax is beyond doubt at this many pixels in a step, or at this share of the usual motion.
SWAY, SWAY_SHARE = 2.0, 0.1
ALIKE = 0.5  # A match counts only if its surroundings correlate by more than this.
INLIER = 0.3  # A match agrees with an essential matrix if it is within this many pixels.
MIN_POINTS, TRUSTED = 12, 0.05  # A step needs this many points with at least this weight.


def find(
    images: np.ndarray, matches: Matches, focal: float | None = None
) -> tuple[Bundle, np.ndarray]:
    """Finds the cameras of images [T, h, w, 3], near a likely `focal` length in pixels.

    Returns:
        The cameras, in the axes of the first, and which steps [T - 1] are lost. A lost step has
        too few matches, and the camera stands still in it.
    """
    tracks, focal = tracks_of(images, matches), focal or USUAL_FOCAL * max(images.shape[1:3])
    tracks.weights[(tracks.weights > TRUSTED).sum(axis=-1) < MIN_POINTS] = 0
    lost = tracks.weights[:-1, NEXT].sum(axis=1) == 0
    pieces = np.cumsum([0, *lost])
    tracks.weights[pieces[tracks.neighbours] != pieces[:, None]] = 0
    focal = _lens(tracks, np.flatnonzero(~lost), focal, max(images.shape[1:3]))
    parallax = np.array([0 if x else _parallax(tracks, t, focal) for t, x in enumerate(lost)])
    tripod = parallax < (2 if np.median(parallax) < 1 else 1)  # A tripod has noisy steps too.
    adjusted = bundle.adjust(_chain(tracks, focal, tripod, lost), tracks, tripod)
    if (swaying := _swaying(tracks, adjusted, ~tripod)).any():
        start = _chain(tracks, focal, tripod | swaying, lost)
        held = np.r_[True, tripod | swaying, True]
        flat = np.flatnonzero(held[:-1] & held[1:])
        start.disparity[flat] = start.levels[flat, None]
        adjusted = bundle.adjust(start._replace(flat=tuple(flat)), tracks, tripod, swaying)
    return _held(adjusted, tripod, lost), lost


def tracks_of(images: np.ndarray, matches: Matches) -> Tracks:
    """Picks the best corner in each cell of each image, and looks up its matches."""
    count, height, width, _ = images.shape
    cell, middle = min(CELL, math.isqrt(height * width) // 12), np.array([width, height]) / 2
    pixels = np.arange(height * width).reshape(height, width)[
        : height - height % cell, : width - width % cell
    ]
    cells = pixels.reshape(height // cell, cell, -1, cell).swapaxes(1, 2).reshape(-1, cell**2)
    neighbours = (np.arange(count)[:, None] + GAPS).clip(0, count - 1)
    points = np.zeros((count, len(cells), 2))
    weights = np.zeros((count, len(GAPS), len(cells)))
    found = np.zeros((*weights.shape, 2))
    greys = images.mean(axis=-1)
    for t, grey in enumerate(greys):
        corners = cv2.cornerMinEigenVal(grey, 5).ravel().clip(0)
        best = cells[np.arange(len(cells)), corners[cells].argmax(axis=1)]
        points[t] = pixel_centres(height, width).reshape(-1, 2)[best] - middle
        strength = corners[best] / (corners[best] + CORNER)
        for j, gap in enumerate(GAPS):
            if match := matches.get((t, t + gap)):
                alike = _likeness(grey, sample(greys[t + gap], match.places))
                found[t, j] = match.places.reshape(-1, 2)[best] - middle
                weights[t, j] = strength * (match.trust**2 * alike).ravel()[best]
    return Tracks(points, neighbours, found, weights)


def triangulate(
    turned: np.ndarray, shift: np.ndarray, seen: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the numerator and denominator [...] of each point's least-squares disparity.

    Args:
        turned: The points' rays [..., 3], turned into the axes of another camera.
        shift: Where their own camera is in those axes, [3].
        seen: Where the other camera sees them on its image plane, [..., 2] or more.
    """
    x, y = seen[..., 0], seen[..., 1]
    right, down = shift[0] - x * shift[2], shift[1] - y * shift[2]
    gap_right, gap_down = x * turned[..., 2] - turned[..., 0], y * turned[..., 2] - turned[..., 1]
    return gap_right * right + gap_down * down, right * right + down * down


def _likeness(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compares two grey images around each pixel, [h, w]. It is 0 up to a correlation of ALIKE.

    The flow into a blank or an unrelated frame can be smooth enough to pass for a match.
    """
    a, b = (x - blur(x, 2) for x in (first, second))
    correlation = blur(a * b, 3) / np.sqrt(blur(a * a, 3) * blur(b * b, 3) + 1e-12)
    return np.clip(2 * (correlation - ALIKE) / (1 - ALIKE), 0, 1)


def _lens(tracks: Tracks, steps: np.ndarray, usual: float, side: int) -> float:
    """Returns the focal length with which turns alone explain most `steps`, or else `usual`.

    With a wrong lens, a pan looks like travel past a wall, and bundle adjustment stays there.
    """
    moving = [t for t in steps if _motion(tracks, *_pair(tracks, t)) > TURNING]
    if not (moving := moving[:: 1 + len(moving) // 12]):
        return usual

    def errors(log_focal: float) -> np.ndarray:
        return np.array([_parallax(tracks, t, math.exp(log_focal)) for t in moving])

    def cost(log_focal: float) -> float:
        return np.log(errors(log_focal) + 0.1).mean() + 0.1 * (log_focal - math.log(usual)) ** 2

    bounds = np.log(side * np.array(FOCALS))
    best = scipy.optimize.minimize_scalar(cost, bounds=bounds, options=dict(xatol=0.01)).x
    return math.exp(best) if np.median(errors(best)) < 1 else usual


def _parallax(tracks: Tracks, t: int, focal: float) -> float:
    """Returns the median error of a camera that only turns after frame t, where 1 is noise.

    Without this test, a fixed camera is explained as one that circles a flat background, and what
    moves as static and near.
    """
    pair = _pair(tracks, t)
    noise = PARALLAX * (1 + min(_motion(tracks, *pair) / SWIFT, 1))
    return _turn(tracks, *pair, focal)[1] / noise


def _swaying(tracks: Tracks, found: Bundle, travels: np.ndarray) -> np.ndarray:
    """Marks the steps [T - 1] in which a camera that was `found` to travel mostly stays in place.

    In a hand-held pan, a rolling shutter and a lens's distortion leave a little of the motion
    unexplained by turns. Travel explains a part of that, with a false depth, but never all.
    """
    misses, rows = bundle.misses(found, tracks), np.zeros((len(travels), 3))
    for t in np.flatnonzero(travels).tolist():
        pair = _pair(tracks, t)
        _, turn = _turn(tracks, *pair, found.focal)
        rows[t] = turn, _median(misses[pair], tracks.weights[pair]), _motion(tracks, *pair)
    turn, travel, motion = np.median(rows[travels], axis=0) if travels.any() else np.zeros(3)
    doubtful = turn < min(SWAY / 2, SWAY_SHARE * motion) and travel > 1.5 * PARALLAX
    return travels & (rows[:, 0] < SWAY) & doubtful


def _pair(tracks: Tracks, t: int) -> tuple[int, int]:
    """Returns a frame and a neighbour that span step t and, to show a slow camera, one more."""
    pairs = (t, GAPS.index(2)), (t + 1, GAPS.index(-2)), (t, NEXT)
    return next(x for x in pairs if tracks.weights[x].any())


def _motion(tracks: Tracks, t: int, j: int) -> float:
    """Returns how many pixels the median point of frame t moves on its way to neighbour j."""
    return _median(length(tracks.matches[t, j] - tracks.points[t]), tracks.weights[t, j])


def _held(found: Bundle, tripod: np.ndarray, lost: np.ndarray) -> Bundle:
    """Makes the steps [T - 1] on a tripod exactly 0, and the turns of the lost ones too."""
    turns, steps = found.relative(np.arange(1, len(lost) + 1), np.arange(len(lost)))
    turns[lost], steps[tripod] = np.eye(3), 0
    rotations = np.array(list(itertools.accumulate(turns, np.matmul, initial=np.eye(3))))
    centres = np.cumsum([np.zeros(3), *np.matvec(rotations[:-1], steps)], axis=0)
    return found._replace(rotations=rotations, centres=centres)


def _chain(tracks: Tracks, focal: float, tripod: np.ndarray, lost: np.ndarray) -> Bundle:
    """Chains the poses of adjacent frames, with each step scaled to the depth found before it."""
    count, _, points = tracks.weights.shape
    chain = Bundle(
        np.tile(np.eye(3), (count, 1, 1)), np.zeros((count, 3)), focal, np.ones((count, points))
    )

    def disparity_terms(t: int, j: int, rotation: np.ndarray, shift: np.ndarray) -> np.ndarray:
        turned = rays(tracks.points[t], focal) @ rotation.T
        return tracks.weights[t, j] * triangulate(turned, shift, tracks.matches[t, j] / focal)

    for t in range(count - 1):
        level = _median(chain.disparity[t], tracks.weights[t, NEXT])
        rotation, shift = np.eye(3) if lost[t] else _turn(tracks, t, NEXT, focal)[0], np.zeros(3)
        if not tripod[t] and (pose := _turn_and_step(tracks, t, focal)):
            rotation, direction = pose
            slope, information = disparity_terms(t, NEXT, rotation, direction)
            length = np.clip(_median(slope / (information + 1e-12), information), 1e-3, 1)
            shift = direction * length / level
        chain.rotations[t + 1] = chain.rotations[t] @ rotation.T
        chain.centres[t + 1] = chain.centres[t] - chain.rotations[t + 1] @ shift
        slope, information = disparity_terms(t + 1, PREVIOUS, *chain.relative(t + 1, t))
        doubt = (INLIER / focal / level) ** 2
        disparity = (slope + doubt * level) / (information + doubt)
        chain.disparity[t + 1] = disparity.clip(0.05 * level, bundle.NEAREST * level)
    return chain


def _turn(tracks: Tracks, t: int, j: int, focal: float) -> tuple[np.ndarray, float]:
    """Fits the rotation [3, 3] from frame t to its neighbour j, and gives its median error."""
    before, after = (rays(x, focal) for x in (tracks.points[t], tracks.matches[t, j]))
    before, after = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (before, after))
    weights = tracks.weights[t, j]
    agreement = weights
    for tolerance in (4, 2, 1, 0.5, 0.25, 0.12, 0.12):
        left, _, right = np.linalg.svd((agreement * after.T) @ before)
        rotation = left * [1, 1, np.linalg.det(left @ right)] @ right
        errors = focal * np.linalg.norm(before @ rotation.T - after, axis=1)
        agreement = weights / (1 + np.square(errors / tolerance))
    return rotation, _median(errors, weights)


def _turn_and_step(tracks: Tracks, t: int, focal: float) -> tuple[np.ndarray, np.ndarray] | None:
    """Fits an essential matrix to the step after frame t, for its rotation and its unit shift."""
    weights = tracks.weights[t, NEXT]
    best = np.argsort(-weights)[: max((weights > 0.2).sum(), MIN_POINTS)]
    points = tracks.points[t, best] / focal, tracks.matches[t, NEXT, best] / focal, np.eye(3)
    essential, agrees = cv2.findEssentialMat(*points, cv2.USAC_MAGSAC, 0.999, INLIER / focal)
    if essential is None:
        return None
    # By default it ignores points beyond 50 steps, which in video are most of them.
    _, rotation, shift, *_ = cv2.recoverPose(
        essential[:3], *points, distanceThresh=1e5, mask=agrees
    )
    return rotation, shift[:, 0]


def _median(values: np.ndarray, weights: np.ndarray) -> float:
    return float(np.quantile(values, 0.5, weights=weights + 1e-9, method="inverted_cdf"))
