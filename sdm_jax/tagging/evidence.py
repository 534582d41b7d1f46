"""Measures what tags are made of, from a model's tokens and from the matches behind them.

Axes: S transitions, N patches, D width. It needs only NumPy.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sdm_jax.layers import grid
from sdm_jax.tagging.tags import Measures, Tags, length, tags_of
from sdm_jax.video.bars import CAPTIONS

FOCAL_LENGTH = 0.85  # of a typical lens, in the picture's longer side
# A transition is readable if this fraction of the patches match, and agree on the camera's motion.
MIN_AGREEING = 0.055
MIN_READABLE = 1 / 3  # A shot is tagged if this fraction of its transitions are readable.
# A patch has structure if its tensor's trace is above the first, and a corner if both eigenvalues
# are above the second.
STRUCTURE, CORNER = 0.1, 0.02
MATCHED, UNMATCHED = 0.3, 0.5  # the most error of a match, and the least of a patch without one
# Something moves if the object readout's speed, with these allowances for the fractions of the
# picture that have changed and that move on their own, is above the first of PARALLAX plus the
# second times the root of the camera's speed, up to FASTEST.
CHANGED_SPEED, MOVERS_SPEED, PARALLAX, FASTEST = 0.3, 0.1, (0.005, 0.115), 0.5
# Noise and changing light cause false matches, so movers must also cover the first fraction of the
# picture, plus the second times what has changed and a fast camera's blur does not explain.
MIN_MOVERS = (0.012, 0.09)


class Evidence(NamedTuple):
    """What the matches say of one transition. Without matching, all but the first two are NaN.

    Attributes:
        is_readable: Whether its tokens mean anything.
        aspect: The picture's width over its height.
        affine: The background's displacement [6], as in `Measures`.
        changed: The fraction of the patches with structure that have no match.
        movers: The fraction of the patches that move against the background, with a neighbour.
    """

    is_readable: bool
    aspect: float
    affine: np.ndarray = np.full(6, np.nan)
    changed: float = math.nan
    movers: float = math.nan

    @classmethod
    def of(cls, primary: np.ndarray, matches: Any, aspect: float) -> "Evidence":
        """Compares a transition's `Matches`, if the model has any, with its primary token [D]."""
        if matches is None:
            return cls(True, aspect)
        displacement, error, (xx, xy, yy) = matches.displacement, matches.error, matches.structure.T
        place, field = grid.places(len(error)) - 0.5, _field(primary, len(error))
        gap, speed = displacement - field, np.median(length(field))
        textured = (xx + yy > STRUCTURE) & (np.abs(place - field) < 0.47).all(axis=1)
        matched = textured & (error < MATCHED)
        agrees = matched & (length(gap) < grid.TOLERANCE + speed / 10)

        outer = np.abs(place[:, 1]) > 0.5 - CAPTIONS
        stays = length(displacement) < 0.6 * length(field)
        corner = xx + yy - np.hypot(xx - yy, 2 * xy) > 2 * CORNER
        apart = matched & corner & ~(outer & stays) & (length(gap) > 0.003 + speed / 20)
        own, others = np.split(grid.neighbourhood(len(error)), [1])
        alike = apart[others] & (others != own) & (length(gap[others] - gap) < length(gap) / 2)
        movers = apart & alike.any(axis=0)
        changed = (textured & ~outer & (error > UNMATCHED)).sum() / (textured.sum() + 10)

        extent = _extent(aspect)
        affine = _robust_affine(
            ((place - displacement / 2) * extent)[agrees], (displacement * extent)[agrees]
        )
        is_readable = agrees.mean() >= MIN_AGREEING
        return cls(is_readable, aspect, affine, changed, movers.mean())

    @classmethod
    def mean(cls, steps: Sequence["Evidence"]) -> "Evidence":
        """Averages the evidence of a transition's steps, each of which must be readable."""
        readable, *others = zip(*steps, strict=True)
        return cls(all(readable), *(np.mean(x, axis=0) for x in others))


def read_tags(arrays: Mapping[str, np.ndarray], evidence: Sequence[Evidence], fps: float) -> Tags:
    """Tags a shot, or says `unknown` if too little of it is readable.

    Args:
        arrays: Its `primary` tokens, `steps`, and `camera` and `object` motion, as in `sdm embed`.
        evidence: That of each of its transitions.
        fps: The model's frame rate.
    """
    readable = arrays["steps"] > 0
    if not readable.any() or readable.mean() < MIN_READABLE:
        return Tags()
    _, aspect, affine, changed, movers = map(np.array, zip(*evidence, strict=True))
    affine, changed, movers = affine[readable], changed.mean(), movers[readable].mean()
    rate, extent = fps * arrays["steps"][readable, None], _extent(np.median(aspect))
    pose = fps * arrays["camera"][readable] * [1, 1, 1, *np.radians([1, 1, 1])]
    objects = fps * arrays["object"][readable, :2]
    has_matches = not np.isnan(affine).any()
    affine = rate * affine if has_matches else _from_pose(pose, extent)
    slopes = np.square(affine[:, [1, 2, 4, 5]]).sum(axis=1) / 12
    speed = np.sqrt(np.square(affine[:, [0, 3]] / extent).sum(axis=1) + slopes).mean()
    allowed = PARALLAX[0] + PARALLAX[1] * np.sqrt(min(speed, FASTEST))
    moving, parallax = length(objects).mean() / allowed, math.inf
    if has_matches:
        moving += (CHANGED_SPEED * changed + MOVERS_SPEED * movers) / allowed
        moving = min(moving, movers / (MIN_MOVERS[0] + MIN_MOVERS[1] * changed / (1 + 2 * speed)))
        # Over many transitions, parallax adds up and noise does not.
        inwards = np.sign(affine[:, 1] + affine[:, 5])[:, None]
        parallax = _parallax((inwards * rate * arrays["primary"][readable]).mean(axis=0), extent)
    return tags_of(Measures(affine, pose, objects, moving, extent, parallax), fps)


def pose_flows(points: np.ndarray) -> np.ndarray:
    """Returns the flow [N, 2, 6] that a unit of each of the camera's six motions causes.

    The points [N, 2] and their flow are in focal lengths, their depth is 1, and angles are radians.
    """
    (x, y), one = points.T, np.ones(len(points))
    across, down = [-one, 0 * x, x, -1 - x * x, x * y, y], [0 * x, -one, y, -x * y, 1 + y * y, -x]
    return np.array([across, down]).transpose(2, 0, 1)


def _robust_affine(places: np.ndarray, displacements: np.ndarray) -> np.ndarray:
    """Returns the affine motion [6] that most of the displacements [N, 2] follow."""
    if not len(places):
        return np.zeros(6)
    design, weights = np.insert(places, 0, 1, axis=1), np.ones((len(places), 1))
    for _ in range(4):
        normal = (weights * design).T @ design + 1e-3 * np.eye(3)
        affine = np.linalg.solve(normal, (weights * design).T @ displacements)
        errors = length(displacements - design @ affine)[:, None]
        weights = 1 / (1 + np.square(errors / (2 * np.median(errors) + 1e-4)))
    return affine.T.ravel()


def _parallax(primary: np.ndarray, extent: np.ndarray, patches: int = 256) -> float:
    """Returns the typical length of what no rotation and zoom explain in a token's field."""
    x, y = ((grid.places(patches) - 0.5) * extent).T
    one, field = np.ones(patches), (_field(primary, patches) * extent).T.ravel()
    design = np.block(
        [[one, 0 * x], [0 * x, one], [x, y], [y, -x], [x * x, x * y], [x * y, y * y]]
    ).T
    left = field - design @ np.linalg.lstsq(design, field)[0]
    return float(np.median(np.hypot(*left.reshape(2, -1))))


def _from_pose(pose: np.ndarray, extent: np.ndarray) -> np.ndarray:
    """Returns the affine motion [S, 6] that the camera's own [S, 6] gives a scene 1 away."""
    right, down, forward, yaw, pitch, roll = pose.T
    focal = FOCAL_LENGTH * extent.max()
    return np.stack(
        [-focal * (yaw + right), forward, roll, focal * (pitch - down), -roll, forward], 1
    )


def _field(primary: np.ndarray, patches: int) -> np.ndarray:
    """Returns the displacements [N, 2] that a matching model's primary token [D] stands for."""
    return _basis(patches, len(primary) // 2) @ primary.reshape(2, -1).T


@functools.cache
def _basis(patches: int, count: int) -> np.ndarray:
    return grid.UNIT * grid.polynomials(patches, count)


def _extent(aspect: float) -> np.ndarray:
    """Returns the width and the height of a picture whose area is 1."""
    return np.sqrt([aspect, 1 / aspect])
