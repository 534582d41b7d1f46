"""Reads DAVIS 2017.

`val` is the probe's test split, since test-dev has masks for first frames only.
"""

from pathlib import Path

from sdm_jax.data.sources.download import Download, read_text
from sdm_jax.data.sources.masked import IMAGES, MASKS, MaskedVideo, find_sets
from sdm_jax.errors import UserError

DOWNLOAD = Download(
    "davis",
    "DAVIS 2017 TrainVal (480p) from davischallenge.org",
    f"{{{IMAGES},{MASKS}}}/480p/NAME/ and ImageSets/2017/{{train,val}}.txt",
)
FPS = 24.0  # The download does not state it.
RESOLUTIONS = ("480p", "Full-Resolution")


def read(setting: str) -> list[MaskedVideo]:
    """Lists the videos of `train` and `val`, given the folder in `config.data.davis`."""
    root = DOWNLOAD.root(setting)
    sets = find_sets(root)
    found = [folder for folder in sets if (folder / "ImageSets/2017/train.txt").is_file()]
    if not found and (old := [x for x in sets if (x / "ImageSets/480p").is_dir()]):
        raise UserError(
            f"config.data.davis: {old[0]} is DAVIS 2016, which has other splits and does not tell "
            f"objects apart. Download {DOWNLOAD.origin}."
        )
    top = DOWNLOAD.only(root, f"ImageSets/2017/train.txt beside {IMAGES} and {MASKS}", found)
    sizes = [x for x in RESOLUTIONS if (top / IMAGES / x).is_dir() and (top / MASKS / x).is_dir()]
    if not sizes:
        raise DOWNLOAD.absent(f"{top} has no images with masks in {' or '.join(RESOLUTIONS)}")
    train, val = (_read_names(top / f"ImageSets/2017/{split}.txt") for split in ("train", "val"))
    if both := train & val:
        raise UserError(
            f"{top / 'ImageSets/2017'}: train.txt and val.txt both list {min(both)}. "
            "Restore the official lists."
        )
    images, masks = top / IMAGES / sizes[0], top / MASKS / sizes[0]
    return [MaskedVideo(x, images / x, masks / x, FPS, x in val) for x in sorted(train | val)]


def test_names(setting: str) -> set[str]:
    """Returns the names of the videos that test the probe."""
    return {video.name for video in read(setting) if video.test}


def _read_names(path: Path) -> set[str]:
    """Reads a list of sequence names into lower case, in which the dataset spells them all."""
    names = set(read_text(path).lower().split())
    if not names or not all(name.replace("-", "").replace("_", "").isalnum() for name in names):
        raise UserError(f"{path}: must list one sequence name on each line. Fetch it again.")
    return names
