"""Draws the plots of a report, each as an SVG file of one panel that fits a phone.

Names that users chose go in the page's captions and never in a plot, where `$` would start
mathematical notation.
"""

import io
import math
from collections.abc import Mapping, Sequence
from typing import cast

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

Metrics = Sequence[Mapping[str, float]]  # These are the rows of a run's metrics.jsonl.
Panel = tuple[str, bytes]  # A plot is passed to a template as its caption and its SVG file.

CURVE_POINTS = 400
# These are Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#777777"
# Each logged metric that is plotted has a label, a colour and a line style.
CURVES = dict(
    loss=("training", "#b5b5b5", "-"),
    held_out_loss=("held out", BLUE, "-"),
    held_out_shuffled=("shuffled tokens", ORANGE, "--"),
    held_out_no_change=("no change", GREY, ":"),
)

# This decorator starts from the defaults, so that a user's matplotlibrc does not reach the report.
styled = matplotlib.style.context(
    [
        "default",
        {
            "font.size": 9,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "legend.frameon": False,
            "svg.fonttype": "none",
            "svg.hashsalt": "sdm",  # The same results give the same file.
        },
    ]
)


def loss_curves(metrics: Metrics) -> list[Panel]:
    """Plots the loss on the whole mix and on each source, if any loss was logged."""
    keys = dict.fromkeys(key for row in metrics for key in row)
    if not keys.keys() & CURVES:
        return []
    panels = [("Loss on the whole mix", losses(metrics))]
    for key in keys:
        if key.startswith("held_out_loss/"):
            source = key.partition("/")[2]
            panels.append((f"Loss on {source}", losses(metrics, f"/{source}")))
    return panels


@styled
def losses(metrics: Metrics, suffix: str = "") -> bytes:
    """Plots each of the CURVES that was logged against the step, and returns an SVG file.

    Args:
        metrics: The logged rows. At least one must hold a finite value of one of the CURVES.
        suffix: The ending of one source's metrics, such as "/ssv2", to plot only those.
    """
    axes = new_axes("step", "loss")
    for key, (name, colour, line) in CURVES.items():
        logged = ((row["step"], row.get(key + suffix, math.nan)) for row in metrics)
        points = [(step, value) for step, value in logged if math.isfinite(value)]
        if points:
            style = line + ("o" if len(points) <= 20 else "")  # A line alone hides a lone point.
            axes.plot(
                *downsample(np.array(points)).T, style, color=colour, label=name, markersize=3
            )
    # An untrained model's loss is so high that it would flatten the gaps between the curves.
    steps, values = np.concatenate([curve.get_xydata() for curve in axes.lines]).T
    settled = values[steps >= steps.max() / 10]
    if margin := 0.08 * np.ptp(settled):
        axes.set_ylim(settled.min() - margin, settled.max() + margin)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    add_legend(axes, columns=2)
    return to_svg(axes)


def downsample(points: np.ndarray) -> np.ndarray:
    """Reduces points [M, 2] to at most [CURVE_POINTS, 2] by averaging neighbours."""
    return np.array([x.mean(0) for x in np.array_split(points, min(len(points), CURVE_POINTS))])


def new_axes(
    x: str,
    y: str,
    size: tuple[float, float] = (3.6, 2.8),
    box: tuple[float, float, float, float] = (0.18, 0.16, 0.78, 0.68),
) -> Axes:
    """Returns the axes of a new figure with one panel.

    The margins are fixed, because a layout engine would draw every figure twice.

    Args:
        x: The label of the horizontal axis.
        y: The label of the vertical axis.
        size: The figure's width and height in inches.
        box: The panel's left, bottom, width and height, as fractions of the figure.
    """
    return Figure(size).add_axes(box, xlabel=x, ylabel=y)


def add_legend(axes: Axes, columns: int) -> None:
    """Puts a legend above the panel."""
    axes.legend(ncols=columns, loc="lower center", bbox_to_anchor=(0.5, 1), borderaxespad=0)


def to_svg(axes: Axes) -> bytes:
    """Returns the figure that holds these axes as an SVG file."""
    buffer = io.BytesIO()
    cast(Figure, axes.figure).savefig(buffer, format="svg", dpi=200, metadata=dict(Date=None))
    return buffer.getvalue()
