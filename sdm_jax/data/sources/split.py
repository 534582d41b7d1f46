"""Splits a dataset 70/30 if it has no test split with annotations."""

from sdm_jax.data.sources.source import fingerprint

TEST_FRACTION = 0.3


def in_test(name: str) -> bool:
    """Returns whether a video is in the test split.

    This depends on its name alone, so that no video changes split when others come or go.
    """
    return int(fingerprint(name), 16) < TEST_FRACTION * 2**64
