"""Scores novel views that the model never saw. Axes: N views, t of them targets, H and W pixels."""

from collections.abc import Iterable

import numpy as np
from tqdm import tqdm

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
    """Predicts a clip's targets from its contexts alone, with the model and with two baselines.

    Args:
        model: The model to test.
        frames: The clip, uint8 [N, H, W, 3].
        true: Its true camera-to-world poses, [N, 4, 4].

    Returns:
        Images [t, H, W, 3] from 0 to 1, under each of the keys OURS, NEAREST and MEAN.
    """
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
    """Returns the mean PSNR and SSIM of the targets that `withheld` predicts.

    Each of `clips` is a pair of frames and true poses, as `withheld` takes them.
    """
    measures = dict(PSNR=metrics.psnr, SSIM=metrics.ssim)
    per_clip = []
    for frames, true in tqdm(list(clips), "Drawing withheld views", mininterval=1):
        _, targets = model.model.views(len(frames))
        images = frames[targets] / 255
        guesses = withheld(model, frames, true).values()
        table = []
        for measure in measures.values():
            table.append([measure(guess, images).mean() for guess in guesses])
        per_clip.append(table)
    means = np.mean(per_clip, 0).tolist()
    return [
        Comparison(name, ours, {NEAREST: nearest, MEAN: mean})
        for name, (ours, nearest, mean) in zip(measures, means, strict=True)
    ]
