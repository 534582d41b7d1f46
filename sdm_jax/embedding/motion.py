"""A video's motion as a table and as a plot over time."""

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
from sdm_jax.reporting.page import BLUE, GREEN, GREY, ORANGE
from sdm_jax.sdm.readout import NEAR_CHANCE

Arrays = Mapping[str, np.ndarray]  # as `sdm embed` saves them
Probes = Mapping[str, Mapping[str, Any]]  # each one's `Readout.about`


def table(video: str, arrays: Arrays, probes: Probes) -> bytes:
    """Returns the CSV of a video's motion, with one row between each two frames."""
    rows = csv.writer(text := io.StringIO())
    names = [column["name"] for probe in probes.values() for column in probe["columns"]]
    rows.writerow(["video", "start_s", "end_s", *names, "cut", "readable"])
    name, times = printable(shown_name(video)), arrays["times"]
    for t, values in enumerate(np.hstack([arrays[of] for of in probes])):
        numbers = ["" if np.isnan(x) else f"{x:.5f}" for x in values]
        # The first release saved no cuts, and the second no steps.
        cut = int(np.isfinite(arrays["cuts"][t])) if "cuts" in arrays else ""
        readable = int(arrays["steps"][t] > 0) if "steps" in arrays else ""
        rows.writerow([name, f"{times[t]:.3f}", f"{times[t + 1]:.3f}", *numbers, cut, readable])
    return text.getvalue().encode("utf-8-sig")  # Excel needs the mark to read accents.


@matplotlib.style.context(["default", {"font.size": 9, "text.parse_math": False}])
def plot(video: str, arrays: Arrays, probes: Probes) -> bytes:
    """Returns a PNG of a video's motion, with a panel for each three columns."""
    times, cuts = arrays["times"], arrays.get("cuts", np.empty(0))
    motions = {of: arrays[of] for of in probes}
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
        for cut in np.unique(cuts[np.isfinite(cuts)]):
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
