"""The readers of motion that are scored: a model, and the baselines that it must beat.

A reader takes uint8 frames [T, H, W, 3], and returns the motion of the "camera" [T - 1, 6] and of
the "object" [T - 1, 2 or 3].
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from sdm_jax.evaluation.footage.scores import Motion
from sdm_jax.layers.grid import places
from sdm_jax.sdm.readout import PROBED_TOKENS
from sdm_jax.sdm.trained import Encoder
from sdm_jax.tagging.evidence import FOCAL_LENGTH, pose_flows
from sdm_jax.video.images import resize

OUTLIERS = 0.1  # This fraction of the frame, which fits the background worst, counts as the object.
FLOW_SPACING = 10  # A dense flow is sampled at points this many pixels apart.

Points = np.ndarray  # float32 [N, 2], in pixels
Reader = Callable[[np.ndarray], Motion]


def model_reader(model: Encoder) -> Reader:
    """Returns a reader that uses the model's readouts. A motion without a readout reads as zero."""

    def read(frames: np.ndarray) -> Motion:
        tokens = model.encode(frames)
        motion = no_motion(frames)
        for subject, readout in model.probes.items():
            motion[subject] = readout(getattr(tokens, PROBED_TOKENS[subject]))
        return motion

    return read


def no_motion(frames: np.ndarray) -> Motion:
    """Reads every transition as still, which is the simplest baseline."""
    return dict(camera=np.zeros((len(frames) - 1, 6)), object=np.zeros((len(frames) - 1, 2)))


def untrained_matching(model: Encoder) -> Reader:
    """Returns a baseline reader that takes a matching model's matches, and nothing that it learned.

    It explains the matches by one small rigid motion of the camera in front of a flat scene.
    """

    def read(frames: np.ndarray) -> Motion:
        height, width = frames.shape[1:3]
        extent = np.array([width, height]) / max(width, height) / FOCAL_LENGTH
        items = ((None, x, False) for x in resize(frames, model.config.features.image_size))
        fits = [
            _rigid_fit((places(len(x.error)) - 0.5) * extent, x.displacement * extent, x.error)
            for _, _, x in itertools.islice(model.transitions(items), 1, None)
            if x
        ]
        cameras, objects = zip(*fits, strict=True)
        return dict(camera=np.array(cameras), object=np.array(objects))

    return read


def _rigid_fit(
    positions: np.ndarray, flow: np.ndarray, error: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Fits the camera's motion [6] to a flow, and takes the object's [2] from what is left.

    The patches' positions [N, 2] and their flow [N, 2] are in focal lengths. A patch counts for
    less the larger its matching error [N] is.
    """
    jacobian = pose_flows(positions - flow / 2)
    confidence = weights = 0.05 / (error + 0.05)
    for scale in (0.08, 0.04, 0.02, 0.01, 0.01):
        normal = np.einsum("n,nai,naj->ij", weights, jacobian, jacobian) + 1e-6 * np.eye(6)
        motion = np.linalg.solve(normal, np.einsum("n,nai,na->i", weights, jacobian, flow))
        residual = flow - jacobian @ motion
        weights = confidence / (1 + np.square(residual / scale).sum(axis=1))
    camera_motion = np.concatenate([motion[:3], np.degrees(motion[3:])])
    return camera_motion, _mean_of_outliers(residual * confidence[:, None])


def optical_flow(frames: np.ndarray) -> Motion:
    """Reads motion from OpenCV's DIS optical flow, as a classical baseline.

    The camera's motion comes from an essential matrix. The object's is the flow that a homography
    leaves unexplained.
    """
    height, width = frames.shape[1:3]
    motion, focal = no_motion(frames), FOCAL_LENGTH * max(height, width)
    if min(height, width) < 4 * FLOW_SPACING:  # There would be too few points to fit.
        return motion
    camera_matrix = np.array([[focal, 0, width / 2], [0, focal, height / 2], [0, 0, 1]])
    for t, (before, after) in enumerate(sampled_flow(frames, FLOW_SPACING)):
        homography, _ = cv2.findHomography(before, after, cv2.RANSAC, ransacReprojThreshold=2.0)
        if homography is not None:
            explained = cv2.perspectiveTransform(before[None], homography)[0]
            motion["object"][t] = _mean_of_outliers(after - explained) / width
        if np.median(np.hypot(*(after - before).T)) >= 0.5:  # Less counts as a fixed camera.
            motion["camera"][t] = _relative_pose(before, after, camera_matrix)
    return motion


def sampled_flow(frames: Iterable[np.ndarray], spacing: int) -> Iterator[tuple[Points, Points]]:
    """Yields points `spacing` pixels apart in each frame, and where DIS flow takes them next."""
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    for pair in itertools.pairwise(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames):
        rows, columns = np.indices(pair[0].shape)[:, 4::spacing, 4::spacing].reshape(2, -1)
        before = np.column_stack([columns, rows]).astype(np.float32)
        flow = estimator.calc(*pair, None)  # type: ignore[call-overload]
        yield before, before + flow[rows, columns]


def _relative_pose(before: np.ndarray, after: np.ndarray, camera_matrix: np.ndarray) -> np.ndarray:
    """Estimates the camera's motion [6] from matching pixels [N, 2], with a unit translation."""
    points = (before, after, camera_matrix)
    essential, mask = cv2.findEssentialMat(*points, method=cv2.USAC_MAGSAC, threshold=0.7)
    if essential is None:
        return np.zeros(6)
    # By default it ignores points beyond 50 baselines, which in video are most of them.
    pose = cv2.recoverPose(essential[:3], *points, distanceThresh=1e5, mask=mask)
    rotation, translation = pose[1:3]
    camera_rotation = Rotation.from_matrix(rotation).inv()  # OpenCV gives the scene's motion.
    direction = -camera_rotation.apply(translation.ravel())
    return np.concatenate([direction, camera_rotation.as_euler("YXZ", degrees=True)])


def _mean_of_outliers(residuals: np.ndarray) -> np.ndarray:
    """Returns the mean [2] of the longest fraction OUTLIERS of the residuals [N, 2]."""
    lengths = np.hypot(*residuals.T)
    return residuals[lengths >= np.quantile(lengths, 1 - OUTLIERS)].mean(axis=0)
