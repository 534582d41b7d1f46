"""Reads a CSV of videos and their labels, as a spreadsheet saves it, and finds those videos."""

import collections
import functools
import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from sdm_jax.data.sources.folder import VIDEO_SUFFIXES, find_videos
from sdm_jax.data.tables import Rows, Sheet, folded, is_missing, is_number, read_sheet
from sdm_jax.errors import UserError, named
from sdm_jax.video.images import list_images

VIDEO_HEADER = re.compile(r"(video|clip|file|path)s?[ _-]?(file)?[ _-]?(name|path)?")
LABEL_HEADERS = ("label", "labels", "class", "category", "target", "predicted")
SAMPLE = 50  # This many rows are searched for the column of videos.
MOST_CODES = 10  # Whole numbers with at most this many different values are taken for classes.

log = logging.getLogger(__name__)


class Finder:
    """Finds videos by their paths from any of `folders`, or by their names under the first."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self.folders = folders

    def at(self, name: str) -> list[Path]:
        """Returns the video whose path is `name`, in a list that is empty if there is none."""
        for folder in self.folders if name else ():
            for spelling in (name, name.replace("\\", "/")):
                path = folder / os.path.expanduser(spelling)  # noqa: PTH111, as a Path may raise.
                try:
                    if path.is_file() or (path.is_dir() and list_images(path)):
                        return [path]
                except (OSError, UserError):
                    continue
        return []

    def matching(self, name: str) -> list[Path]:
        """Returns the video at `name`, or else every video whose path ends with it.

        Case is ignored then, and the suffix may be left out. An absolute path, as from another
        computer, matches if it ends with a video's whole path below the folder.
        """
        if found := self.at(name):
            return found
        written = PureWindowsPath(folded(name))  # It takes both kinds of slash.
        whole, endings = self._index
        if not written.anchor:
            return endings.get(written.parts, [])
        tails = (written.parts[i:] for i in range(len(written.parts)))
        return next((whole[tail] for tail in tails if tail in whole), [])

    @functools.cached_property
    def _index(self) -> tuple[dict[tuple[str, ...], list[Path]], ...]:
        """The videos under the first folder by their whole paths, and by each ending of those."""
        whole, endings = collections.defaultdict(list), collections.defaultdict(list)
        for path, files in find_videos(self.folders[0]):
            parts = tuple(map(folded, path.relative_to(self.folders[0]).parts))
            whole[parts].append(path)
            for name in {path.name, path.stem if files == [path] else path.name}:
                for i in range(len(parts)):
                    endings[*parts[i:-1], folded(name)].append(path)
        return whole, endings


class Labelled(NamedTuple):
    """A video with its label, which is a number or a class's index, and its group or ""."""

    video: Path
    label: float
    group: str


class Table(NamedTuple):
    """The labelled videos, the name of the label's column, and the classes, if it holds any."""

    rows: list[Labelled]
    column: str
    classes: list[str]


def read_table(
    path: Path,
    videos: Path | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    kind: str | None = None,
) -> Table:
    """Reads labelled videos from a CSV file, and leaves out the rows that have no label.

    Args:
        path: The CSV file.
        videos: The folder of the videos. Without it, they are sought beside the file, and then from
            the current folder.
        label_column: The header of the labels, or their column's number from 1.
        group_column: The same for a column that names groups of related videos.
        kind: "classes" or "numbers", or None to tell from the labels.

    Raises:
        UserError: If the file is unreadable or ambiguous, or names a video that is not there.
    """
    if videos and not videos.is_dir():
        raise UserError(f"--videos: {videos} is not a folder. Give the one that holds the videos.")
    finder = Finder([videos] if videos else [path.parent, Path()])
    with named(path):
        sheet = read_sheet(path)
        header, rows, video = _find_videos(sheet, finder)
        group = _named(header, group_column, "--group-column") if group_column else None
        label = _label_column(header, rows, label_column, taken=(video, group))
        cells = {line: row[label] for line, row in rows.items() if row[label] and row[video]}
        labels, classes = read_values(cells, kind, sheet)
        if not labels:
            raise UserError(f"has no labels in column {header[label] or label + 1}. Fill it in.")
        paths = _paths({line: rows[line][video] for line in labels}, finder)
        lines = _once_each(paths, labels)
    if unused := sorted(rows.keys() - labels.keys()):
        said = "%s: left out %d rows with no video or no label, such as line %d."
        log.warning(said, path, len(unused), unused[0])
    groups = {line: "" if group is None else folded(rows[line][group]) for line in lines}
    labelled = [Labelled(paths[line], labels[line], groups[line]) for line in lines]
    return Table(labelled, header[label] or "label", classes)


def _find_videos(sheet: Sheet, finder: Finder) -> tuple[list[str], Rows, int]:
    """Returns the header, which may be all blank, the rows below it, and the column of videos."""
    if (width := max(map(len, sheet.rows.values()), default=0)) < 2:
        raise UserError("has fewer than two columns. Give one of videos and one of labels.")
    rows = {line: row + [""] * (width - len(row)) for line, row in sheet.rows.items() if any(row)}
    sample = list(rows.values())[:SAMPLE]
    columns = range(width)

    def is_video_header(cell: str) -> bool:
        return bool(VIDEO_HEADER.fullmatch(folded(cell)))

    for find in (finder.at, finder.matching):  # Only the second has to search the folder.
        counts = [len({tuple(x) for row in sample if (x := find(row[i]))}) for i in columns]
        if 2 * max(counts) >= len(sample):
            break
    if not max(counts):
        raise UserError(
            f"names no video that is in {finder.folders[0].resolve()}. Give their folder with "
            "--videos."
        )
    # A column of row numbers also matches, if the videos are called 1.mp4, 2.mp4 and so on.
    headed = [any(is_video_header(row[i]) for row in sample) for i in columns]
    video = max(columns, key=lambda i: (counts[i] > 0 and headed[i], counts[i]))

    header, titles = 0, 0  # the header's line, and the last line above the videos
    for line, row in list(rows.items())[:SAMPLE]:
        if row[video].lower().endswith(VIDEO_SUFFIXES) or finder.at(row[video]):
            break
        if is_video_header(row[video]) and sum(map(bool, row)) > 1:
            header = titles = line
            break
        if finder.matching(row[video]):
            break
        header, titles = line if sum(map(bool, row)) > 1 else header, line
    kept = sheet.below(header) if header else rows
    body = {line: row for line, row in rows.items() if line > titles and line in kept}
    return rows.get(header, [""] * width), body, video


def _label_column(
    header: list[str], rows: Rows, wanted: str | None, taken: Sequence[int | None]
) -> int:
    if wanted:
        return _named(header, wanted, "--label-column")
    free = [i for i in range(len(header)) if i not in taken]
    known = [i for i in free if folded(header[i]) in LABEL_HEADERS]
    filled = [i for i in free if any(row[i] for row in rows.values())]
    choices = known or [i for i in filled if header[i]] or filled
    if not choices:
        raise UserError("has no labels. Put them in a column beside the videos.")
    if len(choices) > 1:
        names = ", ".join(header[i] or str(i + 1) for i in choices)
        raise UserError(f"has several columns ({names}). Choose one with --label-column.")
    return choices[0]


def _named(header: list[str], name: str, option: str) -> int:
    """Returns the index of the column that has this name, or this number from 1."""
    found = [i for i, cell in enumerate(header) if folded(cell) == folded(name)]
    found = found or [i for i in range(len(header)) if str(i + 1) == name]
    if len(found) != 1:
        names = ", ".join(cell or str(i + 1) for i, cell in enumerate(header))
        raise UserError(
            f"has {len(found) or 'no'} columns named {name!r}. Give {option} one of {names}, or "
            "a column's number."
        )
    return found[0]


def _paths(names: dict[int, str], finder: Finder) -> dict[int, Path]:
    found = {line: finder.matching(name) for line, name in names.items()}
    for line, paths in found.items():
        if len(paths) > 1:
            raise UserError(
                f"line {line}: {names[line]!r} may be {paths[0]} or {paths[1]}. Write more of "
                "its path."
            )
    if missing := [f"{names[line]!r} on line {line}" for line in found if not found[line]]:
        raise UserError(
            f"{len(missing)} of its {len(found)} videos are not in {finder.folders[0].resolve()}, "
            f"such as {', '.join(missing[:3])}. Correct or remove those rows, or give --videos."
        )
    return {line: paths[0] for line, paths in found.items()}


def _once_each(paths: dict[int, Path], labels: dict[int, float]) -> list[int]:
    """Returns the first line of each video. Raises UserError if its other lines disagree."""
    by_video = collections.defaultdict(list)
    for line, path in paths.items():
        by_video[os.path.realpath(path)].append(line)
    for first, *others in by_video.values():
        for line in others:
            if labels[line] != labels[first]:
                raise UserError(
                    f"lines {first} and {line} give {paths[line]} different labels. Keep one."
                )
    return [lines[0] for lines in by_video.values()]


def read_values(
    cells: Mapping[int, str], kind: str | None, sheet: Sheet
) -> tuple[dict[int, float], list[str]]:
    """Returns each label as a number or a class's index, and the classes' names if there are any.

    Labels that stand for a missing one are left out.

    Args:
        cells: The labels as they were written, by line.
        kind: "classes" or "numbers", or None to tell from the labels.
        sheet: The table that holds them.
    """
    signs = "+" in cells.values()  # Beside it, "-" is a class.
    cells = {line: x for line, x in cells.items() if not is_missing(x) or (signs and x == "-")}
    present = {line: x for line, x in cells.items() if folded(x) != "none"}  # It is also a class.
    words = [line for line, x in present.items() if not is_number(x)]
    if kind == "classes" or (not kind and 2 * len(words) >= len(present)):
        return _classes(cells)
    if words:
        raise UserError(
            f"line {words[0]}: {cells[words[0]]!r} is not a number. Correct it, or give "
            "--kind classes."
        )
    unit = "%" if all(x.endswith("%") for x in present.values()) else ""
    read = sheet.numbers({(line, 0): x.removesuffix(unit) for line, x in present.items()})
    numbers = {line: x for (line, _), x in read.items()}
    distinct = set(numbers.values())
    if not kind and len(distinct) <= MOST_CODES and all(x.is_integer() for x in distinct):
        return _classes({line: str(int(x)) for line, x in numbers.items()})
    return numbers, []


def _classes(cells: Mapping[int, str]) -> tuple[dict[int, float], list[str]]:
    """Joins spellings that differ only in case or spacing, under the most common of them."""
    spellings: dict[str, str] = {}
    for cell, _ in collections.Counter(cells.values()).most_common():
        spellings.setdefault(folded(cell), " ".join(cell.split()))
    indices = {key: i for i, key in enumerate(sorted(spellings))}
    return {line: indices[folded(x)] for line, x in cells.items()}, [spellings[x] for x in indices]
