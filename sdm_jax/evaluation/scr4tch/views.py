"""Scores novel views that the model never saw. Axes: N views, t of them targets, H and W pixels."""

from collections.abc import Iterable

import numpy as np
from tqdm import tqdm

from sdm_jax.evaluation.scr4tch import metrics
from sdm_jax.evaluation.scr4tch.lpips import lpips as perceptual_distance
from sdm_jax.evaluation.scr4tch.metrics import Comparison, Result
from sdm_jax.scr4tch import geometry
from sdm_jax.scr4tch.trained import Trained

OURS, NEAREST, MEAN = "Gaussians", "nearest context", "mean of contexts"
NOTE = (
    "The model gets the contexts alone. Each target is drawn from its true pose, carried into the "
    "model's axes and scale, at the time of the nearest context."
)


def withheld(model: Trained, frames: np.ndarray, true: np.ndarray) -> dict[str, np.ndarray]:
    """Predicts a clip's targets from its contexts alone, with the model and with two baselines.

    Args:
        model: The model to test.
        frames: The clip, uint8 [N, H, W, 3].
        true: Its true camera-to-world poses, [N, 4, 4].

    Returns:
        Images [t, H, W, 3] from 0 to 1, under each of the keys OURS, NEAREST and MEAN.
    """
    contexts, targets = model.model.views(len(frames))
    scene, images = model.infer(frames[contexts]), model.images(frames[contexts])
    gaps = np.linalg.norm(true[targets, None, :3, 3] - true[contexts, :3, 3], axis=-1)
    nearest, predicted = gaps.argmin(axis=1), geometry.poses_of(scene.cameras)
    drawn = [
        model.draw(scene, time, transfer(pose, true[contexts], predicted))
        for time, pose in zip(nearest, true[targets], strict=True)
    ]
    mean = np.broadcast_to(images.mean(axis=0), images[nearest].shape)
    return {OURS: np.stack(drawn), NEAREST: images[nearest], MEAN: mean}


def measure(
    model: Trained, clips: Iterable[tuple[np.ndarray, np.ndarray]], lpips: bool = False
) -> list[np.ndarray]:
    """Scores the targets of each clip, a pair of frames and true poses as `withheld` takes them.

    Returns:
        A table for each clip. Its rows are the mean PSNR, SSIM and, if asked, LPIPS, and its
        columns are OURS, NEAREST and MEAN.
    """
    measures, tables = [metrics.psnr, metrics.ssim, perceptual_distance][: 2 + lpips], []
    for frames, true in tqdm(list(clips), "Drawing withheld views", mininterval=1):
        images = model.images(frames[model.model.views(len(frames))[1]])
        guesses = withheld(model, frames, true).values()
        tables.append(np.array([[f(x, images).mean() for x in guesses] for f in measures], float))
    return tables


def result(data: str, tables: list[np.ndarray]) -> Result:
    """Averages one or more of the tables that `measure` returns."""
    rows = zip(("PSNR", "SSIM", "LPIPS"), np.mean(tables, axis=0).tolist(), strict=False)
    scores = [Comparison(x, ours, {NEAREST: near, MEAN: mean}) for x, (ours, near, mean) in rows]
    return Result(data, "withheld views", NOTE, scores)


def spans(frames: int, length: int) -> list[slice]:
    """Returns slices that cut a video into whole clips of `length` frames, without overlap."""
    return [slice(start, start + length) for start in range(0, frames - length + 1, length)]


def transfer(pose: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Carries a true pose into the axes and scale of a prediction.

    The pose keeps its place relative to the reference view. The scale is the ratio of the summed
    distances from that view's camera to the others.

    Args:
        pose: The pose to carry over, [4, 4], in the same world as `true`.
        true: The true poses of some views, [N, 4, 4].
        predicted: The predicted poses of the same views, [N, 4, 4].
    """
    reference = len(true) // 2
    relative = np.linalg.inv(true[reference]) @ pose

    def extent(poses: np.ndarray) -> float:
        return np.linalg.norm(poses[:, :3, 3] - poses[reference, :3, 3], axis=-1).sum()

    relative[:3, 3] *= extent(predicted) / max(extent(true), 1e-12)
    return predicted[reference] @ relative
