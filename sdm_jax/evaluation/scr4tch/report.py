"""An evaluation as a run's report, as JSON and as text."""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from sdm_jax.errors import printable
from sdm_jax.evaluation.scr4tch.results import Comparison, Result
from sdm_jax.reporting import figures, page
from sdm_jax.reporting.markup import Html, details, image, join, table, tag
from sdm_jax.reporting.terminal import columns
from sdm_jax.scr4tch.trained import Trained

FORMAT_VERSION = 1


def write(
    path: Path, name: str, model: Trained, metrics: figures.Metrics, results: Sequence[Result]
) -> None:
    config = model.config
    body = [
        tag("h1", name),
        tag(
            "p",
            f"Scr4tch of width {config.model.width} at step {model.step:,} of {config.steps:,}, "
            f"trained on clips of {config.data.frames} frames at {config.features.image_size} "
            "pixels. Every figure was measured on this run. None is the authors', and none can be "
            "compared with theirs.",
        ),
        details("The whole config", tag("pre", json.dumps(config.to_dict(), indent=2))),
    ]
    for i, (data, group) in enumerate(itertools.groupby(results, lambda x: x.data)):
        body.append(page.section(f"data{i}", data, *itertools.chain(*map(_result, group))))
    if metrics:
        curve = page.figure(figures.losses(metrics), "Loss")
        note = page.note("It jumps where terms come in: at stage 2, and when Gaussians are drawn.")
        body.append(page.section("training", "Training", tag("div", curve, class_="panels"), note))
    page.write(path, f"Scr4tch: {name}", body)


def as_json(step: int, results: Sequence[Result]) -> bytes:
    rows = [dict(data=x.data, test=x.test, **y._asdict()) for x in results for y in x.scores]
    return json.dumps(dict(format=FORMAT_VERSION, step=step, scores=rows), indent=1).encode()


def as_text(result: Result) -> str:
    rows = [(f"  {x.metric}", _number(x.value), ", ".join(_rivals(x))) for x in result.scores]
    return f"{printable(result.data)}: {result.test}\n{columns(rows)}"


def _result(result: Result) -> Iterator[Html]:
    yield tag("h3", result.test[0].upper() + result.test[1:])
    yield page.note(result.note)
    rows = (
        [x.metric, tag("b", _number(x.value)), join(tag("small", y) for y in _rivals(x))]
        for x in result.scores
    )
    yield table(["", "Scr4tch", "Baselines"], rows)
    for caption, png in result.pictures.items():
        picture = image(png, "image/png", caption)
        yield tag("figure", tag("figcaption", caption), picture, class_="wide")


def _rivals(score: Comparison) -> list[str]:
    return [f"{name} {_number(x)}" for name, x in score.baselines.items()]


def _number(value: float) -> str:
    return f"{value:.2f}" if abs(value) >= 10 else f"{value:.3f}"
