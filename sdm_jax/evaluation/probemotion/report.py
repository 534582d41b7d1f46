"""Writes the report of one SDM run: its probes, its training and its predictions.

This module draws the plots, each as an SVG file. The text and layout are in templates/sdm.html.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from sdm_jax.evaluation.probemotion import tables
from sdm_jax.evaluation.probemotion.tables import TOKENS
from sdm_jax.reporting import maps, page
from sdm_jax.reporting.page import Panel
from sdm_jax.sdm.probe_results import Results, Score, Summary, TaskResult

TEMPLATE = Path(__file__).with_name("templates") / "sdm.html"
SCENES = ("synthetic", "world", "kubric")  # Each has the tasks X_camera and X_object.

COLOURS = dict(primary=page.BLUE, residual=page.ORANGE, both=page.GREEN)
MARKERS = dict(primary="o", residual="s", both="^")
SCORE_AXIS = dict(mse="MSE (lower is better)", accuracy="accuracy, % (higher is better)")


def write_report(
    path: Path,
    name: str,
    config: ConfigDict,
    step: int,
    metrics: list[dict[str, float]],
    results: Results,
    summary: Sequence[Summary] = (),
    pictures: Mapping[str, bytes] | None = None,
) -> None:
    """Writes the report of a probed run as one HTML file.

    Args:
        path: The file to write.
        name: The run's name.
        config: The run's config.
        step: The training step of the weights that were probed.
        metrics: The rows of the run's metrics.jsonl.
        results: The tasks that were probed, and those that were skipped.
        summary: Means over all the runs that were probed with it, if there were several.
        pictures: JPEGs of the model's predictions, by caption.
    """
    page.write(
        path,
        TEMPLATE,
        name,
        config,
        step,
        metrics,
        results=results,
        summary=summary,
        pictures=pictures,
        token_plots=_token_plots(results),
        has_shuffled_loss=any("held_out_shuffled" in row for row in metrics),
        # The template calls these functions, and reads from this module.
        context_plots=_context_plots,
        prediction_plots=_prediction_plots,
        jpeg=_jpeg,
        tables=tables,
    )


def _token_plots(results: Results) -> list[Panel]:
    """Plots p against r for each kind of scene whose camera and object tasks were both probed."""
    standard = {}
    for task in results.tasks:
        standard[task.name] = {score.descriptor: score for score in task.scores if score.headline}
    panels = []
    for scenes in SCENES:
        pair = [standard.get(f"{scenes}_{moving}", {}) for moving in ("camera", "object")]
        if all({"primary", "residual"} <= scores.keys() for scores in pair):
            panels.append((f"p against r on {scenes} scenes", plot_tokens(*pair)))
    return panels


def _context_plots(task: TaskResult) -> list[Panel]:
    """Plots the tokens' scores against the clip length, if they were probed at several lengths."""
    ours = [score for score in task.scores if score.descriptor in tables.TOKENS]
    if len({score.frames for score in ours}) < 2:
        return []
    return [("Validated scores and their 95% intervals", plot_context(ours))]


def _prediction_plots(task: TaskResult) -> list[Panel]:
    """Plots predicted against true motion, for each component of a regression target."""
    if task.truth is None or task.predicted is None:
        return []
    columns = zip(task.components, task.truth.T, task.predicted.T, strict=True)
    return [(name, plot_predictions(truth, predicted)) for name, truth, predicted in columns]


def _jpeg(frame: np.ndarray) -> bytes:
    """Encodes a frame, uint8 [H, W, 3], as a JPEG file."""
    return maps.encoded(Image.fromarray(frame), "JPEG")


@page.styled
def plot_tokens(camera: Mapping[str, Score], moving_object: Mapping[str, Score]) -> bytes:
    """Plots the scores of p and r side by side, on a camera task and on an object task.

    Each argument holds one task's scores by descriptor.
    """
    axes = page.new_axes("", SCORE_AXIS["mse"])
    for token, shift in (("primary", -0.19), ("residual", 0.19)):
        positions, scores = np.arange(2) + shift, [camera[token], moving_object[token]]
        heights = [x.validated for x in scores]
        axes.bar(positions, heights, 0.36, color=COLOURS[token], label=TOKENS[token])
        axes.vlines(positions, [x.low for x in scores], [x.high for x in scores], color="black")
    axes.axhline(1, color=page.GREY, linestyle=":", label="chance")
    axes.set_xticks([0, 1], ["camera motion", "object motion"])
    page.add_legend(axes, columns=3)
    return page.to_svg(axes)


@page.styled
def plot_context(scores: Sequence[Score]) -> bytes:
    """Plots one task's scores for the model's tokens against the number of frames in a clip."""
    axes = page.new_axes("frames", SCORE_AXIS[scores[0].metric])
    for token, name in TOKENS.items():
        rows = [(x.frames, x.validated, x.low, x.high) for x in scores if x.descriptor == token]
        if rows:
            frames, value, low, high = np.array(sorted(rows)).T
            colour, marker = COLOURS[token], MARKERS[token]
            axes.fill_between(frames, low, high, color=colour, alpha=0.15, linewidth=0)
            axes.plot(frames, value, color=colour, marker=marker, markersize=4, label=name)
    axes.set_xticks(sorted({x.frames for x in scores}))
    page.add_legend(axes, columns=3)
    return page.to_svg(axes)


@page.styled
def plot_predictions(truth: np.ndarray, predicted: np.ndarray) -> bytes:
    """Plots one component's predicted values [M] against its true values [M], on equal axes."""
    axes = page.new_axes("true", "predicted", size=(2.3, 2.1), box=(0.3, 0.23, 0.65, 0.71))
    opacity = min(0.8, 8 / math.sqrt(len(truth)))
    # The dots are rasterised, since thousands of vector dots would make the page large and slow.
    axes.scatter(truth, predicted, 6, color=page.BLUE, alpha=opacity, linewidths=0, rasterized=True)
    limits = [*axes.get_xlim(), *axes.get_ylim()]
    span = min(limits), max(limits)
    axes.plot(span, span, ":", color=page.GREY)
    axes.set(xlim=span, ylim=span)
    axes.locator_params(nbins=3)
    return page.to_svg(axes)
