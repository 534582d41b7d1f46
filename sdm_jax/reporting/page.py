"""Writes a run's report: one HTML file that holds its own pictures and needs no script.

Each model has a Jinja template that extends templates/base.html and is built from the macros in
templates/macros.html. Every value is escaped, so no name or note can become markup.
"""

from pathlib import Path
from typing import Any

import jinja2
from ml_collections import ConfigDict

from sdm_jax.files import write_atomically
from sdm_jax.reporting.markup import FILTERS

REPORT = "report.html"
SHARED_TEMPLATES = Path(__file__).with_name("templates")


def write(path: Path, template: Path, name: str, config: ConfigDict, **variables: Any) -> None:
    """Renders a model's template and writes the page atomically.

    Args:
        path: The HTML file to write.
        template: The model's template. It can import the shared templates and those beside it.
        name: The run's name, for the title and the heading.
        config: The run's config, which the page shows in full.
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
    environment.filters.update(FILTERS)
    page = environment.get_template(template.name).render(name=name, config=config, **variables)
    # A file name that is not valid UTF-8 reaches here as lone surrogates.
    write_atomically(path, page.lstrip().encode(errors="backslashreplace"))
