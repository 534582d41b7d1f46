"""Scores novel views that the model never saw. Axes: N views, t of them targets, H and W pixels."""

from collections.abc import Iterable

import numpy as np
from tqdm import tqdm

from sdm_jax.evaluation.scr4tch import metrics
from sdm_jax.evaluation.scr4tch.lpips import lpips as perceptual_distance
from sdm_jax.evaluation.scr4tch.metrics import Comparison
from sdm_jax.scr4tch import geometry
from sdm_jax.scr4tch.trained import Trained

OURS, NEAREST, MEAN = "Gaussians", "nearest context", "mean of contexts"
NOTE = (
    "The model gets the contexts alone. Each target is drawn from its true pose, carried into the "
    "model's axes and scale, at the time of the nearest context."
)

Table = dict[str, list[float]]  # a clip's scores by metric, for OURS, NEAREST and MEAN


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


def scores(
    model: Trained, clips: Iterable[tuple[np.ndarray, np.ndarray]], lpips: bool = False
) -> list[Comparison]:
    """Returns the mean PSNR, SSIM and, if asked, LPIPS of the targets that `withheld` predicts.

    Each of `clips` is a pair of frames and true poses, as `withheld` takes them.
    """
    return pooled(tables(model, clips, lpips))


def tables(
    model: Trained, clips: Iterable[tuple[np.ndarray, np.ndarray]], lpips: bool
) -> list[Table]:
    """Scores each of the clips that `scores` takes."""
    measures = dict(PSNR=metrics.psnr, SSIM=metrics.ssim)
    measures |= dict(LPIPS=perceptual_distance) if lpips else {}
    found = []
    for frames, true in tqdm(list(clips), "Drawing withheld views", mininterval=1):
        images = model.images(frames[model.model.views(len(frames))[1]])
        guesses = withheld(model, frames, true).values()
        found.append(
            {name: [float(f(x, images).mean()) for x in guesses] for name, f in measures.items()}
        )
    return found


def pooled(clips: list[Table]) -> list[Comparison]:
    """Averages the scores of one or more clips."""
    means = {name: np.mean([x[name] for x in clips], axis=0).tolist() for name in clips[0]}
    return [
        Comparison(name, ours, {NEAREST: nearest, MEAN: mean})
        for name, (ours, nearest, mean) in means.items()
    ]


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
