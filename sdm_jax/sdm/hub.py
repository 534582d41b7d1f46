"""Finds an export on disk or on the Hugging Face hub, and reads and checks its files."""

import contextlib
import functools
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from sdm_jax.errors import UserError, check_format

# Format 2 adds matching, warping, network readouts, and a backbone that is given only by its name.
EXPORT_FORMAT = 2
CONFIG, WEIGHTS, MODULE, CARD = "config.json", "model.safetensors", "modeling_sdm.py", "README.md"
# This entry of the config tells transformers which classes of the module to load.
AUTO_MAP = dict(AutoConfig="modeling_sdm.SDMConfig", AutoModel="modeling_sdm.SDMModel")


def is_hub_name(name: str) -> bool:
    """Returns whether the name has the form OWNER/NAME and is not under runs/ or models/."""
    return bool(re.fullmatch(r"(?!runs/|models/)\w[\w.-]*/[\w.-]+", name))


def fetch(
    name: str | os.PathLike[str],
    *,
    subfolder: str = "",
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | Path | None = None,
    local_files_only: bool = False,
) -> Path:
    """Returns the `subfolder` of the folder `name`, or else of the Hugging Face model OWNER/NAME.

    The other arguments are those of the hub's `snapshot_download`.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        return path / subfolder
    absent = f"{name}: no such folder"
    # A mistyped runs/NAME must not fetch a stranger's model.
    if not is_hub_name(str(name)) or path.parent.exists():
        raise UserError(
            f"{absent}. Give a work directory, an export, or a Hugging Face name. In a checkout "
            "of sdm_jax, `make model` builds models/quick. The package has `builtin` and `small`."
        )
    import huggingface_hub

    download = functools.partial(
        huggingface_hub.snapshot_download,
        str(name),
        allow_patterns=[Path(subfolder, x).as_posix() for x in (CONFIG, WEIGHTS)],
        revision=revision,
        token=token,
        cache_dir=cache_dir,
    )
    try:
        return Path(download(local_files_only=local_files_only), subfolder)
    except Exception as error:  # The hub does not wrap its HTTP client's errors, such as a proxy's.
        with contextlib.suppress(OSError, ValueError):
            return Path(download(local_files_only=True), subfolder)
        raise UserError(
            f"{absent}, and Hugging Face gave no such model ({type(error).__name__}). Check the "
            "name, the network and `hf auth login`."
        ) from error


def read_config(folder: Path) -> dict[str, Any]:
    """Returns an export's config.json. Raises UserError if it is missing, damaged or too new."""
    path = folder / CONFIG
    try:
        config = json.loads(path.read_bytes())
        version = config["format"] if config["model_type"] == "sdm" else None
    except (OSError, ValueError, KeyError, TypeError):
        version = None
    if not isinstance(version, int):
        raise UserError(f"{path}: is missing, damaged or not an SDM's. Give a `sdm export` folder.")
    check_format(path, version, EXPORT_FORMAT)
    return config


def check_replaceable(folder: Path) -> None:
    """Raises UserError if an export would overwrite files that are not an earlier export's."""
    if existing := [x for x in (CONFIG, WEIGHTS, MODULE, CARD) if (folder / x).exists()]:
        try:
            read_config(folder)
        except UserError as error:
            raise UserError(
                f"{folder}: has a {existing[0]} that is not from an export. Give another folder."
            ) from error


def checksum(path: Path) -> str:
    """Returns the SHA-256 of a file, as `sha256sum` prints it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_weights(path: Path, config: dict[str, Any]) -> None:
    """Raises ValueError unless the file has the checksum in its config. Format 1 stores none."""
    if "sha256" in config and checksum(path) != config["sha256"]:
        raise ValueError(f"{path} fails its checksum")


def damaged_weights(folder: Path) -> UserError:
    """Returns the error to raise when an export's weights cannot be used."""
    return UserError(
        f"{folder / WEIGHTS}: is missing, cut short, damaged, or does not match {CONFIG}. Copy "
        "both again from the same export."
    )
