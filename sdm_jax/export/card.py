"""Writes an export's model card, which says what it was trained on and what was measured."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sdm_jax.sdm.readout import NEAR_CHANCE
from sdm_jax.sdm.run_readouts import KUBRIC, RAY_CAST, WORLD

SOURCES = dict(
    synthetic=RAY_CAST,
    kubric=KUBRIC,
    world=WORLD,
    ssv2="Something-Something v2",
    dl3dv="DL3DV-10K",
    tfds="a TFDS dataset",
    videos="the trainer's own videos",
    features="the trainer's own extracted features",
)
USE = """```python
from modeling_sdm import SDM  # pip install torch safetensors numpy pillow av

motion = SDM.from_pretrained(".").encode("clip.mp4")
motion.primary, motion.residual  # a row for each pair of neighbouring frames
```

`transformers.AutoModel.from_pretrained(".", trust_remote_code=True)` gives the same model."""
USE_IN_JAX = """```python
import sdm_jax

model = sdm_jax.load(".")  # which downloads the backbone
motion = model.encode("clip.mp4")
motion.primary, motion.residual  # a row for each pair of neighbouring frames
```"""


def text(config: dict[str, Any]) -> str:
    """Returns the model card in Markdown, given the content of the export's config.json."""
    training, has_backbone = config["training"], "backbone_digest" not in config
    size = " x ".join(map(str, np.atleast_1d(config["image_size"])))
    parts = [
        "---\npipeline_tag: feature-extraction\ntags: [video, motion, sdm]\n---",
        "# Structured Dynamics Model",
        f"It gives two tokens of width {training['config']['model']['width']} for each pair of "
        f"frames, at {config['fps']:g} fps and {size} pixels: a primary one "
        "(usually the camera) and a residual one (usually objects). It was trained with sdm_jax, "
        'an independent implementation of "Self-Supervised Learning of Structured Dynamics from '
        "Videos\". These are not that paper's weights.",
        *_additions(training["config"]["model"]),
        USE if has_backbone else USE_IN_JAX,
        "## Training",
        *_training(training),
        "## Measured scores",
        *_scores(training),
        *_probes(config["probes"]),
        "## Terms",
        f"The code is under Apache-2.0. The weights {'include' if has_backbone else 'need'} the "
        "frozen backbone, "
        f"{_code(training['config']['features']['backbone'])}; its terms and the data's apply.",
    ]
    return "\n\n".join(parts) + "\n"


def _additions(model: dict[str, Any]) -> Iterator[str]:
    """Yields a paragraph on our additions to the paper's architecture, if the model uses any."""
    options = ("pair_mixing", "matching", "warping")
    used = [key.replace("_", " ") for key in options if model.get(key)]
    if used:
        yield f"It uses {' and '.join(used)}, which sdm_jax adds to the paper's architecture."


def _training(training: dict[str, Any]) -> Iterator[str]:
    """Yields paragraphs on how the model was trained, starting with any model that it came from."""
    if training["parent"]:
        yield from _training(training["parent"])
    config = training["config"]
    data = "; ".join(
        SOURCES[name] + (f" ({share} of each batch)" if share != "1" else "")
        for name, share in training["data"].items()
    )
    yield (
        f"{'Then fine-tuned' if training['parent'] else 'Trained'} for {training['step']:,} steps "
        f"of {config['batch_size']} clips of {config['data']['frames']} frames, on {data}."
    )
    if training.get("changed_in_pytorch"):
        yield "Then changed in PyTorch, on data that was not recorded."
    elif not training["parent"] and training["data"].keys() <= {"synthetic", "kubric", "world"}:
        yield "**That training saw no real video.**"


def _scores(training: dict[str, Any]) -> Iterator[str]:
    """Yields paragraphs on the held-out loss, and a table of the ProbeMotion scores."""
    if held := training["held_out"]:
        yield (
            f"The held-out loss is {held['held_out_loss']:.3f}, against "
            f"{held['held_out_shuffled']:.3f} with tokens shuffled between clips."
        )
    if not (scores := training["scores"]):
        yield "ProbeMotion was not run on these weights."
        return
    yield (
        "Linear probes, picked on validation clips and scored on test clips, with 95% intervals. "
        "An MSE near 1 is chance; accuracy is in percent. Frozen is the best of the backbone alone."
    )
    rows = []
    for task, metric in {x["task"]: x["metric"] for x in scores}.items():
        by_name = {x["descriptor"]: x for x in scores if x["task"] == task}
        frozen = [x for name, x in by_name.items() if name.startswith(("cls_", "mean_"))]
        best = (min if metric == "mse" else max)(frozen, key=lambda x: x["validated"])
        shown = (by_name["primary"], by_name["residual"], best)
        cells = [f"{x['validated']:.2f} ({x['low']:.2f} to {x['high']:.2f})" for x in shown]
        rows.append([task, metric, *cells])
    yield _table(["Task", "Metric", "Primary", "Residual", "Frozen"], rows)


def _probes(probes: dict[str, Any]) -> Iterator[str]:
    """Yields a paragraph and a table of errors for each readout."""
    for of, probe in probes.items():
        kind = "readout, a small network," if "network" in probe else "probe"
        yield (
            f"The {of} {kind} was fitted on {probe['fitted_on']}. Its axes are {probe['axes']}, "
            f"and its unit of length is {probe['unit']}."
        )
        rows = [
            [x["name"], f"{x['mse']:.2f}" + ", near chance" * (x["mse"] > NEAR_CHANCE)]
            for x in probe["columns"]
        ]
        yield _table(["Column", "MSE"], rows)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _code(name: str) -> str:
    """Formats a user's text as inline code, so that Markdown does not interpret it."""
    return "`" + re.sub(r"[`\s]", " ", name) + "`"
