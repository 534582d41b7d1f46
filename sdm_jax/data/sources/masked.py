"""Reads DAVIS 2017 and YouTube-VOS, whose videos have a mask for each image.

DAVIS's `val` is the probe's test split, since test-dev has masks for first frames only. In
YouTube-VOS, only `train` has masks past an object's first frame, so that is split 70/30.
"""

import dataclasses
from pathlib import Path

import numpy as np
from PIL import Image

from sdm_jax.data.sources import download
from sdm_jax.data.sources.download import Download, Footage
from sdm_jax.errors import UserError, named_damage
from sdm_jax.video import images

IMAGES, MASKS = "JPEGImages", "Annotations"
VOID = 255  # This id marks pixels that the annotators left undecided.

DAVIS = Download(
    "davis",
    "DAVIS 2017 TrainVal (480p) from davischallenge.org",
    f"{{{IMAGES},{MASKS}}}/480p/NAME/ and ImageSets/2017/{{train,val}}.txt",
)
DAVIS_FPS = 24.0  # The download does not state it.
RESOLUTIONS = ("480p", "Full-Resolution")

YOUTUBE_VOS = Download(
    "youtube_vos",
    "the train split of YouTube-VOS from youtube-vos.org",
    f"train/{{{IMAGES},{MASKS}}}/NAME/ and train/meta.json",
)
# The numbers in the names count at this rate. Only every fifth image is there.
YOUTUBE_VOS_FPS = 30.0


@dataclasses.dataclass(frozen=True)
class MaskedVideo:
    """A folder of numbered images and the folder of their object masks."""

    name: str
    images: Path
    masks: Path
    rate: float  # The images' numbers rise by this much each second.
    test: bool

    def footage(self) -> Footage:
        return Footage(download.numbered_images(self.images), self.rate)

    def mask(self, image: Path) -> np.ndarray | None:
        """Reads an image's object ids, uint8 [H, W] with 0 for the background.

        It returns None if the image has no mask.
        """
        path = self.masks / f"{image.stem}.png"
        try:
            with Image.open(path) as mask:
                images.check_frame_size(path, *mask.size)
                if mask.mode != "P":
                    raise UserError(
                        f"{path}: has no palette, so no object ids: it was converted, or is from "
                        "DAVIS 2016. Fetch the original masks."
                    )
                return np.asarray(mask)
        except FileNotFoundError:
            return None
        except UserError:
            raise
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise UserError(f"{path}: cannot be read ({error}). Fetch it again.") from error


def find_sets(root: Path) -> list[Path]:
    """Returns the folders under `root` that hold both images and masks."""
    found = []
    for folder, subfolders, _ in download.walk(root):
        if IMAGES in subfolders and MASKS in subfolders:
            found.append(folder)
        subfolders[:] = [x for x in subfolders if x not in (IMAGES, MASKS)]
    return found


def read_davis(setting: str) -> list[MaskedVideo]:
    """Lists the videos of `train` and `val`, given the folder in `config.data.davis`."""
    root = DAVIS.root(setting)
    sets = find_sets(root)
    found = [folder for folder in sets if (folder / "ImageSets/2017/train.txt").is_file()]
    if not found and (old := [x for x in sets if (x / "ImageSets/480p").is_dir()]):
        raise UserError(
            f"config.data.davis: {old[0]} is DAVIS 2016, which has other splits and does not tell "
            f"objects apart. Download {DAVIS.origin}."
        )
    top = DAVIS.only(root, f"ImageSets/2017/train.txt beside {IMAGES} and {MASKS}", found)
    sizes = [x for x in RESOLUTIONS if (top / IMAGES / x).is_dir() and (top / MASKS / x).is_dir()]
    if not sizes:
        raise DAVIS.absent(f"{top} has no images with masks in {' or '.join(RESOLUTIONS)}")
    train, val = (_read_names(top / f"ImageSets/2017/{split}.txt") for split in ("train", "val"))
    if both := train & val:
        raise UserError(
            f"{top / 'ImageSets/2017'}: train.txt and val.txt both list {min(both)}. "
            "Restore the official lists."
        )
    images, masks = top / IMAGES / sizes[0], top / MASKS / sizes[0]
    return [MaskedVideo(x, images / x, masks / x, DAVIS_FPS, x in val) for x in sorted(train | val)]


def _read_names(path: Path) -> set[str]:
    """Reads a list of sequence names into lower case, in which the dataset spells them all."""
    names = set(download.read_text(path).lower().split())
    if not names or not all(name.replace("-", "").replace("_", "").isalnum() for name in names):
        raise UserError(f"{path}: must list one sequence name on each line. Fetch it again.")
    return names


def read_youtube_vos(setting: str) -> list[MaskedVideo]:
    """Lists the videos of `train`, given the folder in `config.data.youtube_vos`."""
    root = YOUTUBE_VOS.root(setting)
    found = [x for x in find_sets(root) if "train" in x.absolute().name.lower()]
    top = YOUTUBE_VOS.only(root, f"train folder with {IMAGES} and {MASKS}", found)
    with named_damage(f'{top / "meta.json"}: has no table of "videos". Fetch it again.'):
        names = sorted(download.read_json(top / "meta.json")["videos"].keys())
    return [
        MaskedVideo(x, top / IMAGES / x, top / MASKS / x, YOUTUBE_VOS_FPS, download.in_test(x))
        for x in names
    ]
