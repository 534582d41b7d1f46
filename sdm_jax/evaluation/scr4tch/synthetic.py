"""Every test, on ray-cast clips that training never saw. Axes: N views, H and W pixels."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from sdm_jax.data.synthetic import raycast, recipe
from sdm_jax.evaluation.scr4tch import cameras, masks, metrics, views
from sdm_jax.evaluation.scr4tch.results import Comparison, Result
from sdm_jax.reporting import maps
from sdm_jax.scr4tch import poses, synthetic
from sdm_jax.scr4tch.augmentation import rotate_hue
from sdm_jax.scr4tch.reconstruction import pictures
from sdm_jax.scr4tch.trained import Trained

DATA = "ray-cast scenes"
SLOW_CLIPS = 64  # at most, in the grid's and the leak's tests
STYLE = 1 / 3  # turns of hue
GRID_NOTE = (
    "Rows take one view's time and columns one view's camera. Cells off the diagonal were never "
    "filmed, and are scored against the ray caster. Change is the RMS deviation down a column. "
    "The bootstrap saw every frame."
)
LEAK_NOTE = (
    "Latent renders with l motion tokens; the bootstrap saw the targets. For the leak it sees them "
    "with another hue, and the figure is the share of that change that reaches the render."
)


class SyntheticClip(NamedTuple):
    scene: recipe.RayCastScene
    frames: np.ndarray  # uint8 [N, H, W, 3]
    masks: np.ndarray  # bool [N, H, W]


def clip(model: Trained, split: str, index: int) -> SyntheticClip:
    """Clips take in turn each spacing that training used, from the middle of a stored length."""
    count, size = model.config.data.frames, model.model.image_size
    length = max(model.config.data.synthetic.frames, count)
    widest = min(max(model.config.stages.spacing), (length - 1) // (count - 1))
    times = (1 + index // 4 % widest) * np.arange(count)
    times += (length - 1 - times[-1]) // 2
    scene = synthetic.at(synthetic.draw_scene(split, index, length), times, times)
    frames, _, moving = raycast.render_scene(scene, size)
    return SyntheticClip(scene, frames, moving)


def evaluate(model: Trained, count: int, probe_steps: int) -> Iterator[Result]:
    train, test = (
        [clip(model, split, i) for i in tqdm(range(count), f"Rendering {split}", mininterval=1)]
        for split in ("probe", "test")
    )
    found = [model.infer(x.frames).cameras for x in test]
    predicted, focals = np.array([*map(poses.matrices, found)]), np.array([x.focal for x in found])
    true = np.array([x.scene.camera_to_world for x in test])
    scores = cameras.scores(predicted, true, focals, recipe.FOCAL_LENGTH)
    note = f"{count} clips. These cameras barely turn, so RRA tells nothing. {cameras.NOTE}"
    yield Result(DATA, "cameras", note, scores)

    scores = views.scores(model, ((x.frames, x.scene.camera_to_world) for x in test))
    yield Result(DATA, "withheld views", views.NOTE, scores, _withheld(model, test[:4]))

    labelled = ([masks.Labelled(x.frames, x.masks.view("i1")) for x in xs] for xs in (train, test))
    scores = masks.scores(model, next(labelled), next(labelled), probe_steps)
    yield Result(DATA, "masks", masks.NOTE, scores, _masks(model, test[:4]))

    movers = [x for x in test if x.scene.body][:SLOW_CLIPS]
    yield _grid(model, movers)
    yield Result(DATA, "leak", LEAK_NOTE, list(_leak(model, movers)))


def _grid(model: Trained, clips: Sequence[SyntheticClip]) -> Result:
    count, rows = len(clips[0].frames), []
    shown: dict[str, bytes] = {}
    times, eyes = np.indices((count, count))
    unfilmed = times != eyes
    for x in clips:
        cells = pictures.camera_by_time(model, model.infer(x.frames))
        whole = synthetic.at(x.scene, eyes.ravel(), times.ravel())
        frames, _, moving = raycast.render_scene(whole, model.model.image_size)
        true, moves = (
            frames.reshape(cells.shape) / 255,
            moving.reshape(cells.shape[:-1]).any(axis=0),
        )
        guesses = cells, x.frames[eyes] / 255, x.frames[times] / 255
        variances = [y.var(axis=0).mean(axis=-1) for y in (cells, true)]
        rows.append(
            [metrics.psnr(y, true)[unfilmed].mean() for y in guesses]
            + [
                (y * where).sum() / max(where.sum(), 1)
                for where in (~moves, moves)
                for y in variances
            ]
        )
        shown = shown or {"The first clip": maps.encoded(pictures.grid(x.frames, cells), "PNG")}
    means = np.mean(rows, axis=0)
    (ours, column, row), changes = means[:3].tolist(), np.sqrt(means[3:]).reshape(2, 2).tolist()
    scores = [Comparison("PSNR", ours, {"the column's frame": column, "the row's frame": row})]
    for name, (change, truth) in zip(("static", "moving"), changes, strict=True):
        scores.append(Comparison(f"change of {name} pixels", change, {"truth": truth}))
    return Result(DATA, "camera by time", GRID_NOTE, scores, shown)


def _leak(model: Trained, clips: Sequence[SyntheticClip]) -> Iterator[Comparison]:
    contexts, targets = model.model.views(len(clips[0].frames))
    clean = np.array([x.frames for x in clips]) / np.float32(255)
    styled = np.asarray(rotate_hue(clean, STYLE))
    rival = float(metrics.psnr(clean[:, contexts].mean(1, keepdims=True), clean[:, targets]).mean())
    for kept in sorted({0, 1, model.model.motion_tokens}):
        plain, changed = (
            np.array(
                [model.latent_render(x.frames, kept, y) for x, y in zip(clips, ys, strict=True)]
            )
            for ys in (clean, styled)
        )
        psnr = float(metrics.psnr(plain, clean[:, targets]).mean())
        yield Comparison(f"PSNR, l = {kept}", psnr, {views.MEAN: rival})
        leak = metrics.leak(changed, plain, (styled - clean)[:, targets])
        yield Comparison(f"leak, l = {kept}", leak, {"copying the input": 1.0})


def _withheld(model: Trained, clips: Sequence[SyntheticClip]) -> dict[str, bytes]:
    _, (target, *_) = model.model.views(len(clips[0].frames))
    rows = {}
    for i, x in enumerate(clips):
        guesses = views.withheld(model, x.frames, x.scene.camera_to_world)
        rows[f"clip {i}"] = [x.frames[target], *(pictures.to_bytes(y[0]) for y in guesses.values())]
    return {"The first clips": maps.encoded(maps.grid("", ["target", *guesses], rows), "PNG")}


def _masks(model: Trained, clips: Sequence[SyntheticClip]) -> dict[str, bytes]:
    rows = {
        "frame": [x.frames[0] for x in clips],
        "predicted": [pictures.to_bytes(model.infer(x.frames).masks[0]) for x in clips],
        "true": [pictures.to_bytes(x.masks[0]) for x in clips],
    }
    columns = [f"clip {i}" for i in range(len(clips))]
    return {"The first clips": maps.encoded(maps.grid("", columns, rows), "PNG")}
