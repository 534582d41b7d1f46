"""Writes the gallery of a tagged folder: one HTML page that needs no server, and its pictures."""

import io
import os
import re
import urllib.parse
from collections.abc import Iterable, Sequence
from pathlib import Path

import jinja2
import numpy as np
from PIL import Image

from sdm_jax.embedding.library import GALLERY, Record
from sdm_jax.errors import printable
from sdm_jax.files import write_atomically, write_output
from sdm_jax.sdm.tagging.shots import KEPT_FRAMES
from sdm_jax.sdm.tagging.tags import MOVES, STATIC
from sdm_jax.video.cuts import Picture

PICTURES = "pictures"
CELL = (256, 144)  # pixels, for each frame of a strip
TEMPLATE = Path(__file__).with_name("gallery.html")
FIELDS = (
    *("shot", "start_s", "end_s", "camera", "objects", "moves", "steadiness", "tracking"),
    *("camera_speed", "object_speed", "shake", "confidence"),
)


def write_strip(folder: Path, checksum: str, shot: int, pictures: Sequence[Picture]) -> str:
    """Saves KEPT_FRAMES of a shot's pictures side by side, and returns the path within `folder`.

    The video's `checksum` names the file, together with the number of the `shot`.
    """
    width, height = CELL
    strip = Image.new("RGB", (KEPT_FRAMES * width, height))
    for cell, t in enumerate(np.linspace(0, len(pictures) - 1, KEPT_FRAMES).round().astype(int)):
        sides = np.array(pictures[t].shape[::-1])
        across, down = (sides * (CELL / sides).min()).round().clip(1).astype(int).tolist()
        image = Image.fromarray(pictures[t].frame).resize((across, down), Image.Resampling.BILINEAR)
        strip.paste(image, (cell * width + (width - across) // 2, (height - down) // 2))
    strip.save(buffer := io.BytesIO(), "JPEG", quality=70)
    name = f"{PICTURES}/{checksum[:2]}/{checksum}-{shot}.jpg"
    write_atomically(folder / name, buffer.getvalue(), shared=True)
    return name


def remove_strips(folder: Path, names: Iterable[str]) -> None:
    """Deletes the pictures that `write_strip` gave these names."""
    for name in names:
        if re.fullmatch(rf"{PICTURES}/\w*/\w*-\d+\.jpg", name):
            (folder / name).unlink(missing_ok=True)


def holds_strips(folder: Path, path: Path) -> bool:
    """Whether `path` is one of a tagged folder's own folders of pictures, and so is no video."""
    return path.parent == (folder / PICTURES).resolve() and len(path.name) == 2


def write(folder: Path, records: Iterable[Record]) -> None:
    """Writes the page. Its script draws only the shots that are scrolled to."""
    videos: list[list[str]] = []
    shots = []
    for record in records:
        # The link is relative, so that the folder and its videos can be moved together.
        path = os.path.relpath(record["content"][0], folder.resolve())
        link = "./" + urllib.parse.quote(os.fsencode(path))
        for row in record["rows"]:
            picture = record["pictures"][row["shot"]] if record["pictures"] else None
            shots.append([len(videos), picture, *(row.get(field) for field in FIELDS)])
        videos.append([printable(record["rows"][0]["video"]), link])
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    page = environment.from_string(TEMPLATE.read_text("utf-8")).render(
        name=printable(folder.resolve().name),
        moves=[STATIC, *MOVES],
        frames=KEPT_FRAMES,
        data=dict(fields=["video", "picture", *FIELDS], videos=videos, shots=shots),
    )
    write_output(folder / GALLERY, page.encode())
