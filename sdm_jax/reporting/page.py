"""Writes a run's report: one HTML file that holds its own pictures and needs no script.

Each model has a Jinja template that extends templates/base.html and is built from the macros in
templates/macros.html. Every value is escaped, so no name or note can become markup.

Each plot is an SVG file of one panel that fits a phone. Names that users chose go in the captions
and never in a plot, where `$` would start mathematical notation.
"""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import jinja2
import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from ml_collections import ConfigDict

from sdm_jax.files import write_atomically

REPORT = "report.html"
SHARED_TEMPLATES = Path(__file__).with_name("templates")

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


def write(
    path: Path,
    template: Path,
    name: str,
    config: ConfigDict,
    step: int,
    metrics: Metrics,
    **variables: Any,
) -> None:
    """Renders a model's template and writes the page atomically.

    Args:
        path: The HTML file to write.
        template: The model's template. It can import the shared templates and those beside it.
        name: The run's name, for the title and the heading.
        config: The run's config, which the page shows in full.
        step: The training step of the weights that were scored.
        metrics: The rows of the run's metrics.jsonl, whose losses the page plots.
        **variables: Whatever else the template reads. To read one that is missing is an error.
    """
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template.parent, SHARED_TEMPLATES]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(data_uri=_data_uri, thousands="{:,}".format)
    page = environment.get_template(template.name).render(
        name=name,
        config=config,
        step=step,
        curves=loss_curves(metrics),
        curve_points=CURVE_POINTS,
        **variables,
    )
    # A file name that is not valid UTF-8 reaches here as lone surrogates.
    write_atomically(path, page.lstrip().encode(errors="backslashreplace"))


def _data_uri(data: bytes, media_type: str) -> str:
    """Returns a URI that holds the data itself, so that the page needs no other file."""
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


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
