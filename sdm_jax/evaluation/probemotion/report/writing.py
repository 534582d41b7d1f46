"""One SDM run's report: its probes, its training and its predictions."""

import io
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from sdm_jax.evaluation.probemotion.report import plots, published, tables
from sdm_jax.evaluation.probemotion.report.descriptors import TOKENS, label, ordered, shortlist
from sdm_jax.reporting import figures, page
from sdm_jax.reporting.markup import Html, details, image, join, tag
from sdm_jax.sdm.probes.results import Results, Sample, Summary, TaskResult

SCENES = ("synthetic", "world", "kubric")  # Each has the tasks X_camera and X_object.


def write_report(
    path: Path,
    name: str,
    config: ConfigDict,
    step: int,
    metrics: list[dict[str, float]],
    results: Results,
    summary: Sequence[Summary] = (),
    pictures: Mapping[str, bytes] | None = None,
) -> None:
    """Writes the report of the run `name`, probed at `step`.

    Args:
        metrics: The rows of its metrics.jsonl.
        summary: Means over all the runs that were probed with it, if there were several.
        pictures: JPEGs of the model's predictions, by caption.
    """
    body = [
        *_header(name, config, step),
        page.section("probes", "Probes", *_probes(results)),
        page.section("tokens", "p against r", *_tokens(results)),
        page.section("training", "Training", *_training(metrics)),
        page.section("predictions", "Predictions", *_predictions(pictures or {})),
        page.section("runs", "Over several runs", *_runs(summary)),
        *(page.section(task.name, task.name, *_task(task)) for task in results.tasks),
        page.section("skipped", "Skipped tasks", *_skipped(results)),
        page.section("published", "Published on other data", *_published()),
    ]
    page.write(path, f"SDM: {name}", body)


def _header(name: str, config: ConfigDict, step: int) -> Iterator[Html]:
    yield tag("h1", name)
    yield tag(
        "p",
        f"A Structured Dynamics Model of width {config.model.width} at step {step:,} of "
        f"{config.steps:,}, trained on clips of {config.data.frames} frames with seed "
        f"{config.seed}. Its features come from {config.features.backbone} at "
        f"{config.features.image_size} pixels. The primary token p is meant to hold the dominant "
        "motion, usually the camera's, and the residual token r what is left.",
    )
    yield details("The whole config", tag("pre", json.dumps(config.to_dict(), indent=2)))


def _probes(results: Results) -> Iterator[Html]:
    if not results.tasks:
        yield tag("p", "No task was probed, so nothing here shows that the tokens hold motion.")
        return
    yield tag(
        "p",
        "Linear probes, scored on test clips. MSE is on standardised targets, so about 1 means "
        "that nothing was learned. ",
        tag("b", "Validated"),
        " scores use the learning rate and epoch that did best on validation clips, and come with "
        "a 95% bootstrap interval. ",
        tag("b", "Best"),
        " scores follow the paper and pick both on the test clips, which flatters them.",
    )
    yield tables.overview(results.tasks)
    yield page.note(
        "Validated scores. Untrained is this model with random weights; frozen is the backbone "
        "alone. Each is the strongest of its kind on the test clips."
    )


def _tokens(results: Results) -> Iterator[Html]:
    standard = {t.name: {x.descriptor: x for x in t.scores if x.headline} for t in results.tasks}
    panels = []
    for scenes in SCENES:
        pair = [standard.get(f"{scenes}_{moving}", {}) for moving in ("camera", "object")]
        if all({"primary", "residual"} <= scores.keys() for scores in pair):
            panels.append(page.figure(plots.tokens(*pair), f"p against r on {scenes} scenes"))
    if panels:
        yield tag("p", "If the tokens divide the work, p is lower on camera and r on object.")
        yield tag("div", *panels, class_="panels")
        yield page.note("Validated scores; black lines are 95% intervals.")


def _predictions(pictures: Mapping[str, bytes]) -> Iterator[Html]:
    if pictures:
        yield tag(
            "p",
            "On the first test clip. ",
            tag("code", "sdm visualize"),
            " draws these for any video.",
        )
    for caption, jpeg in pictures.items():
        yield tag("figure", image(jpeg, "image/jpeg", caption), class_="wide")


def _runs(summary: Sequence[Summary]) -> Iterator[Html]:
    if not summary:
        return
    yield tag(
        "p",
        f"Mean ± sample deviation over {summary[0].runs} runs, at each task's standard clip "
        "length. The other sections describe one run.",
    )
    for task, metric in {x.task: x.metric for x in summary}.items():
        rows = [x for x in summary if x.task == task]
        yield tag("h3", f"{task} ({tables.METRICS[metric]})")
        yield tables.summaries(shortlist(rows))
        yield details("Every descriptor and length", tables.summaries(ordered(rows)))


def _training(metrics: figures.Metrics) -> Iterator[Html]:
    keys = dict.fromkeys(key for row in metrics for key in row)
    if not keys.keys() & figures.CURVES:
        yield tag("p", "No losses were logged.")
        return
    sources = [key.partition("/")[2] for key in keys if key.startswith("held_out_loss/")]
    panels = [page.figure(figures.losses(metrics), "Loss on the whole mix")]
    panels += [page.figure(figures.losses(metrics, f"/{x}"), f"Loss on {x}") for x in sources]
    if "held_out_shuffled" in keys:
        yield tag(
            "p",
            "Watch the gap to shuffled tokens, where each held-out clip gets those of another. "
            "A model can beat predicting no change by blurring, with tokens that hold nothing.",
        )
    yield tag("div", *panels, class_="panels")
    yield page.note(
        "The first tenth of the steps may lie off the scale. Long curves are averaged down to "
        f"{figures.CURVE_POINTS} points."
    )


def _task(task: TaskResult) -> Iterator[Html]:
    rows = shortlist(task.scores)
    scoring = f", of {rows[0].frames} frames; {tables.METRICS[rows[0].metric]}" if rows else ""
    yield tag("p", f"{task.train_clips:,} training and {task.test_clips:,} test clips{scoring}.")
    if task.notes:
        yield tag("ul", *(tag("li", note) for note in task.notes))
    yield tables.scores(rows)
    yield details("Every descriptor and length", tables.all_scores(ordered(task.scores)))

    ours = [x for x in task.scores if x.descriptor in TOKENS]
    if len({x.frames for x in ours}) > 1:
        yield tag("h3", "Score against context length")
        panel = page.figure(plots.context(ours), "Validated scores and their 95% intervals")
        yield tag("div", panel, class_="panels")
    if task.truth is not None and task.predicted is not None:
        yield tag("h3", "Predicted against true motion")
        columns = zip(task.components, task.truth.T, task.predicted.T, strict=True)
        panels = [page.figure(plots.predictions(x, y), component) for component, x, y in columns]
        yield tag("div", *panels, class_="panels small")
        yield page.note(
            f"From {label(task.token)}. Each dot is a test clip, in the target's units."
        )
    if task.samples:
        yield tag("h3", "Sample clips")
        yield join(_sample(sample, task.components) for sample in task.samples)


def _sample(sample: Sample, components: Sequence[str]) -> Html:
    frames = (image(_jpeg(x), "image/jpeg", f"frame {i + 1}") for i, x in enumerate(sample.frames))
    parts = [tag("figcaption", sample.name), tag("div", *frames, class_="frames")]
    if len(sample.truth):
        parts.append(tables.motion(sample, components))
    return tag("figure", *parts, class_="clip")


def _skipped(results: Results) -> Iterator[Html]:
    for task, why in results.skipped.items():
        yield tag("h3", task)
        yield tag("pre", why)


def _published() -> Iterator[Html]:
    yield tag(
        "p",
        "These figures were not measured here. They are from ",
        tag("cite", published.TITLE),
        ", for its full-size model on its own clips and splits, so they cannot be compared "
        "directly with those above. Each is a best score, picked on the test clips: MSE, or "
        "accuracy in %.",
    )
    yield tables.paper()


def _jpeg(frame: np.ndarray) -> bytes:
    """Of uint8 [H, W, 3]."""
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "JPEG", quality=85)
    return buffer.getvalue()
