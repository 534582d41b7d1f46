"""`sdm table`: prints the scores of the paper's ablations, beside the published ones."""

import logging
from json import dumps
from pathlib import Path
from typing import Any

from sdm_jax.errors import UserError, printable
from sdm_jax.evaluation.probemotion.ablations import ALL_COLUMNS, VARIANTS, gather
from sdm_jax.reporting.terminal import columns

TITLES = dict(
    validated="Chosen on validation",
    best="Chosen on the test set, as in the paper, whose scores are in brackets",
)

log = logging.getLogger(__name__)


def run(folder: Path | None, variants: bool, json: bool) -> int:
    """Prints a folder's table, or lists the variants. A run that is left out gives status 2."""
    if variants == bool(folder):
        raise UserError("`sdm table` needs either a folder of runs, or --variants.")
    if not folder:
        overrides = {name: variant.overrides for name, variant in VARIANTS.items()}
        lines = (
            " ".join([name, *(f"--config.{key}={x}" for key, x in own.items())])
            for name, own in overrides.items()
        )
        print(dumps(overrides) if json else "\n".join(lines))
        return 0

    rows, problems = gather(folder)
    for line in problems:
        log.error("Left out %s", printable(line))
    if not rows:
        raise UserError(
            f"{folder}: holds no probed run as VARIANT/RUN, such as full/seed0. "
            "launch/ablations.sh makes them."
        )
    shown = [name for name in ALL_COLUMNS if any(name in row for row in rows.values())]
    print(dumps(rows) if json else "\n\n".join(_text(rows, shown, score) for score in TITLES))
    return 2 if problems else 0


def _text(rows: dict[str, dict[str, Any]], shown: list[str], score: str) -> str:
    lines = [["Variant", "Runs", *shown]]
    for name, row in rows.items():
        counts = sorted({cell["runs"] for cell in row.values()})
        cells = [_cell(row[column], score) if column in row else "" for column in shown]
        lines.append([printable(name), " or ".join(map(str, counts)), *cells])
    return f"{TITLES[score]} (MSE, or accuracy in %; mean ± standard deviation)\n{columns(lines)}"


def _cell(cell: dict[str, Any], score: str) -> str:
    number = "{:.2f}".format if cell["metric"] == "mse" else "{:.1f}".format
    text = " ± ".join(number(x) for x in cell[score].values() if x is not None)
    return (
        f"{text} [{number(cell['published'])}]" if score == "best" and cell["published"] else text
    )
