"""Runs every test on ray-cast clips that training never saw. Axes: N views, H and W pixels."""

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
SLOW_CLIPS = 64  # The camera-by-time test and the leak test use at most this many clips.
STYLE = 1 / 3  # The leak test rotates hue by this fraction of a full circle.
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
    """A ray-cast scene with its frames and its true motion masks."""

    scene: recipe.RayCastScene
    frames: np.ndarray  # uint8 [N, H, W, 3]
    masks: np.ndarray  # bool [N, H, W]


def clip(model: Trained, split: str, index: int) -> SyntheticClip:
    """Renders a split's clip number `index`, with the model's image size and clip length.

    The clips cycle through the frame spacings that training used. Each is cut from the middle of a
    scene as long as the stored ones.
    """
    count, size = model.config.data.frames, model.model.image_size
    length = max(model.config.data.synthetic.frames, count)
    widest = min(max(model.config.stages.spacing), (length - 1) // (count - 1))
    times = (1 + index // 4 % widest) * np.arange(count)
    times += (length - 1 - times[-1]) // 2
    scene = synthetic.with_cameras_and_times(
        synthetic.draw_scene(split, index, length), times, times
    )
    frames, _, moving = raycast.render_scene(scene, size)
    return SyntheticClip(scene, frames, moving)


def evaluate(model: Trained, count: int, probe_steps: int) -> Iterator[Result]:
    """Yields the results of five tests: cameras, withheld views, masks, camera by time, and leak.

    Args:
        model: The model to test.
        count: The number of test clips. The mask probe is fitted to as many other clips.
        probe_steps: The number of steps for which that probe is trained.
    """
    train = _render_split(model, "probe", count)
    test = _render_split(model, "test", count)
    found = [model.infer(x.frames).cameras for x in tqdm(test, "Finding cameras", mininterval=1)]
    predicted = np.array([poses.matrices(x) for x in found])
    focals = np.array([x.focal for x in found])
    true = np.array([x.scene.camera_to_world for x in test])
    scores = cameras.scores(predicted, true, focals, recipe.FOCAL_LENGTH)
    note = f"{count} clips. These cameras barely turn, so RRA tells nothing. {cameras.NOTE}"
    yield Result(DATA, "cameras", note, scores)

    scores = views.scores(model, ((x.frames, x.scene.camera_to_world) for x in test))
    yield Result(DATA, "withheld views", views.NOTE, scores, _view_pictures(model, test[:4]))

    scores = masks.scores(model, _labelled(train), _labelled(test), probe_steps)
    yield Result(DATA, "masks", masks.NOTE, scores, _mask_pictures(model, test[:4]))

    movers = [x for x in test if x.scene.body][:SLOW_CLIPS]
    yield _grid(model, movers)
    yield Result(DATA, "leak", LEAK_NOTE, list(_leak(model, movers)))


def _render_split(model: Trained, split: str, count: int) -> list[SyntheticClip]:
    return [clip(model, split, i) for i in tqdm(range(count), f"Rendering {split}", mininterval=1)]


def _labelled(clips: Sequence[SyntheticClip]) -> list[masks.Labelled]:
    return [masks.Labelled(x.frames, x.masks.view("i1")) for x in clips]


def _grid(model: Trained, clips: Sequence[SyntheticClip]) -> Result:
    """Tests that camera and time are separate, by rendering every camera at every time."""
    count, rows = len(clips[0].frames), []
    shown: dict[str, bytes] = {}
    times, viewpoints = np.indices((count, count))
    unfilmed = times != viewpoints
    for x in tqdm(clips, "Rendering camera by time", mininterval=1):
        cells = pictures.camera_by_time(model, model.infer(x.frames))
        every_cell = synthetic.with_cameras_and_times(x.scene, viewpoints.ravel(), times.ravel())
        frames, _, moving = raycast.render_scene(every_cell, model.model.image_size)
        true = frames.reshape(cells.shape) / 255
        ever_moving = moving.reshape(cells.shape[:-1]).any(axis=0)

        # A clip's row holds three PSNRs, and then four variances over time: ours and the true one
        # on static pixels, and the same on moving pixels.
        guesses = cells, x.frames[viewpoints] / 255, x.frames[times] / 255
        values = [metrics.psnr(guess, true)[unfilmed].mean() for guess in guesses]
        variances = [images.var(axis=0).mean(axis=-1) for images in (cells, true)]
        for region in (~ever_moving, ever_moving):
            values += [(variance * region).sum() / max(region.sum(), 1) for variance in variances]
        rows.append(values)
        shown = shown or {"The first clip": maps.encoded(pictures.grid(x.frames, cells), "PNG")}
    means = np.mean(rows, axis=0)
    ours, column, row = means[:3].tolist()
    changes = np.sqrt(means[3:]).reshape(2, 2).tolist()
    scores = [Comparison("PSNR", ours, {"the column's frame": column, "the row's frame": row})]
    for name, (change, truth) in zip(("static", "moving"), changes, strict=True):
        scores.append(Comparison(f"change of {name} pixels", change, {"truth": truth}))
    return Result(DATA, "camera by time", GRID_NOTE, scores, shown)


def _leak(model: Trained, clips: Sequence[SyntheticClip]) -> Iterator[Comparison]:
    """Tests how much of the targets' appearance reaches the latent render through the tokens."""
    contexts, targets = model.model.views(len(clips[0].frames))
    clean = np.array([x.frames for x in clips]) / np.float32(255)
    styled = np.asarray(rotate_hue(clean, STYLE))
    mean_context = clean[:, contexts].mean(1, keepdims=True)
    baseline = float(metrics.psnr(mean_context, clean[:, targets]).mean())

    def render(kept: int, seen: np.ndarray) -> np.ndarray:
        pairs = zip(clips, seen, strict=True)
        return np.array([model.latent_render(x.frames, kept, images) for x, images in pairs])

    for kept in tqdm(sorted({0, 1, model.model.motion_tokens}), "Testing the leak", mininterval=1):
        plain, changed = render(kept, clean), render(kept, styled)
        psnr = float(metrics.psnr(plain, clean[:, targets]).mean())
        yield Comparison(f"PSNR, l = {kept}", psnr, {views.MEAN: baseline})
        leak = metrics.leak(changed, plain, (styled - clean)[:, targets])
        yield Comparison(f"leak, l = {kept}", leak, {"copying the input": 1.0})


def _view_pictures(model: Trained, clips: Sequence[SyntheticClip]) -> dict[str, bytes]:
    """Draws each clip's first target beside our render of it and the baselines' guesses."""
    _, (target, *_) = model.model.views(len(clips[0].frames))
    rows = {}
    for i, x in enumerate(clips):
        guesses = views.withheld(model, x.frames, x.scene.camera_to_world)
        rows[f"clip {i}"] = [x.frames[target], *(pictures.to_bytes(y[0]) for y in guesses.values())]
    return {"The first clips": maps.encoded(maps.grid("", ["target", *guesses], rows), "PNG")}


def _mask_pictures(model: Trained, clips: Sequence[SyntheticClip]) -> dict[str, bytes]:
    """Draws each clip's first frame above its predicted mask and its true one."""
    rows = {
        "frame": [x.frames[0] for x in clips],
        "predicted": [pictures.to_bytes(model.infer(x.frames).masks[0]) for x in clips],
        "true": [pictures.to_bytes(x.masks[0]) for x in clips],
    }
    columns = [f"clip {i}" for i in range(len(clips))]
    return {"The first clips": maps.encoded(maps.grid("", columns, rows), "PNG")}
