"""Scores predicted cameras against true ones. Axes: B clips, T frames."""

import numpy as np

from sdm_jax.evaluation.scr4tch import metrics
from sdm_jax.evaluation.scr4tch.metrics import Comparison
from sdm_jax.scr4tch.matching.cameras import USUAL_FOCAL
from sdm_jax.scr4tch.model import FOCAL
from sdm_jax.scr4tch.trained import Trained

NOTE = (
    "RRA@x and RTA@x are the shares of adjacent pairs whose rotation, or direction of travel, is "
    "within x degrees. RTA forgives a reversed direction unless it is unfolded. The trajectory "
    "error is an RMSE in the data's unit, after one rotation, shift and scale."
)


def first_guess(model: Trained, frame: np.ndarray) -> float:
    """Returns the focal length, in widths of a frame [H, W, 3], that a model starts from."""
    return USUAL_FOCAL * max(frame.shape[:2]) / frame.shape[1] if model.model.matching else FOCAL


def scores(
    predicted: np.ndarray,
    true: np.ndarray,
    focals: np.ndarray,
    true_focal: float | np.ndarray | None,
    usual_focal: float = FOCAL,
) -> list[Comparison]:
    """Scores relative poses, the focal length and the trajectory, each beside its baselines.

    Args:
        predicted: The predicted camera-to-world poses, [B, T, 4, 4].
        true: The true poses, [B, T, 4, 4].
        focals: The predicted focal lengths, in image widths.
        true_focal: The true focal length in image widths. With None, it is not scored.
        usual_focal: The guess that the model starts from.
    """
    found = []
    pairs = metrics.pose_scores(metrics.steps(predicted), metrics.steps(true))
    for name, (value, baseline) in pairs.items():
        baseline_name = "best constant direction" if "RTA" in name else "no rotation"
        found.append(Comparison(name, value, {baseline_name: baseline}))
    if true_focal is not None:
        ours, guess = (
            float(np.abs(x / true_focal - 1).mean()) for x in (focals, np.array(usual_focal))
        )
        found.append(Comparison("relative focal error", ours, {"untrained guess": guess}))

    def error(paths: np.ndarray) -> float:
        return float(np.mean(list(map(metrics.trajectory_error, paths, true[..., :3, 3]))))

    line = np.broadcast_to(np.arange(true.shape[1])[:, None], true[..., :3, 3].shape)
    baselines = {"standing still": error(0 * line), "steady straight line": error(line)}
    return [*found, Comparison("trajectory error", error(predicted[..., :3, 3]), baselines)]
