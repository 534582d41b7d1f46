"""Adjusts cameras, one focal length and the depth of points, to reproject points onto matches.

This is bundle adjustment by Levenberg-Marquardt. Each point belongs to one frame, and its only
unknown is its disparity, or inverse depth. Places are in the scene's pixels, from its centre.

Axes: T frames, J neighbours of a frame, M points in a frame.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

# A match's weight is halved at this reprojection error. It starts wide, so that a poor start still
# moves, and narrows, so that moving objects and false matches drop out.
TOLERANCES = (2.0, 1.0, 0.5, 0.5, *[0.25] * 12)
# Each prior's weight is the square of the error, in pixels at every point, that costs as much as
# one unit of it.
FOCAL_PRIOR = 0.15**2  # on the logarithm of the focal length
FLAT_PRIOR = 0.03**2  # on a disparity's difference from its frame's median, over that median
TRIPOD_PRIOR = 300.0**2  # on a step that shows no parallax, in median depths
SWAY_PRIOR = 10.0**2  # on a step whose parallax may be only the faults of the camera
FARTHEST, NEAREST = 0.001, 6.0  # A disparity stays within these multiples of its frame's median.
SETTLED = 1e-3  # The search ends once the cost falls by less than this fraction.


class Tracks(NamedTuple):
    """The points of each frame, and their matches in its neighbours."""

    points: np.ndarray  # [T, M, 2]
    neighbours: np.ndarray  # int [T, J]
    matches: np.ndarray  # [T, J, M, 2]
    weights: np.ndarray  # [T, J, M], which are 0 for a neighbour that does not exist


class Bundle(NamedTuple):
    """The unknowns. Cameras are camera-to-world."""

    rotations: np.ndarray  # [T, 3, 3]
    centres: np.ndarray  # [T, 3]
    focal: float  # in pixels
    disparity: np.ndarray  # [T, M]
    flat: tuple[int, ...] = ()  # the frames whose parallax is not trusted, which keep one depth

    @property
    def levels(self) -> np.ndarray:
        """The median disparity of each frame, [T]."""
        return np.median(self.disparity, axis=1)

    def relative(
        self, source: np.ndarray | int, target: np.ndarray | int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rotation [..., 3, 3] and shift [..., 3] between two cameras' axes."""
        inverse = self.rotations[target].mT
        shift = np.matvec(inverse, self.centres[source] - self.centres[target])
        return inverse @ self.rotations[source], shift


def rays(places: np.ndarray, focal: float) -> np.ndarray:
    """Returns the directions [..., 3] of places [..., 2], each with a z of 1."""
    return np.concatenate([places / focal, np.ones_like(places[..., :1])], axis=-1)


def adjust(
    start: Bundle, tracks: Tracks, tripod: np.ndarray, swaying: np.ndarray | bool = False
) -> Bundle:
    """Returns the bundle near `start` that best explains the tracks.

    `tripod` [T - 1] marks the steps in which the camera may only turn, and `swaying` those in which
    it hardly travels. The first camera stays put.
    """
    bundle, damping = start, 1e-4
    step_priors = np.where(tripod, TRIPOD_PRIOR, SWAY_PRIOR * swaying)
    for tolerance in TOLERANCES:
        problem = _Problem(tracks, step_priors, start.focal, tolerance)
        before, system = problem.cost(bundle), problem.linearise(bundle)
        for _ in range(5):
            trial = system.step(bundle, damping)
            if (after := problem.cost(trial)) < before:
                bundle, damping = trial, damping / 5
                break
            damping *= 10
        if tolerance == TOLERANCES[-1] and after > (1 - SETTLED) * before:
            break
    return bundle


def misses(bundle: Bundle, tracks: Tracks) -> np.ndarray:
    """Returns the reprojection errors [T, J, M], in pixels."""
    return np.linalg.norm(bundle.focal * _project(bundle, tracks)[0] - tracks.matches, axis=-1)


class _System(NamedTuple):
    """Gauss-Newton's equations. Camera unknowns are a turn and a step each, then the log focal."""

    cameras: np.ndarray  # [6 T + 1, 6 T + 1]: the Hessian's block for the cameras
    camera_gradient: np.ndarray  # [6 T + 1]
    points: np.ndarray  # [T, M]: its diagonal for the disparities
    point_gradient: np.ndarray  # [T, M]
    coupling: np.ndarray  # [T, M, 13 J]: its block between the two, for the `columns`
    columns: np.ndarray  # int [T, 13 J]: the camera unknowns that each frame's points touch

    def step(self, bundle: Bundle, damping: float) -> Bundle:
        """Solves for the cameras by the Schur complement, then for the points, and moves both."""
        points, columns = self.points * (1 + damping) + 1e-9, self.columns
        scaled = self.coupling / points[..., None]
        hessian = self.cameras + np.diag(damping * np.diag(self.cameras) + 1e-3)
        gradient = self.camera_gradient.copy()
        np.subtract.at(hessian, (columns[..., None], columns[:, None]), scaled.mT @ self.coupling)
        np.subtract.at(gradient, columns, np.vecmat(self.point_gradient, scaled))
        change = np.concatenate([np.zeros(6), -np.linalg.solve(hessian[6:, 6:], gradient[6:])])
        disparity = (
            bundle.disparity - self.point_gradient / points - np.matvec(scaled, change[columns])
        )
        turns, steps = np.split(change[:-1].reshape(-1, 6), 2, axis=1)
        levels = bundle.levels[:, None]
        return Bundle(
            bundle.rotations @ Rotation.from_rotvec(turns).as_matrix(),
            bundle.centres + np.matvec(bundle.rotations, steps),
            bundle.focal * np.exp(change[-1].clip(-0.3, 0.3)),
            disparity.clip(FARTHEST * levels, NEAREST * levels),
            bundle.flat,
        )


class _Problem(NamedTuple):
    """The cost: Cauchy's loss of every reprojection error, and the three priors."""

    tracks: Tracks
    step_priors: np.ndarray  # [T - 1]
    usual_focal: float
    tolerance: float

    def cost(self, bundle: Bundle) -> float:
        errors = np.square(bundle.focal * _project(bundle, self.tracks)[0] - self.tracks.matches)
        robust = self.tolerance**2 * np.log1p((errors[..., 0] + errors[..., 1]) / self.tolerance**2)
        count = bundle.disparity.shape[1]
        steps = np.diff(bundle.centres, axis=0) * bundle.levels[1:, None]
        return (
            (self.tracks.weights * robust).sum()
            + FOCAL_PRIOR * bundle.disparity.size * np.log(bundle.focal / self.usual_focal) ** 2
            + FLAT_PRIOR * np.square(bundle.disparity / bundle.levels[:, None] - 1).sum()
            + count * self.step_priors @ np.square(steps).sum(axis=1)
        )

    def linearise(self, bundle: Bundle) -> _System:
        frames, neighbours, count = self.tracks.weights.shape
        errors, by_camera, by_point = _derivatives(bundle, self.tracks)
        weights = self.tracks.weights / (1 + np.square(errors).sum(axis=2) / self.tolerance**2)
        weighted = by_camera * weights[:, :, None, None]
        by_point[list(bundle.flat)] = 0  # Their disparities then stay as they are.

        # Each pair of frames touches 13 unknowns: the source's 6, the target's 6, and the focal.
        pairs = np.broadcast_arrays(np.arange(frames)[:, None], self.tracks.neighbours)
        own, others = (6 * x[..., None] + np.arange(6) for x in pairs)
        columns = np.concatenate([own, others, np.full((frames, neighbours, 1), 6 * frames)], -1)
        hessian, gradient = np.zeros((6 * frames + 1,) * 2), np.zeros(6 * frames + 1)
        flat = weighted.reshape(frames, neighbours, 13, -1)
        blocks = flat @ by_camera.reshape(flat.shape).mT
        np.add.at(hessian, (columns[..., None], columns[:, :, None]), blocks)
        np.add.at(gradient, columns, np.matvec(flat, errors.reshape(frames, neighbours, -1)))
        coupling = (weighted * by_point[:, :, None]).sum(axis=3).reshape(frames, -1, count).mT

        hessian[-1, -1] += FOCAL_PRIOR * frames * count
        gradient[-1] += FOCAL_PRIOR * frames * count * np.log(bundle.focal / self.usual_focal)
        levels = bundle.levels[:, None]
        for t in np.flatnonzero(self.step_priors):
            where = np.r_[6 * t + 3 : 6 * t + 6, 6 * t + 9 : 6 * t + 12]
            jacobian = np.hstack([-bundle.rotations[t], bundle.rotations[t + 1]])
            weighted = self.step_priors[t] * count * levels[t + 1] ** 2 * jacobian
            hessian[np.ix_(where, where)] += jacobian.T @ weighted
            gradient[where] += (bundle.centres[t + 1] - bundle.centres[t]) @ weighted
        flatness, pull = FLAT_PRIOR / levels**2, weights[:, :, None] * by_point
        return _System(
            hessian,
            gradient,
            (pull * by_point).sum(axis=(1, 2)) + flatness,
            (pull * errors).sum(axis=(1, 2)) + flatness * (bundle.disparity - levels),
            coupling,
            columns.reshape(frames, -1),
        )


def _project(bundle: Bundle, tracks: Tracks) -> tuple[np.ndarray, np.ndarray]:
    """Returns the points on their neighbours' image planes [T, J, M, 2], and depth ratios."""
    rotation, shift = bundle.relative(np.arange(len(tracks.points))[:, None], tracks.neighbours)
    seen = rays(tracks.points, bundle.focal)[:, None] @ rotation.mT
    seen += bundle.disparity[:, None, :, None] * shift[:, :, None]
    depth = seen[..., 2].clip(0.05)
    return seen[..., :2] / depth[..., None], depth


def _derivatives(bundle: Bundle, tracks: Tracks) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the reprojection errors [T, J, 2, M] and their derivatives.

    Those are by the source's turn and step, the target's, and the log focal length,
    [T, J, 13, 2, M], and by the disparity, [T, J, 2, M].
    """
    rotation, shift = bundle.relative(np.arange(len(tracks.points))[:, None], tracks.neighbours)
    plane, depth = _project(bundle, tracks)
    plane, scale = plane.mT, bundle.focal / depth[:, :, None]
    x, y = plane[:, :, :1], plane[:, :, 1:]

    def image_motion(vector: np.ndarray) -> np.ndarray:
        """Returns how far [T, J, 2, M] points move when moved by [T, J, 3] in the target's axes."""
        return scale * (vector[..., :2, None] - plane * vector[..., 2:, None])

    # These are the motions for a unit along each axis of the source camera, and then of the target.
    a, b, c = (image_motion(rotation[..., axis]) for axis in range(3))
    d, e, f = (image_motion(axis) for axis in np.eye(3))
    u, v = (tracks.points[:, None, None, :, axis] / bundle.focal for axis in range(2))
    disparity, z = bundle.disparity[:, None, None], depth[:, :, None]
    by_camera = [
        *(v * c - b, a - u * c, u * b - v * a),
        *(disparity * a, disparity * b, disparity * c),
        *(z * (e - y * f), z * (x * f - d), z * (y * d - x * e)),
        *(-disparity * d, -disparity * e, -disparity * f),
        bundle.focal * plane - u * a - v * b,
    ]
    return bundle.focal * plane - tracks.matches.mT, np.stack(by_camera, 2), image_motion(shift)
