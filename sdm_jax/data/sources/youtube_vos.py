"""Reads YouTube-VOS.

Only `train` has masks past an object's first frame, so that is split 70/30.
"""

from sdm_jax.data.sources.download import Download, read_json
from sdm_jax.data.sources.masked import IMAGES, MASKS, MaskedVideo, find_sets
from sdm_jax.data.sources.split import in_test
from sdm_jax.errors import UserError

DOWNLOAD = Download(
    "youtube_vos",
    "the train split of YouTube-VOS from youtube-vos.org",
    f"train/{{{IMAGES},{MASKS}}}/NAME/ and train/meta.json",
)
FPS = 30.0  # The numbers in the names count at this rate. Only every fifth image is there.


def read(setting: str) -> list[MaskedVideo]:
    """Lists the videos of `train`, given the folder in `config.data.youtube_vos`."""
    root = DOWNLOAD.root(setting)
    found = [x for x in find_sets(root) if "train" in x.absolute().name.lower()]
    top = DOWNLOAD.only(root, f"train folder with {IMAGES} and {MASKS}", found)
    try:
        names = sorted(read_json(top / "meta.json")["videos"].keys())
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(
            f'{top / "meta.json"}: has no table of "videos". Fetch it again.'
        ) from error
    return [MaskedVideo(x, top / IMAGES / x, top / MASKS / x, FPS, in_test(x)) for x in names]


def test_names(setting: str) -> set[str]:
    """Returns the names of the videos that test the probe."""
    return {video.name for video in read(setting) if video.test}
