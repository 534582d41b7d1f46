"""Runs every test on rendered clips that training never saw. Axes: N views, H and W pixels.

They are natural scenes if the model has `matching` or trained on them, and otherwise ray-cast ones.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from sdm_jax.data.shares import shares
from sdm_jax.evaluation.scr4tch import masks, metrics, views
from sdm_jax.evaluation.scr4tch.metrics import Comparison, Result
from sdm_jax.reporting import maps
from sdm_jax.scenes.synthetic import raycast
from sdm_jax.scenes.synthetic.raycast import RenderedClip
from sdm_jax.scenes.world.clips import WorldClip
from sdm_jax.scr4tch import geometry, synthetic
from sdm_jax.scr4tch.augmentation import rotate_hue
from sdm_jax.scr4tch.reconstruction import pictures
from sdm_jax.scr4tch.trained import Trained

SLOW_CLIPS = 64  # The last three tests use at most this many clips, in which something moves.
STYLE = 1 / 3  # The leak test rotates hue by this fraction of a full circle.
TIMES_NOTE = (
    "Spearman's correlation between a clip's predicted times and the order of its frames, without "
    "its sign: the network is not told the order, so time may run either way."
)
GRID_NOTE = (
    "Rows take one view's time and columns one view's camera. Cells off the diagonal were never "
    "filmed, and are scored against the ray caster. Change is the RMS deviation down a column. "
    "Undeformed renders keep no motion token. The bootstrap saw every frame."
)
LEAK_NOTE = (
    "Latent renders with l motion tokens; the bootstrap saw the targets. For the leak it sees them "
    "with another hue, and the figure is the share of that change that reaches the render."
)

MATCHED_SIZE = 256  # A model that takes frames of any size is tested at this one.


class Clip(NamedTuple):
    """A rendered clip with its true cameras."""

    frames: np.ndarray  # uint8 [N, H, W, 3]
    masks: np.ndarray  # bool [N, H, W], true where something moves
    poses: np.ndarray  # [N, 4, 4]
    focals: np.ndarray  # [N], in image widths
    # This renders what all the cameras would have filmed at one view's time.
    frozen: Callable[[int], RenderedClip | WorldClip]


def evaluate(model: Trained, options: ConfigDict) -> Iterator[Result]:
    """Yields the results on cameras, withheld views, masks, times, camera by time, and leak.

    `options` is a config's `evaluation` section. The mask probe is fitted to as many other clips
    as are tested.
    """
    split, count = options.split, options.clips
    data = "natural scenes" if _is_natural(model.config) else "ray-cast scenes"
    data += "" if split == "test" else f", {split}"
    test = _render_split(model, split, count)
    found = [model.infer(x.frames).cameras for x in tqdm(test, "Finding cameras", mininterval=1)]
    predicted = np.array([geometry.poses_of(x) for x in found])
    focals = np.array([x.focal for x in found])
    true, true_focals = np.array([x.poses for x in test]), np.array([x.focals for x in test])
    usual = model.usual_focal(test[0].frames[0])
    scores = metrics.camera_scores(predicted, true, focals, true_focals, usual)
    yield Result(data, "cameras", f"{count} clips. {metrics.CAMERA_NOTE}", scores)

    tables = views.measure(model, ((x.frames, x.poses) for x in test), options.lpips)
    yield views.result(data, tables)._replace(pictures=_view_pictures(model, test[:4]))

    if model.model.matching:
        note, scores = masks.THRESHOLD_NOTE, masks.whole_video_scores(model, _labelled(test))
    else:
        train = _labelled(_render_split(model, "probe", count))
        note, scores = masks.NOTE, masks.scores(model, train, _labelled(test), options.probe_steps)
    yield Result(data, "masks", note, scores, _mask_pictures(model, test[:4]))

    if movers := [x for x in test if x.masks.any()][:SLOW_CLIPS]:
        if not model.model.matching:
            yield Result(data, "times", TIMES_NOTE, _times(model, movers))
        yield Result(data, "camera by time", GRID_NOTE, *camera_by_time(model, movers))
        yield Result(data, "leak", LEAK_NOTE, list(_leak(model, movers)))


def _render_split(model: Trained, split: str, count: int) -> list[Clip]:
    numbers = tqdm(range(count), f"Rendering {split}", mininterval=1)
    return [clip(model.config, split, i) for i in numbers]


def _labelled(clips: Sequence[Clip]) -> list[masks.Labelled]:
    return [masks.Labelled(x.frames, x.masks.view("i1")) for x in clips]


def _times(model: Trained, clips: Sequence[Clip]) -> list[Comparison]:
    """Tests that a clip's times are in the order of its frames, and have not collapsed."""
    ours, untrained = (
        np.array([net.latents(x.frames).times for x in clips]) for net in (model, model.untrained())
    )
    measures = {"rank correlation": metrics.order, "range": lambda x: np.ptp(x, axis=1).mean()}
    return [
        Comparison(f"{name} of times", float(f(ours)), {"untrained": float(f(untrained))})
        for name, f in measures.items()
    ]


def camera_by_time(
    model: Trained, clips: Sequence[Clip]
) -> tuple[list[Comparison], dict[str, bytes]]:
    """Tests that camera and time are separate, by rendering every camera at every time.

    Returns:
        The scores, and a picture of the first clip's renders.
    """
    count, rows = len(clips[0].frames), []
    shown: dict[str, bytes] = {}
    times, viewpoints = np.indices((count, count))
    unfilmed = times != viewpoints
    for x in tqdm(clips, "Rendering camera by time", mininterval=1):
        estimate = model.estimate(x.frames)
        cells = pictures.camera_by_time(model, model.infer(x.frames, None, estimate))
        still = model.infer(x.frames, 0, estimate)
        undeformed = np.array([model.draw(still, 0, y) for y in geometry.poses_of(still.cameras)])
        frozen, images = [x.frozen(time) for time in range(count)], model.images(x.frames)
        true = np.array([model.images(row.frames) for row in frozen])
        moving = np.array([model.images(255 * row.mask.view("u1")) > 0.5 for row in frozen])
        ever_moving, movers = moving.any(axis=0), moving & unfilmed[..., None, None]

        # A clip's row holds three PSNRs, two more on the movers, and then four variances over time:
        # ours and the true one on static pixels, and the same on moving pixels.
        guesses = cells, images[viewpoints], images[times]
        values = [metrics.psnr(guess, true)[unfilmed].mean() for guess in guesses]
        on_movers = (guess[movers][None] for guess in (cells, undeformed[viewpoints]))
        values += [metrics.psnr(y, true[movers][None]) if y.size else np.nan for y in on_movers]
        variances = [renders.var(axis=0).mean(axis=-1) for renders in (cells, true)]
        for region in (~ever_moving, ever_moving):
            values += [(variance * region).sum() / max(region.sum(), 1) for variance in variances]
        rows.append(values)
        shown = shown or {"The first clip": maps.encoded(pictures.grid(x.frames, cells), "PNG")}
    means = np.nanmean(rows, axis=0)
    ours, column, row, deformed, rigid = means[:5].tolist()
    scores = [
        Comparison("PSNR", ours, {"the column's frame": column, "the row's frame": row}),
        Comparison("PSNR of movers", deformed, {"undeformed": rigid}),
    ]
    changes = np.sqrt(means[5:]).reshape(2, 2).tolist()
    for name, (change, truth) in zip(("static", "moving"), changes, strict=True):
        scores.append(Comparison(f"change of {name} pixels", change, {"truth": truth}))
    return scores, shown


def _leak(model: Trained, clips: Sequence[Clip]) -> Iterator[Comparison]:
    """Tests how much of the targets' appearance reaches the latent render through the tokens."""
    contexts, targets = model.model.views(len(clips[0].frames))
    clean = np.array([model.images(x.frames) for x in clips])
    styled = np.asarray(rotate_hue(jnp.asarray(clean), STYLE))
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


def _view_pictures(model: Trained, clips: Sequence[Clip]) -> dict[str, bytes]:
    """Draws each clip's first target beside our render of it and the baselines' guesses."""
    _, (target, *_) = model.model.views(len(clips[0].frames))
    rows = {}
    for i, x in enumerate(clips):
        guesses = views.withheld(model, x.frames, x.poses)
        rows[f"clip {i}"] = [x.frames[target], *(pictures.to_bytes(y[0]) for y in guesses.values())]
    return {"The first clips": maps.encoded(maps.grid("", ["target", *guesses], rows), "PNG")}


def _mask_pictures(model: Trained, clips: Sequence[Clip]) -> dict[str, bytes]:
    """Draws each clip's first frame above its predicted mask and its true one."""
    rows = {
        "frame": [x.frames[0] for x in clips],
        "predicted": [pictures.to_bytes(model.infer(x.frames).masks[0]) for x in clips],
        "true": [pictures.to_bytes(x.masks[0]) for x in clips],
    }
    columns = [f"clip {i}" for i in range(len(clips))]
    return {"The first clips": maps.encoded(maps.grid("", columns, rows), "PNG")}


def clip(config: ConfigDict, split: str, index: int) -> Clip:
    """Renders a split's clip number `index`, with as many frames as the run's clips have."""
    size = MATCHED_SIZE if config.model.matching else config.features.image_size
    render: Callable[[int | None], RenderedClip | WorldClip]
    if _is_natural(config):
        render = functools.partial(synthetic.render_natural, split, index, config.data.frames, size)
    else:
        render = functools.partial(_ray_cast, config, split, index)
    filmed = render(None)
    focals = np.broadcast_to(filmed.intrinsics[..., 0, 0] / size, config.data.frames)
    return Clip(filmed.frames, filmed.mask, filmed.camera_to_world, focals, render)


def _ray_cast(config: ConfigDict, split: str, index: int, time: int | None) -> RenderedClip:
    """Cuts a clip from the middle of a scene as long as the stored ones, and renders it.

    The clips cycle through the frame spacings that training used. If a view's `time` is given, the
    object is held where it was then.
    """
    count = config.data.frames
    length = max(config.data.synthetic.frames, count)
    widest = min(max(config.stages.spacing), (length - 1) // (count - 1))
    chosen = (1 + index // 4 % widest) * np.arange(count)
    chosen += (length - 1 - chosen[-1]) // 2
    times = chosen if time is None else chosen[[time] * count]
    scene = synthetic.draw_scene(split, index, length, config.data.simple_scenes)
    body = scene.body and dataclasses.replace(scene.body, positions=scene.body.positions[times])
    scene = dataclasses.replace(scene, camera_to_world=scene.camera_to_world[chosen], body=body)
    return raycast.render_scene(scene, config.features.image_size)


def _is_natural(config: ConfigDict) -> bool:
    return config.model.matching or "world" in shares(config)
