"""Writes the report of one SDM run: its probes, its training and its predictions.

This module draws the plots. The page's text and layout are in templates/sdm.html.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from sdm_jax.evaluation.probemotion.report import descriptors, plots, published, tables
from sdm_jax.reporting import figures, maps, page
from sdm_jax.sdm.probes.results import Results, Summary, TaskResult

TEMPLATE = Path(__file__).with_name("templates") / "sdm.html"
SCENES = ("synthetic", "world", "kubric")  # Each has the tasks X_camera and X_object.

Panel = tuple[str, bytes]  # A plot is passed to the template as its caption and its SVG file.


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
        step=step,
        results=results,
        summary=summary,
        pictures=pictures,
        token_plots=_token_plots(results),
        curves=_loss_curves(metrics),
        curve_points=figures.CURVE_POINTS,
        has_shuffled_loss=any("held_out_shuffled" in row for row in metrics),
        # The template calls these functions, and reads from these modules.
        context_plots=_context_plots,
        prediction_plots=_prediction_plots,
        jpeg=_jpeg,
        descriptors=descriptors,
        published=published,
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
            panels.append((f"p against r on {scenes} scenes", plots.tokens(*pair)))
    return panels


def _loss_curves(metrics: figures.Metrics) -> list[Panel]:
    """Plots the loss on the whole mix and on each source, if any loss was logged."""
    keys = dict.fromkeys(key for row in metrics for key in row)
    if not keys.keys() & figures.CURVES:
        return []
    panels = [("Loss on the whole mix", figures.losses(metrics))]
    for key in keys:
        if key.startswith("held_out_loss/"):
            source = key.partition("/")[2]
            panels.append((f"Loss on {source}", figures.losses(metrics, f"/{source}")))
    return panels


def _context_plots(task: TaskResult) -> list[Panel]:
    """Plots the tokens' scores against the clip length, if they were probed at several lengths."""
    ours = [score for score in task.scores if score.descriptor in descriptors.TOKENS]
    if len({score.frames for score in ours}) < 2:
        return []
    return [("Validated scores and their 95% intervals", plots.context(ours))]


def _prediction_plots(task: TaskResult) -> list[Panel]:
    """Plots predicted against true motion, for each component of a regression target."""
    if task.truth is None or task.predicted is None:
        return []
    columns = zip(task.components, task.truth.T, task.predicted.T, strict=True)
    return [(name, plots.predictions(truth, predicted)) for name, truth, predicted in columns]


def _jpeg(frame: np.ndarray) -> bytes:
    """Encodes a frame, uint8 [H, W, 3], as a JPEG file."""
    return maps.encoded(Image.fromarray(frame), "JPEG")
