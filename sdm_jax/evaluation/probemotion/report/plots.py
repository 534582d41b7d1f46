"""Draws the plots of probe scores in a run's report, each as an SVG file of one panel."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from sdm_jax.evaluation.probemotion.report.descriptors import TOKENS
from sdm_jax.reporting.figures import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    add_legend,
    new_axes,
    styled,
    to_svg,
)
from sdm_jax.sdm.probes.results import Score

COLOURS = dict(primary=BLUE, residual=ORANGE, both=GREEN)
MARKERS = dict(primary="o", residual="s", both="^")
SCORE_AXIS = dict(mse="MSE (lower is better)", accuracy="accuracy, % (higher is better)")


@styled
def tokens(camera: Mapping[str, Score], moving_object: Mapping[str, Score]) -> bytes:
    """Plots the scores of p and r side by side, on a camera task and on an object task.

    Each argument holds one task's scores by descriptor.
    """
    axes = new_axes("", SCORE_AXIS["mse"])
    for token, shift in (("primary", -0.19), ("residual", 0.19)):
        positions, scores = np.arange(2) + shift, [camera[token], moving_object[token]]
        heights = [x.validated for x in scores]
        axes.bar(positions, heights, 0.36, color=COLOURS[token], label=TOKENS[token])
        axes.vlines(positions, [x.low for x in scores], [x.high for x in scores], color="black")
    axes.axhline(1, color=GREY, linestyle=":", label="chance")
    axes.set_xticks([0, 1], ["camera motion", "object motion"])
    add_legend(axes, columns=3)
    return to_svg(axes)


@styled
def context(scores: Sequence[Score]) -> bytes:
    """Plots one task's scores for the model's tokens against the number of frames in a clip."""
    axes = new_axes("frames", SCORE_AXIS[scores[0].metric])
    for token, name in TOKENS.items():
        rows = [(x.frames, x.validated, x.low, x.high) for x in scores if x.descriptor == token]
        if rows:
            frames, value, low, high = np.array(sorted(rows)).T
            colour, marker = COLOURS[token], MARKERS[token]
            axes.fill_between(frames, low, high, color=colour, alpha=0.15, linewidth=0)
            axes.plot(frames, value, color=colour, marker=marker, markersize=4, label=name)
    axes.set_xticks(sorted({x.frames for x in scores}))
    add_legend(axes, columns=3)
    return to_svg(axes)


@styled
def predictions(truth: np.ndarray, predicted: np.ndarray) -> bytes:
    """Plots one component's predicted values [M] against its true values [M], on equal axes."""
    axes = new_axes("true", "predicted", size=(2.3, 2.1), box=(0.3, 0.23, 0.65, 0.71))
    opacity = min(0.8, 8 / math.sqrt(len(truth)))
    # The dots are rasterised, since thousands of vector dots would make the page large and slow.
    axes.scatter(truth, predicted, 6, color=BLUE, alpha=opacity, linewidths=0, rasterized=True)
    limits = [*axes.get_xlim(), *axes.get_ylim()]
    span = min(limits), max(limits)
    axes.plot(span, span, ":", color=GREY)
    axes.set(xlim=span, ylim=span)
    axes.locator_params(nbins=3)
    return to_svg(axes)
