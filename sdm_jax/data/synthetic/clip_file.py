"""One rendered clip with its true geometry, and the .npz file that holds it."""

import dataclasses
import io
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from sdm_jax.data.labels import Label
from sdm_jax.errors import UserError

FORMAT = 1

_STORED_AS = dict(
    frames=np.uint8,
    depth=np.float16,
    mask=np.bool_,
    camera_to_world=np.float64,
    intrinsics=np.float64,
    object_positions=np.float64,
    label=np.uint8,
)
# zipfile, zlib and NumPy raise one of these for a damaged file, depending on which bytes are wrong.
_DAMAGE_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    ValueError,
    RuntimeError,
    OSError,
)


@dataclasses.dataclass(frozen=True)
class RenderedClip:
    """A ray-cast clip of T frames, with its true depth, object mask, cameras and object path."""

    frames: np.ndarray  # uint8 [T, H, W, 3]
    depth: np.ndarray  # float32 [T, H, W], z along the optical axis
    mask: np.ndarray  # bool [T, H, W], true where the pixel's centre is on the object
    camera_to_world: np.ndarray  # [T, 4, 4]; camera x right, y down, z forward; world z up
    intrinsics: np.ndarray  # [3, 3] in pixels; the top left pixel's centre is (0.5, 0.5)
    object_positions: np.ndarray  # [T, 3] in the world; NaN in a static scene, which has no object
    label: Label


def encode(clip: RenderedClip) -> bytes:
    """Returns the bytes of the clip's .npz file."""
    return encode_fields(clip, _STORED_AS)


def encode_fields(clip: object, stored_as: Mapping[str, DTypeLike]) -> bytes:
    """Returns the bytes of an .npz file that holds some of a clip's attributes.

    `np.savez_compressed` is not used, because it has no choice of compression level and is slower.

    Args:
        clip: Any object that has the attributes that `stored_as` names.
        stored_as: The dtype in which to store each attribute.
    """
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, dtype in stored_as.items():
            member = io.BytesIO()
            np.save(member, np.asarray(getattr(clip, name), dtype), allow_pickle=False)
            # A ZipInfo has a fixed date, so equal clips give equal bytes.
            entry = zipfile.ZipInfo(f"{name}.npy")
            archive.writestr(entry, member.getvalue(), zipfile.ZIP_DEFLATED, compresslevel=1)
    return buffer.getvalue()


def read_clip(path: Path) -> RenderedClip:
    return RenderedClip(**read_fields(path, *_STORED_AS))


def read_fields(path: Path, *names: str) -> dict[str, Any]:
    """Reads the named fields of a clip file, with `depth` as float32 and `label` as a `Label`.

    `names` must include both of those.
    """
    arrays = _read_arrays(path, *names)
    return arrays | dict(
        depth=arrays["depth"].astype(np.float32), label=Label(int(arrays["label"]))
    )


def read_frames(path: Path) -> np.ndarray:
    """Reads a clip file's frames, uint8 [T, H, W, 3], without unpacking its other fields."""
    return _read_arrays(path, "frames")["frames"]


def _read_arrays(path: Path, *names: str) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            # Reading a member whole checks its CRC before NumPy parses it.
            members = {name: archive.read(f"{name}.npy") for name in names}
        return {name: np.load(io.BytesIO(m), allow_pickle=False) for name, m in members.items()}
    except FileNotFoundError as error:
        raise UserError(
            f"{path}: is not rendered yet. Run `sdm render` with this config."
        ) from error
    except PermissionError as error:
        raise UserError(f"{path}: {error.strerror}. Make it readable.") from error
    except _DAMAGE_ERRORS as error:
        raise UserError(
            f"{path}: is cut short or damaged. Delete it and run `sdm render` with this config."
        ) from error
