"""Scores and times taggers on the same clips, in one run."""

import contextlib
import logging
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from sdm_jax.data.sources.folder import find_videos
from sdm_jax.errors import UserError
from sdm_jax.evaluation.tagging import clips, flow
from sdm_jax.reporting.progress import Progress
from sdm_jax.reporting.terminal import columns
from sdm_jax.sdm.tagging import similarity
from sdm_jax.sdm.tagging.shots import check_can_tag, rows_of, split_videos
from sdm_jax.sdm.tagging.tags import STATIC, Tags
from sdm_jax.sdm.trained import Encoder

CUT_TOLERANCE = 0.5  # seconds
NEIGHBOURS = 5

Shots = list[tuple[float, Tags]]  # each one's start and tags
Scores = dict[str, float | None]

log = logging.getLogger(__name__)


def evaluate(
    model: Encoder, folder: Path, stills: int, fixed: Path | None, baselines: bool
) -> dict[str, Scores]:
    """Returns the scores of the model and of optical flow. docs/tagging.md defines them.

    Args:
        model: The model whose tags are scored.
        folder: Videos, whose first frames are the stills that the camera moves over.
        stills: How many to take. Each gives seven clips, and one that joins it to the next.
        fixed: Videos of moving objects from fixed cameras, if there are any.
        baselines: Whether optical flow is scored too.
    """
    check_can_tag(model)
    unmoved = sorted(path for path, _ in find_videos(fixed)) if fixed else []
    if fixed and not unmoved:
        raise UserError(f"--fixed: {fixed} holds no videos. Give a folder of them.")
    outlines: dict[Path, np.ndarray] = {}
    features = model.config.features
    taggers: dict[str, Callable[[Iterable[Path]], Iterator[Shots]]] = dict(
        model=lambda paths: _with_model(model, paths, outlines)
    )
    if baselines:
        taggers["optical flow"] = lambda x: flow.tag_videos(x, features.fps, features.image_size)

    with tempfile.TemporaryDirectory(prefix="sdm-tags-") as scratch:
        moves, joined = _write_clips(folder, stills, Path(scratch))
        paths, table = [*moves, *joined, *unmoved], {}
        for name, tagger in taggers.items():
            list(tagger(paths[:1]))  # This compiles.
            began = time.perf_counter()
            with contextlib.closing(Progress(paths, f"Tagging with {name}")) as progress:
                found = dict(zip(paths, tagger(progress), strict=True))
            seconds = (time.perf_counter() - began) / len(paths)
            table[name] = _scores(found, moves, joined, unmoved) | dict(seconds_per_clip=seconds)
    table["model"]["precision_at_5"] = _precision(outlines, moves, model.model.matching)
    return table


def as_text(table: Mapping[str, Scores]) -> str:
    """Returns the scores with one column for each tagger."""
    rows = [
        [name, *("-" if (x := row.get(name)) is None else f"{x:.3f}" for row in table.values())]
        for name in table["model"]
    ]
    return columns([["", *table], *rows])


def _write_clips(folder: Path, stills: int, scratch: Path) -> tuple[dict[Path, str], list[Path]]:
    """Returns each clip of one move with its tag, and the clips that join two of those."""
    rng = np.random.default_rng(0)
    moves: dict[Path, str] = {}
    joined, previous = [], None
    for i, still in enumerate(clips.stills(folder, stills)):
        filmed = {move: clips.film(still, move, rng) for move in clips.MOVES}
        moves |= {clips.write(scratch / f"{i}-{x}.mp4", filmed[x]): x for x in filmed}
        chosen = filmed[rng.choice(list(filmed))]
        if previous:
            joined.append(clips.write(scratch / f"{i}-joined.mp4", previous + chosen))
        previous = chosen
    return moves, joined


def _with_model(
    model: Encoder, paths: Iterable[Path], outlines: dict[Path, np.ndarray]
) -> Iterator[Shots]:
    """Tags videos as `sdm tag` does, and keeps the outline of each one's longest shot."""
    for video in split_videos(model, paths):
        if video.error:
            raise video.error
        longest = max((shot.tokens for shot in video.shots), key=len)
        outlines[video.path] = similarity.outline(np.array(longest)[:, 0])
        rows = rows_of(model, video)
        yield [(row["start_s"], Tags._make(row[key] for key in Tags._fields)) for row in rows]


def _scores(
    found: Mapping[Path, Shots],
    moves: Mapping[Path, str],
    joined: Sequence[Path],
    unmoved: Sequence[Path],
) -> Scores:
    def fraction(paths: Iterable[Path], is_right: Callable[[Path, Tags], bool]) -> float | None:
        """A clip counts only if it is one shot, and that one's tags are right."""
        right = [len(found[x]) == 1 and is_right(x, found[x][0][1]) for x in paths]
        return float(np.mean(right)) if right else None

    cuts = [[start for start, _ in found[path][1:]] for path in joined]
    placed = [len(x) == 1 and abs(x[0] - clips.SECONDS) <= CUT_TOLERANCE for x in cuts]
    return dict(
        camera=fraction(moves, lambda path, tags: tags.camera == moves[path]),
        objects_still=fraction(moves, lambda _, tags: tags.objects == "still"),
        fixed_static=fraction(unmoved, lambda _, tags: tags.camera == STATIC),
        fixed_moving=fraction(unmoved, lambda _, tags: tags.objects == "moving"),
        cuts=float(np.mean(placed)) if placed else None,
    )


def _precision(
    outlines: Mapping[Path, np.ndarray], moves: Mapping[Path, str], matching: bool
) -> float:
    """Returns the fraction of each clip's nearest others, by `sdm similar`, that share its move."""
    stacked, names = np.array([outlines[path] for path in moves]), np.array(list(moves.values()))
    same = []
    for i, query in enumerate(stacked):
        distances = similarity.direction_distances(stacked, query, "primary", matching)
        distances[i] = np.inf
        same.append(names[np.argsort(distances)[:NEIGHBOURS]] == names[i])
    return float(np.mean(same))
