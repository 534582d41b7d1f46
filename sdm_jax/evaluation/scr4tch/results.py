"""What an evaluation finds."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Comparison(NamedTuple):
    metric: str
    value: float
    baselines: Mapping[str, float]  # by name


@dataclasses.dataclass(frozen=True)
class Result:
    """One test on one set of data."""

    data: str
    test: str
    note: str
    scores: Sequence[Comparison]
    pictures: Mapping[str, bytes] = dataclasses.field(default_factory=dict)  # PNGs, by caption
