"""Which videos are held out, for sources that have no split of their own."""

import itertools
from collections.abc import Callable, Iterable, Mapping

SHARE = 0.1
FEWEST, MOST = 2, 256


def assign_splits(
    fingerprints: Iterable[str], settled: Mapping[str, bool], usable: Callable[[str], bool]
) -> dict[str, bool]:
    """Whether each is held out. Settled ones stay; the lowest usable new ones fill the quota."""
    distinct = sorted(set(fingerprints))
    sides = {key: settled[key] for key in distinct if key in settled}
    quota = min(max(round(SHARE * len(distinct)), FEWEST), MOST)
    wanted = max(quota - sum(sides.values()), 0)
    new = [key for key in distinct if key not in settled]
    # As many again must be left to train on.
    candidates = list(itertools.islice(filter(usable, new), 2 * wanted))
    chosen = set(candidates[: len(candidates) // 2])
    return sides | {key: key in chosen for key in new}
