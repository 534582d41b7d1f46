"""Scores of new views. Axes: N views, t of them targets, H and W pixels."""

from collections.abc import Iterable

import numpy as np

from sdm_jax.evaluation.scr4tch import metrics
from sdm_jax.evaluation.scr4tch.results import Comparison
from sdm_jax.scr4tch import poses
from sdm_jax.scr4tch.trained import Trained

OURS, NEAREST, MEAN = "Gaussians", "nearest context", "mean of contexts"
NOTE = (
    "The model gets the contexts alone. Each target is drawn from its true pose, carried into the "
    "model's axes and scale, at the time of the nearest context."
)


def withheld(model: Trained, frames: np.ndarray, true: np.ndarray) -> dict[str, np.ndarray]:
    """Guesses [t, H, W, 3] at the targets of frames [N, H, W, 3], with true poses [N, 4, 4]."""
    contexts, targets = model.model.views(len(frames))
    scene, images = model.infer(frames[contexts]), frames[contexts] / 255
    gaps = np.linalg.norm(true[targets, None, :3, 3] - true[contexts, :3, 3], axis=-1)
    nearest, predicted = gaps.argmin(axis=1), poses.matrices(scene.cameras)
    drawn = [
        model.draw(scene, time, poses.transfer(pose, true[contexts], predicted))
        for time, pose in zip(nearest, true[targets], strict=True)
    ]
    mean = np.broadcast_to(images.mean(axis=0), frames[targets].shape)
    return {OURS: np.stack(drawn), NEAREST: images[nearest], MEAN: mean}


def scores(model: Trained, clips: Iterable[tuple[np.ndarray, np.ndarray]]) -> list[Comparison]:
    """Means over the targets of clips, each of which is the frames and poses for `withheld`."""
    measures, rows = dict(PSNR=metrics.psnr, SSIM=metrics.ssim), []
    for frames, true in clips:
        targets = frames[model.model.views(len(frames))[1]] / 255
        guesses = withheld(model, frames, true).values()
        rows.append(
            [[measure(x, targets).mean() for x in guesses] for measure in measures.values()]
        )
    return [
        Comparison(name, ours, {NEAREST: nearest, MEAN: mean})
        for name, (ours, nearest, mean) in zip(measures, np.mean(rows, 0).tolist(), strict=True)
    ]
