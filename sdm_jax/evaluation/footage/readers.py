"""What is scored: a model, and the baselines that it must beat.

Each reader takes uint8 frames [T, H, W, 3] to the "camera" [T - 1, 6] and "object" [T - 1, 2 or 3].
"""

import functools
import itertools
from collections.abc import Callable

import jax
import numpy as np
from scipy.spatial.transform import Rotation

from sdm_jax.backbones.backbone import CHUNK
from sdm_jax.data.images import resize
from sdm_jax.evaluation.footage.scores import Motion
from sdm_jax.sdm.matching.grid import places
from sdm_jax.sdm.matching.matches import match_pair
from sdm_jax.sdm.readout import PROBED_TOKENS
from sdm_jax.sdm.trained import Encoder

FOCAL_LENGTH = 0.85  # that the baselines assume, in longer sides of the frame
OUTLIERS = 0.1  # The share of the frame that fits the background worst counts as the object.
FLOW_SPACING = 10  # pixels between the points that are kept of a dense flow

Reader = Callable[[np.ndarray], Motion]


def of_model(model: Encoder) -> Reader:
    def read(frames: np.ndarray) -> Motion:
        tokens = model.encode(frames)
        return {of: x(getattr(tokens, PROBED_TOKENS[of])) for of, x in model.probes.items()}

    return lambda frames: no_motion(frames) | read(frames)


def no_motion(frames: np.ndarray) -> Motion:
    return dict(camera=np.zeros((len(frames) - 1, 6)), object=np.zeros((len(frames) - 1, 2)))


def untrained_matching(model: Encoder) -> Reader:
    """Matches on a model's features, explained by one small rigid motion before a flat scene."""
    match = jax.jit(functools.partial(match_pair, cells=model.backbone.vit.brightness))

    def read(frames: np.ndarray) -> Motion:
        height, width = frames.shape[1:3]
        size = model.config.features.image_size
        chunks = (frames[start : start + CHUNK] for start in range(0, len(frames), CHUNK))
        features = (x for chunk in chunks for x in model.backbone(resize(chunk, size)))
        maps = (model.projection(x) if model.projection else x for x in features)
        sides, rows = np.array([width, height]) / max(width, height) / FOCAL_LENGTH, []
        for source, target in itertools.pairwise(maps):
            displacement, error, *_ = jax.device_get(match(source, target))
            rows.append(_rigid_fit((places(len(error)) - 0.5) * sides, displacement * sides, error))
        return dict(zip(("camera", "object"), map(np.array, zip(*rows, strict=True)), strict=True))

    return read


def _rigid_fit(
    place: np.ndarray, flow: np.ndarray, error: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The camera's motion [6] and the object's [2], from two [N, 2] in focal lengths."""
    (x, y), one = (place - flow / 2).T, np.ones(len(place))
    # The flow that a unit of each of the camera's six motions causes, at a depth of 1.
    effects = np.array(
        [[-one, 0 * x, x, -1 - x * x, x * y, y], [0 * x, -one, y, -x * y, 1 + y * y, -x]]
    ).transpose(2, 0, 1)
    trust = weights = 0.05 / (error + 0.05)
    for scale in (0.08, 0.04, 0.02, 0.01, 0.01):
        normal = np.einsum("n,nai,naj->ij", weights, effects, effects) + 1e-6 * np.eye(6)
        motion = np.linalg.solve(normal, np.einsum("n,nai,na->i", weights, effects, flow))
        left = flow - effects @ motion
        weights = trust / (1 + np.square(left / scale).sum(axis=1))
    return np.concatenate([motion[:3], np.degrees(motion[3:])]), _worst(left * trust[:, None])


def optical_flow(frames: np.ndarray) -> Motion:
    """OpenCV's DIS flow. The camera is from an essential matrix, and the object is the flow that a
    homography leaves unexplained.
    """
    import cv2

    height, width = frames.shape[1:3]
    motion, focal = no_motion(frames), FOCAL_LENGTH * max(height, width)
    if min(height, width) < 4 * FLOW_SPACING:  # too few points to fit
        return motion
    camera_matrix = np.array([[focal, 0, width / 2], [0, focal, height / 2], [0, 0, 1]])
    rows, columns = np.indices((height, width))[:, 4::FLOW_SPACING, 4::FLOW_SPACING].reshape(2, -1)
    before = np.column_stack([columns, rows]).astype(np.float32)
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    greys = (cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames)
    for t, pair in enumerate(itertools.pairwise(greys)):
        flow = estimator.calc(*pair, None)[rows, columns]  # type: ignore[call-overload]
        after = before + flow
        homography, _ = cv2.findHomography(before, after, cv2.RANSAC, ransacReprojThreshold=2.0)
        if homography is not None:
            carried = cv2.perspectiveTransform(before[None], homography)[0]
            motion["object"][t] = _worst(after - carried) / width
        if np.median(np.hypot(*flow.T)) >= 0.5:  # pixels; less counts as a fixed camera
            motion["camera"][t] = _relative_pose(before, after, camera_matrix)
    return motion


def _relative_pose(before: np.ndarray, after: np.ndarray, camera_matrix: np.ndarray) -> np.ndarray:
    """[6], with a step of length 1, from matching pixels [N, 2]."""
    import cv2

    points = (before, after, camera_matrix)
    essential, mask = cv2.findEssentialMat(*points, method=cv2.USAC_MAGSAC, threshold=0.7)
    if essential is None:
        return np.zeros(6)
    # By default it ignores points beyond 50 baselines, which in video are most of them.
    rotation, shift = cv2.recoverPose(essential[:3], *points, distanceThresh=1e5, mask=mask)[1:3]
    own = Rotation.from_matrix(rotation).inv()  # OpenCV gives the scene's motion.
    return np.concatenate([-own.apply(shift.ravel()), own.as_euler("YXZ", degrees=True)])


def _worst(left: np.ndarray) -> np.ndarray:
    """The mean [2] of the longest of vectors [N, 2]."""
    lengths = np.hypot(*left.T)
    return left[lengths >= np.quantile(lengths, 1 - OUTLIERS)].mean(axis=0)
