"""A video's motion as a table and as a plot over time. Axes: T frames, K a probe's columns."""

import csv
import io
import textwrap
from collections.abc import Mapping
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure

from sdm_jax.errors import printable
from sdm_jax.files import shown_name
from sdm_jax.reporting.figures import BLUE, GREEN, GREY, ORANGE
from sdm_jax.sdm.readout import NEAR_CHANCE

Motions = Mapping[str, np.ndarray]  # [T - 1, K], by "camera" and "object"
Probes = Mapping[str, Mapping[str, Any]]  # each one's `Readout.about`


def table(
    video: str, times: np.ndarray, motions: Motions, probes: Probes, cuts: np.ndarray | None = None
) -> bytes:
    """Returns the CSV of a video's motion, with one row between each two of `times` [T].

    `cuts` [T - 1] holds the time of the cut within each row, or NaN. None means that they are
    unknown.
    """
    rows = csv.writer(text := io.StringIO())
    names = [column["name"] for of in motions for column in probes[of]["columns"]]
    rows.writerow(["video", "start_s", "end_s", *names, "cut"])
    name = printable(shown_name(video))
    numbers = np.column_stack([times[:-1], times[1:], *motions.values()])
    marks = [""] * len(numbers) if cuts is None else np.isfinite(cuts).astype(int).tolist()
    for (start, end, *values), mark in zip(numbers, marks, strict=True):
        rows.writerow([name, f"{start:.3f}", f"{end:.3f}", *(f"{x:.5f}" for x in values), mark])
    return text.getvalue().encode("utf-8-sig")  # Excel needs the mark to read accents.


@matplotlib.style.context(["default", {"font.size": 9, "text.parse_math": False}])
def plot(
    video: str, times: np.ndarray, motions: Motions, probes: Probes, cuts: np.ndarray | None = None
) -> bytes:
    """Returns a PNG of a video's motion over `times` [T], with a panel for each three columns."""
    panels = [(of, i) for of, x in motions.items() for i in range(0, x.shape[1], 3)]
    height = 1.3 + 1.8 * len(panels)
    figure = Figure((9, height))
    margins = dict(left=0.12, right=0.72, top=1 - 0.4 / height, bottom=1.25 / height)
    stack = figure.subplots(len(panels), sharex=True, squeeze=False, gridspec_kw=margins)[:, 0]
    for axes, (of, first) in zip(stack, panels, strict=True):
        for i, colour in enumerate((BLUE, ORANGE, GREEN), first):
            column = probes[of]["columns"][i]
            label = f"{column['name'].removeprefix(f'{of}_')} (MSE {column['mse']:.2f})"
            line = ":" if column["mse"] > NEAR_CHANCE else "-"
            values = np.append(motions[of][:, i], motions[of][-1, i])
            axes.step(times, values, line, where="post", color=colour, label=label)
        for cut in () if cuts is None else cuts[np.isfinite(cuts)]:
            axes.axvline(cut, color="black", linestyle="--", linewidth=0.8)
        axes.axhline(0, color=GREY, linewidth=0.5)
        axes.set_ylabel(f"{of}, {'degrees' if first else 'units'}\nper {times[1]:g} s")
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    stack[0].set_title(ascii(video)[1:-1][-90:] if _lacks_glyphs(video) else video[-90:])
    stack[-1].set_xlabel("seconds")
    notes = [
        f"{of.title()}: fitted on {x['fitted_on']}. Axes: {x['axes']}. Unit: {x['unit']}."
        for of, x in probes.items()
    ]
    notes.append("MSE is on that data's test clips. 1 is chance, and dotted lines are near it.")
    caption = "\n".join(textwrap.fill(note, 150) for note in notes)
    figure.text(0.02, 0.06 / height, caption, color=GREY, fontsize=8, va="bottom")
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=100)
    return buffer.getvalue()


def _lacks_glyphs(name: str) -> bool:
    """Whether a name goes beyond Matplotlib's font, which has Latin, Greek and Cyrillic."""
    return not name.isprintable() or max(name) > "\u04ff"
