"""Opens the sources that a config mixes, and says when our scenes stand in for the paper's data."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from ml_collections import ConfigDict

from sdm_jax.config import chosen_keys
from sdm_jax.data.feeds import AUTO, store_folder
from sdm_jax.data.shares import OWN, check_clip_length, shares
from sdm_jax.data.sources import dl3dv, features, kubric, procedural, ssv2
from sdm_jax.data.sources.folder import Folder
from sdm_jax.data.sources.leakage import copies, probe_test_videos
from sdm_jax.data.sources.source import Source
from sdm_jax.data.store import INDEX
from sdm_jax.errors import AbsentError, UserError

Factory = Callable[[ConfigDict], Source]

PAPERS_SOURCES = {"kubric", "ssv2", "dl3dv"}
SUBSTITUTE_MIX = "world,synthetic"
PAPERS_MIX = "papers_mix"  # This field of a run's record is false on the substitute, or is absent.
SUBSTITUTE_NOTICE = (
    "This is not the paper's mix: Kubric, SSv2 and DL3DV were absent when the run began, so it "
    "trains on %s. docs/reproducing.md says how to get the paper's data."
)


def own_videos(
    config: ConfigDict, tests: Iterable[Sequence[Path]], kind: type[Folder] = Folder
) -> Source:
    """Returns the folder `config.data.videos` as a source, without any copy of a test video.

    Args:
        config: A config of any model.
        tests: The files of each video that the model is evaluated on.
        kind: The class that reads the folder.
    """
    if not config.data.videos:
        raise UserError("config.data.mix: names videos. Give their folder as config.data.videos.")
    root = Path(config.data.videos).expanduser()
    barred = functools.partial(copies, tests=list(tests), root=Path(config.data.root).expanduser())
    return kind(root, config.data.source_fps or None, barred=barred)


def _tfds(config: ConfigDict) -> Source:
    from sdm_jax.data.tfds import reading  # It needs an optional extra.

    return reading.from_config(config)


SOURCES: dict[str, Factory] = dict(
    synthetic=procedural.synthetic,
    kubric=kubric.from_config,
    world=procedural.world,
    ssv2=ssv2.from_config,
    dl3dv=dl3dv.from_config,
    tfds=_tfds,
    videos=lambda config: own_videos(config, probe_test_videos(config)),
    features=features.from_config,
)


def training_sources(
    config: ConfigDict, factories: Mapping[str, Factory] = SOURCES
) -> list[Source]:
    """Opens the sources of `config.data.mix`.

    Args:
        config: A config of any model.
        factories: Opens each source that the model can read, by name. The default is SDM's.

    Raises:
        AbsentError: If any data is missing. It names all the missing sources at once, as each may
            take days to fetch or render.
        UserError: If the mix names a source that the model cannot read.
    """
    if others := sorted(shares(config).keys() - factories.keys()):
        model = config.get("architecture", "this model").capitalize()
        raise UserError(
            f"config.data.mix: {model} reads {' or '.join(factories)}, not {others[0]}. Give a "
            "dataset's folder of videos as config.data.videos."
        )
    check_clip_length(config)
    sources, absent = [], []
    feeds = ("features", "frames") if config.data.feed == AUTO else (config.data.feed,)
    for name in shares(config):
        try:
            source = factories[name](config)
            sources.append(source)
            if not any((store_folder(config, x) / name / INDEX).exists() for x in feeds):
                source.provide()
        except AbsentError as error:
            absent.append(f"\n  {name}: {error}")
    if absent:
        other = ",".join(filter(config.data.get, OWN)) or "world,synthetic (the built-in scenes)"
        raise AbsentError(
            f"config.data.mix needs data that is not here.{''.join(absent)}\n"
            f"Or train on other data, such as --config.data.mix={other}."
        )
    return sources


def needs_substitute(config: ConfigDict) -> bool:
    """Returns whether the default mix is unchanged, and none of its data is set or rendered."""
    data, kubric = config.data, config.data.kubric
    roots = [
        Path(data.root).expanduser(),
        *(store_folder(config, x) for x in ("features", "frames")),
    ]
    return (
        "data.mix" not in chosen_keys(config)
        and shares(config).keys() >= PAPERS_SOURCES
        and not any([data.ssv2, data.dl3dv, kubric.folder, kubric.objects, kubric.backgrounds])
        and not any((root / "kubric").exists() for root in roots)
    )
