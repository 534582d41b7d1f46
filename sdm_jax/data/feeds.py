"""Decides whether a run reads stored features or frames, where its config leaves that open."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from ml_collections import ConfigDict

from sdm_jax.backbones.architectures import map_shape
from sdm_jax.backbones.vit import ViT
from sdm_jax.data.batch import count_bytes, feature_fields
from sdm_jax.data.shares import RENDERED, shares, streamed_names

AUTO = "auto"
MEMORY_SHARE = 0.5  # Features fit if they need at most this much of the host's memory.
# A store keeps this many seconds of each public dataset, held-out videos included. Each is the
# number of videos times their length.
SECONDS = dict(ssv2=(168_913 + 24_777) * 4, dl3dv=7_000 * 69)


def store_folder(config: ConfigDict, feed: str = "") -> Path:
    """Returns the folder of the store for a feed, which defaults to the config's."""
    suffix = "-frames" if (feed or config.data.feed) == "frames" else ""
    return Path(config.data.root, config.data.store + suffix).expanduser()


def choose_feed(config: ConfigDict, sizes: Iterable[float]) -> tuple[str, str]:
    """Returns the feed for a config whose `data.feed` is "auto", and the reason for it.

    Args:
        config: A config of SDM.
        sizes: The bytes of each source's features. They are read only if they decide.
    """
    folder = store_folder(config, "features")
    begun = [(folder / name).is_dir() for name in shares(config)]
    if config.features.projection or "features" in shares(config):
        return "features", "a projection, and features of your own, need it"
    if all(begun):
        return "features", f"they are stored already in {folder}"
    if names := streamed_names(config):
        return "frames", f"{' and '.join(names)} scenes are rendered as they are needed"
    if any(begun):
        return "features", f"some are stored already in {folder}"
    if fit_in_memory(sizes):
        return "features", "they fit in this host's memory"
    return "frames", f"the features would not fit in this host's {host_bytes() / 1e9:,.0f} GB"


def set_feed(config: ConfigDict, feed: str, platform: str) -> None:
    """Sets the feed and, if that is "auto", the backbone's type on a platform such as "cpu"."""
    config.data.feed = feed
    if config.features.dtype == AUTO:
        exact = feed == "features" and platform == "cpu"
        config.features.dtype = "float32" if exact else "bfloat16"


def frame_bytes(config: ConfigDict, vit: ViT) -> int:
    """Returns the size of the features that training reads for one frame."""
    return count_bytes(feature_fields(*map_shape(config.features, vit)))


def fit_in_memory(sizes: Iterable[float]) -> bool:
    """Returns whether the page cache could hold these bytes. It stops at the first too many."""
    room = MEMORY_SHARE * host_bytes()
    return all((room := room - size) >= 0 for size in sizes)


def planned_frames(config: ConfigDict) -> tuple[float, list[str]]:
    """Estimates how many frames are stored, and lists the sources whose files alone could tell."""
    frames, uncounted = 0.0, []
    for name in (x for x in shares(config) if x not in streamed_names(config)):
        if name in SECONDS:
            frames += SECONDS[name] * config.features.fps
        elif name in RENDERED and not (options := config.data[name]).get("folder"):
            frames += (options.clips + options.validation_clips) * options.frames
        else:
            uncounted.append(name)
    return frames, uncounted


def host_bytes() -> int:
    """Returns the size of the host's memory, or a container's limit if that is lower."""
    import psutil  # `sdm plan` needs it only to choose a feed.

    total = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # Without a limit, the file holds "max".
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
