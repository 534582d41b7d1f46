"""The paper's ablations, and a table of the probed runs in FOLDER/VARIANT/RUN beside its scores.

No published score here was measured by this project.
"""

import collections
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sdm_jax.config import flatten
from sdm_jax.data.sources import registry
from sdm_jax.errors import UserError
from sdm_jax.evaluation.probemotion.evaluate import BALANCED, differing_keys
from sdm_jax.evaluation.probemotion.tables import PUBLISHED
from sdm_jax.evaluation.probemotion.tasks.classes import BY_FILM
from sdm_jax.sdm import loading, probe_results
from sdm_jax.sdm.probe_results import Score
from sdm_jax.training import workdir

# A column of the table is a task and the token that is probed.
COLUMNS = {
    "Kubric camera, p": ("kubric_camera", "primary"),
    "Kubric camera, r": ("kubric_camera", "residual"),
    "Kubric object, p": ("kubric_object", "primary"),
    "Kubric object, r": ("kubric_object", "residual"),
    "DL3DV": ("dl3dv", "primary"),
    "DAVIS": ("davis", "primary"),
    "YouTube-VOS": ("youtube_vos", "primary"),
    "CameraBench": ("camerabench", "primary"),
    "SSv2": ("ssv2", "primary"),
}
CAMERA_P, CAMERA_R, OBJECT_P, OBJECT_R, DL3DV, *_, SSV2 = COLUMNS

# The paper's columns, and then those of our own rendered tasks.
ALL_COLUMNS = COLUMNS | {
    f"{source.capitalize()} {of}, {token[0]}": (f"{source}_{of}", token)
    for source in ("synthetic", "world")
    for of in ("camera", "object")
    for token in ("primary", "residual")
}
# A task's scores from before its protocol changed lack this note.
PROTOCOL = dict(
    ssv2=(BALANCED, "SSv2 was not balanced by class"),
    camerabench=(BY_FILM, "CameraBench was not split by film"),
)


class Variant(NamedTuple):
    """One row of the paper's tables."""

    overrides: dict[str, Any]
    published: dict[str, float]  # by column


def _weight(weight: float, error: float, accuracy: float) -> Variant:
    return Variant({"loss.static_camera_weight": weight}, {OBJECT_R: error, SSV2: accuracy})


def _backbone(store: str, name: str, accuracy: float) -> Variant:
    return Variant({"features.backbone": name, "data.store": store}, {SSV2: accuracy})


_P, _R = PUBLISHED["SDM, p"], PUBLISHED["SDM, r"]
VARIANTS = {
    "full": Variant({}, dict(zip(COLUMNS, [_P[0], _R[0], _P[1], _R[1], *_P[2:]], strict=True))),
    "no_static_scene": Variant({"loss.static_scene": False}, {CAMERA_P: 0.18, CAMERA_R: 0.21}),
    "no_static_camera": Variant({"loss.static_camera": False}, {OBJECT_P: 0.14, OBJECT_R: 0.38}),
    "joint": Variant(
        {"model.joint": True}, {CAMERA_P: 0.19, CAMERA_R: 0.23, OBJECT_P: 0.16, OBJECT_R: 0.15}
    ),
    "no_real_video": Variant({"data.mix": "kubric"}, {DL3DV: 0.91, SSV2: 10.7}),
    "l1": Variant({"loss.distance": "l1"}, {OBJECT_R: 0.30}),
    "weight_0.1": _weight(0.1, 0.41, 25.1),
    "weight_0.25": _weight(0.25, 0.35, 24.3),
    "weight_1": _weight(1.0, 0.14, 17.7),
    "last_block": Variant(
        {"features.blocks": -1, "data.store": "last_block"}, {CAMERA_P: 0.50, DL3DV: 0.89}
    ),
    "mae": _backbone("mae", "facebook/vit-mae-base", 14.1),
    "siglip": _backbone("siglip", "google/siglip-base-patch16-224", 11.6),
    "dinov3": _backbone("dinov3", "facebook/dinov3-vitb16-pretrain-lvd1689m", 27.0),
}


def gather(folder: Path) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """Reads the scores that `sdm probe` saved in each run.

    Returns:
        Each variant's cells by column, and a message for each run that was left out. A cell has the
        number of `runs`, the `metric`, any `published` score, and the `mean` and `deviation` of the
        `validated` and of the `best` score.
    """
    runs: dict[str, list[tuple[dict[str, Any], list[Score]]]] = collections.defaultdict(list)
    problems = []
    for run in sorted(path.parent for path in folder.glob(f"*/*/{workdir.RECORD}")):
        try:
            config, scores = _read(run)
            for other, _ in runs[run.parent.name]:
                _check_is_another_seed(run, config, other)
            runs[run.parent.name].append((config, scores))
        except UserError as error:
            problems.append(str(error))
    names = [name for name in {**VARIANTS, **runs} if runs.get(name)]
    return {name: _row(name, [x for _, own in runs[name] for x in own]) for name in names}, problems


def _read(run: Path) -> tuple[dict[str, Any], list[Score]]:
    """Returns a finished run's config, and its scores at each task's standard clip length."""
    record, step = loading.read_run(run), workdir.saved_step(run)
    config = record["config"]
    if registry.PAPERS_MIX in record:
        raise UserError(f"{run}: was not trained on the paper's mix, whose data was absent.")
    if step < config["steps"]:
        raise UserError(f"{run}: is at step {step} of {config['steps']}. Finish it, and probe it.")
    if not (results := probe_results.restore_all(run, step, loading.load_run(run).digest)):
        raise UserError(f"{run}: has no scores for its last weights. Run `sdm probe` on it.")
    for result in results:
        note, fault = PROTOCOL.get(result.name, ("", ""))
        if note and not any(x.startswith(note) for x in result.notes):
            raise UserError(f"{run}: its {fault}. Run `sdm probe` again.")
    values = flatten(config)
    for key, wanted in (
        VARIANTS[run.parent.name].overrides if run.parent.name in VARIANTS else {}
    ).items():
        if key != "data.store" and values[key] not in (wanted, [wanted]):
            raise UserError(
                f"{run}: has {key}={values[key]}, but its folder is that of the variant with "
                f"{wanted}. Move it to a folder of another name."
            )
    return config, [score for result in results for score in result.scores if score.headline]


def _check_is_another_seed(run: Path, config: dict[str, Any], other: dict[str, Any]) -> None:
    if keys := differing_keys([config, other]):
        raise UserError(f"{run}: differs from the runs beside it in {', '.join(keys)}. Move it.")
    if config["seed"] == other["seed"]:
        raise UserError(f"{run}: has the seed of a run beside it. Move it.")


def _row(variant: str, scores: Sequence[Score]) -> dict[str, Any]:
    published = VARIANTS[variant].published if variant in VARIANTS else {}
    cells = {}
    for column, key in ALL_COLUMNS.items():
        if found := [x for x in scores if (x.task, x.descriptor) == key]:
            cells[column] = dict(
                runs=len(found),
                metric=found[0].metric,
                validated=_spread([x.validated for x in found]),
                best=_spread([x.best for x in found]),
                published=published.get(column),
            )
    return cells


def _spread(values: Sequence[float]) -> dict[str, float | None]:
    deviation = statistics.stdev(values) if len(values) > 1 else None
    return dict(mean=statistics.fmean(values), deviation=deviation)
