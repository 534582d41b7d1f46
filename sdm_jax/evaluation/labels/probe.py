"""A probe that was fitted to a user's labels, its file, and the tables of its predictions."""

import csv
import dataclasses
import io
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from scipy.special import softmax

from sdm_jax.errors import UserError, check_format, named_damage, printable
from sdm_jax.evaluation.labels import fitting
from sdm_jax.evaluation.labels.descriptors import TOKENS, Described
from sdm_jax.files import check_unedited, shown_name, write_atomically, write_output
from sdm_jax.sdm.trained import Encoder

FORMAT_VERSION = 1
FILE = "probe.json"

_HEADER = re.compile(rb"(\xef\xbb\xbf)?video,(label,split,group,)?predicted(,confidence)?\r?\n")
_FORMULA = re.compile(r"[=@]|[+-](?![\d.]*$)")


@dataclasses.dataclass(frozen=True, eq=False)
class Probe:
    """A linear map from one descriptor of a video to its label.

    Attributes:
        model: Where the model was loaded from, or None for the built-in one.
        digest: That model's digest. The probe means nothing for any other model's tokens.
        descriptor: The name of the descriptor that it reads.
        classes: The names of the K classes, or none if the labels are numbers.
        weights: The weights [D + 1, K] or [D + 1, 1], with the bias last.
    """

    model: str | None
    digest: str
    descriptor: str
    classes: list[str]
    weights: np.ndarray

    @property
    def columns(self) -> list[str]:
        """The names of what `cells` returns."""
        return ["predicted", "confidence"] if self.classes else ["predicted"]

    def cells(self, described: Described) -> list[str | float]:
        """Returns a video's number, or its class with that class's probability."""
        outputs = fitting.apply(self.weights, described[self.descriptor])
        if not self.classes:
            return [float(f"{outputs[0]:.8g}")]
        return [self.classes[outputs.argmax()], round(float(softmax(outputs).max()), 3)]

    def check(self, model: Encoder, folder: Path) -> None:
        """Raises UserError unless the probe, which is from `folder`, was fitted with this model."""
        if model.digest != self.digest:
            raise UserError(
                f"{folder}: was fitted with the model {self.model or 'builtin'} when its digest "
                f"was {self.digest}, and this model's is {model.digest}. Give that model with "
                "--model, or fit the probe again."
            )
        if len(self.weights) != 1 + model.model.width * (4 if self.descriptor == "both" else 2):
            raise _damaged(folder)

    def save(self, folder: Path) -> None:
        """Writes the probe into a folder."""
        fields = dict(format=FORMAT_VERSION) | dataclasses.asdict(self)
        write_atomically(folder / FILE, json.dumps(fields, default=np.ndarray.tolist).encode())

    @classmethod
    def restore(cls, folder: Path) -> "Probe":
        """Reads a folder's probe. Raises UserError if it is missing, damaged or too new."""
        try:
            data = (folder / FILE).read_bytes()
        except OSError as error:
            raise UserError(
                f"{folder / FILE}: {error.strerror}. Give --probe the folder that "
                "`sdm probe --labels` wrote."
            ) from error
        with named_damage(str(_damaged(folder))):
            fields = json.loads(data)
            check_format(folder / FILE, fields.pop("format"), FORMAT_VERSION)
            probe = cls(**fields | dict(weights=np.array(fields["weights"], float)))
            _, outputs = probe.weights.shape
            whole = outputs == (len(probe.classes) or 1) and np.isfinite(probe.weights).all()
            if not (whole and probe.descriptor in TOKENS and isinstance(probe.model or "", str)):
                raise ValueError
        return probe


def _damaged(folder: Path) -> UserError:
    return UserError(f"{folder / FILE}: is damaged. Fit it again with `sdm probe --labels`.")


def write_predictions(
    path: Path, columns: Sequence[str], rows: Iterable[Sequence[Path | str | float]]
) -> None:
    """Writes a CSV in which no name or class can be taken for a spreadsheet's formula."""
    writer = csv.writer(text := io.StringIO())
    writer.writerow(columns)
    writer.writerows(map(_cell, row) for row in rows)
    write_output(path, text.getvalue().encode("utf-8-sig"))  # Excel needs the mark for accents.


def check_replaceable(path: Path) -> None:
    """Raises UserError unless whatever is at `path` is an unedited table of predictions."""
    check_unedited(path, lambda data: not data or bool(_HEADER.match(data)))


def _cell(value: Path | str | float) -> str | float:
    if isinstance(value, Path):
        return printable(shown_name(value))
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
