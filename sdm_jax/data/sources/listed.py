"""Wraps a list of videos as a source, for datasets that are only probed."""

import dataclasses

from sdm_jax.data.sources.source import Source, Video, fingerprint


@dataclasses.dataclass
class Listed(Source):
    name: str
    listing: list[Video]

    @property
    def stamp(self) -> str:
        return fingerprint([(v.name, v.fingerprint, v.held_out) for v in self.listing])

    def videos(self) -> list[Video]:
        return self.listing
