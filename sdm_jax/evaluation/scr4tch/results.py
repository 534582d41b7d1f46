"""Holds the results of an evaluation."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Comparison(NamedTuple):
    """The model's value of one metric, beside the values of its baselines."""

    metric: str
    value: float
    baselines: Mapping[str, float]  # each baseline's value, by its name


@dataclasses.dataclass(frozen=True)
class Result:
    """The scores of one test on one set of data, with a note that says how to read them."""

    data: str
    test: str
    note: str
    scores: Sequence[Comparison]
    pictures: Mapping[str, bytes] = dataclasses.field(default_factory=dict)  # PNGs, by caption
