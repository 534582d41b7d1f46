"""Reads one scene's folder in Kubric's standard layout, whoever rendered it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sdm_jax.data import images
from sdm_jax.data.kubric.motion import Motion
from sdm_jax.data.video import pick_by_time
from sdm_jax.errors import UserError

METADATA = "metadata.json"
LAYOUT = f"a folder per scene, with {METADATA} and rgba_00000.png, rgba_00001.png and so on"


class Metadata(NamedTuple):
    motion: Motion
    splits: frozenset[str]  # the splits that the scene's flags name, for it and for its assets


def read_metadata(folder: Path) -> Metadata:
    """Reads a scene's motion and splits from the metadata.json in its folder."""
    path, advice = folder / METADATA, "Delete the scene's folder, and render it again."
    try:
        content = json.loads(path.read_bytes())
        facts, camera, objects = content["metadata"], content["camera"], content["instances"]
        for track in (camera, *objects):
            count = len(track["positions"])
            if count != facts["num_frames"]:
                raise ValueError(f"it has {count} poses for {facts['num_frames']} frames")
        motion = Motion.from_kubric(
            facts["frame_rate"],
            camera["positions"],
            camera["quaternions"],
            [body["positions"] for body in objects],
            [body["quaternions"] for body in objects],
        )
        flags = dict(content.get("flags", {}))
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. {advice}") from error
    except KeyError as error:
        raise UserError(f"{path}: has no entry {error}. {advice}") from error
    except (TypeError, ValueError) as error:
        raise UserError(f"{path}: is not Kubric's metadata ({error}). {advice}") from error
    splits = frozenset(str(value) for key, value in flags.items() if key.endswith("split"))
    return Metadata(motion, splits)


def frame_files(folder: Path, motion: Motion) -> list[Path]:
    """Returns the paths of a scene's frames.

    The names come from the metadata and not from a listing, so that a lost frame is an error and
    does not shift the later frames in time.
    """
    return [folder / f"rgba_{t:05d}.png" for t in range(len(motion.times))]


def iter_frames(folder: Path, fps: float, size: int) -> Iterator[np.ndarray]:
    """Yields a scene's frames as uint8 [size, size, 3] at `fps`, whatever its own rate."""
    motion = read_metadata(folder).motion
    for file in pick_by_time(zip(motion.times, frame_files(folder, motion), strict=True), fps):
        yield np.array(images.resize_image(images.read_image(file), size, size))
