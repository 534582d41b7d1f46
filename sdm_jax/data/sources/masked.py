"""Reads videos that have a mask for each image, in the layout of DAVIS and YouTube-VOS."""

import dataclasses
from pathlib import Path

import numpy as np
from PIL import Image

from sdm_jax.data.sources.download import walk
from sdm_jax.data.sources.footage import Footage, numbered_images
from sdm_jax.errors import UserError
from sdm_jax.video import images

IMAGES, MASKS = "JPEGImages", "Annotations"
VOID = 255  # This id marks pixels that the annotators left undecided.


@dataclasses.dataclass(frozen=True)
class MaskedVideo:
    """A folder of numbered images and the folder of their object masks."""

    name: str
    images: Path
    masks: Path
    rate: float  # The images' numbers rise by this much each second.
    test: bool

    def footage(self) -> Footage:
        return Footage(numbered_images(self.images), self.rate)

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
    for folder, subfolders, _ in walk(root):
        if IMAGES in subfolders and MASKS in subfolders:
            found.append(folder)
        subfolders[:] = [x for x in subfolders if x not in (IMAGES, MASKS)]
    return found
