"""Writes a run's report: one HTML file that holds its own pictures and needs no script.

Each model has a Jinja template that extends templates/base.html and is built from the macros in
templates/macros.html. Every value is escaped, so no name or note can become markup.
"""

import base64
from pathlib import Path
from typing import Any

import jinja2
from ml_collections import ConfigDict

from sdm_jax.files import write_atomically
from sdm_jax.reporting import figures

REPORT = "report.html"
SHARED_TEMPLATES = Path(__file__).with_name("templates")


def write(
    path: Path,
    template: Path,
    name: str,
    config: ConfigDict,
    step: int,
    metrics: figures.Metrics,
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
        curves=figures.loss_curves(metrics),
        curve_points=figures.CURVE_POINTS,
        **variables,
    )
    # A file name that is not valid UTF-8 reaches here as lone surrogates.
    write_atomically(path, page.lstrip().encode(errors="backslashreplace"))


def _data_uri(data: bytes, media_type: str) -> str:
    """Returns a URI that holds the data itself, so that the page needs no other file."""
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
