"""`sdm evaluate`: scores a model's readings against true motion, beside three baselines."""

import collections
import logging
from collections.abc import Iterator, Mapping, Sequence
from json import dumps
from pathlib import Path

from tqdm import tqdm

from sdm_jax.errors import UserError, printable
from sdm_jax.evaluation.footage import clips, readers, scores
from sdm_jax.evaluation.footage.clips import LabelledClip
from sdm_jax.evaluation.footage.shots import evaluate as evaluate_tags
from sdm_jax.reporting.terminal import columns
from sdm_jax.sdm.loading import load

MAX_SCENES, MAX_COVER = 10_000, 0.7

log = logging.getLogger(__name__)


def run(
    folder: Path | None,
    model: str | None,
    world: int,
    cover: float,
    no_baselines: bool,
    each: bool,
    json: bool,
    shots: Path | None = None,
) -> int:
    """Scores every good clip and its mirror image. Bad clips are named, and give status 2."""
    if shots:
        if folder or world:
            raise UserError("--shots: its table names the videos. Give no FOLDER and no --world.")
        table = evaluate_tags(load(model), shots, baselines=not no_baselines)
        text = columns(list(zip(*_rows("", table), strict=True)))
        print(dumps(dict(scores=table)) if json else text)
        return 0
    if bool(folder) == bool(world) or not 0 <= world <= MAX_SCENES:
        raise UserError(f"Give either a FOLDER, or --world with 1 to {MAX_SCENES:,} scenes.")
    if not 0 <= cover <= MAX_COVER or (cover and folder):
        raise UserError(f"--cover: goes with --world, and is a share from 0 to {MAX_COVER}.")
    labelled, failed = clips.list_labelled(folder) if folder else [], []

    def readable() -> Iterator[LabelledClip]:
        for pair in labelled:
            try:
                yield clips.read_labelled(*pair)
            except UserError as error:
                failed.append(pair)
                log.error("Skipped %s", printable(str(error)))

    if not (encoder := load(model)).probes:
        raise UserError(f"{model}: has no readouts or probes to score. `sdm probe` fits probes.")
    methods = dict(model=readers.model_reader(encoder))
    if not no_baselines:
        matcher = encoder if encoder.config.model.matching else load()
        methods["no motion"] = readers.no_motion
        methods["untrained matching"] = readers.untrained_matching(matcher)
        methods["optical flow"] = readers.optical_flow
    found: dict[str, dict[str, list]] = collections.defaultdict(lambda: {x: [] for x in methods})
    source = readable() if folder else clips.world_clips(world, cover)
    for clip in tqdm(source, "Evaluating", world or len(labelled), unit="clip", mininterval=1):
        for shown in (clip, clip.mirrored()):
            for name, read in methods.items():
                found[clip.sequence][name].append((shown.truth, read(shown.frames)))
    if not found:
        raise UserError(f"{folder}: none of its videos could be scored.")

    overall = {x: scores.scores([y for group in found.values() for y in group[x]]) for x in methods}
    by_sequence = {
        sequence: {name: scores.scores(pairs) for name, pairs in group.items()}
        for sequence, group in (found.items() if each else ())
    }
    if json:
        print(dumps(dict(scores=overall) | (dict(sequences=by_sequence) if each else {})))
    else:
        tables = [*by_sequence.items(), ("all", overall)]
        print(*(columns(_rows(printable(title), x)) for title, x in tables), sep="\n\n")
    return 2 if failed else 0


def _rows(title: str, table: Mapping[str, Mapping[str, float | None]]) -> list[Sequence[str]]:
    rows = [
        [name, *("-" if x is None else f"{x:.3f}" for x in row.values())]
        for name, row in table.items()
    ]
    return [[title, *table["model"]], *rows]
