"""What every report shares: one HTML file that holds its pictures and needs no script."""

import importlib.resources
from collections.abc import Iterable
from pathlib import Path

from sdm_jax.files import write_atomically
from sdm_jax.reporting.markup import Html, image, tag

REPORT = "report.html"
HEAD = Html(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<link rel="icon" href="data:,">'
)


def write(path: Path, title: str, body: Iterable[Html]) -> None:
    style = Html((importlib.resources.files(__package__) / "style.css").read_text("utf-8"))
    head = tag("head", HEAD, tag("title", title), tag("style", style))
    page = tag("html", head, tag("body", *body), lang="en")
    # A file name that is not valid UTF-8 reaches here as lone surrogates.
    write_atomically(path, f"<!doctype html>\n{page}\n".encode(errors="backslashreplace"))


def section(anchor: str, title: str, *parts: Html) -> Html:
    """Nothing, if there are no parts."""
    return tag("section", tag("h2", title), *parts, id=anchor) if parts else Html()


def figure(svg: bytes, caption: str) -> Html:
    return tag("figure", tag("figcaption", caption), image(svg, "image/svg+xml", caption))


def note(text: str) -> Html:
    return tag("p", text, class_="note")
