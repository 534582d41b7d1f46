"""Chooses the held-out videos of sources that have no split of their own."""

import itertools
from collections.abc import Callable, Iterable, Mapping

HELD_OUT_FRACTION = 0.1  # This fraction of the videos is held out, within the two limits below.
MIN_HELD_OUT, MAX_HELD_OUT = 2, 256


def assign_splits(
    fingerprints: Iterable[str], settled: Mapping[str, bool], usable: Callable[[str], bool]
) -> dict[str, bool]:
    """Decides which videos are held out.

    Videos that already have a split keep it. The usable new videos with the lowest fingerprints
    fill what is left of the quota.

    Args:
        fingerprints: The fingerprints of all the videos.
        settled: Whether each video that was assigned earlier is held out.
        usable: Says whether the video with a given fingerprint may be held out.

    Returns:
        Whether each video is held out, by fingerprint.
    """
    distinct = sorted(set(fingerprints))
    held_out = {key: settled[key] for key in distinct if key in settled}
    quota = min(max(round(HELD_OUT_FRACTION * len(distinct)), MIN_HELD_OUT), MAX_HELD_OUT)
    wanted = max(quota - sum(held_out.values()), 0)
    new = [key for key in distinct if key not in settled]
    # At least as many usable videos as are chosen must be left to train on.
    candidates = list(itertools.islice(filter(usable, new), 2 * wanted))
    chosen = set(candidates[: len(candidates) // 2])
    return held_out | {key: key in chosen for key in new}
