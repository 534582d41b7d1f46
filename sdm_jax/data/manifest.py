"""Starts a store for a config's features, or checks that an existing one holds those."""

import itertools
import json
import math
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from sdm_jax.backbones.architectures import map_shape
from sdm_jax.backbones.backbone import Backbone
from sdm_jax.data.projection import Projection
from sdm_jax.data.sources.source import Source, Video
from sdm_jax.data.store import FORMAT_VERSION, MANIFEST, NEW_STORE, Store, proposed_projection
from sdm_jax.errors import UserError
from sdm_jax.files import write_once

# The projection is fitted on at most this many frames, and on about this many of their patches.
FIT_FRAMES = 512
FIT_TOKENS = 32_768


def describe(config: ConfigDict, backbone: Backbone | None) -> dict[str, Any]:
    """Returns the manifest that the config's store must have, without the projection's digest."""
    features = config.features
    patches, _ = map_shape(features, backbone.vit) if backbone else (None, None)
    common = dict(
        format=FORMAT_VERSION,
        feed=config.data.feed,
        image_size=np.array(features.image_size).tolist(),  # as JSON gives it back
        fps=features.fps,
        projection=features.get("projection", 0),
    )
    if backbone is None or config.data.feed == "frames":  # Stored frames suit any backbone.
        return common
    return common | dict(
        backbone=backbone.name,
        blocks=list(backbone.blocks),
        backbone_digest=backbone.digest,
        backbone_channels=backbone.channels,
        patches=patches,
    )


def open_matching(
    folder: Path, wanted: dict[str, Any], projection: Projection | None = None
) -> Store | None:
    """Opens the store in a folder, and checks that it holds the features that are wanted.

    Args:
        folder: The store's folder.
        wanted: The manifest from `describe`.
        projection: A trained model's projection, which the store must then have.

    Returns:
        The store, or None if there is none yet.

    Raises:
        UserError: If the store holds other features, or has lost its manifest.
    """
    # Shards are looked for before the manifest, as another host may be starting the store.
    has_shards = any(folder.glob("*/shards"))
    if not (folder / MANIFEST).exists():
        if has_shards:
            raise UserError(f"{folder}: has shards but no {MANIFEST}. Restore it, or {NEW_STORE}.")
        return None
    store = Store.open(folder)
    keys = ["blocks", "image_size", "fps", "projection"]
    if store.manifest.get("backbone_digest") != wanted.get("backbone_digest"):
        # While the digest is the same, the backbone's name is free to change.
        keys = ["feed", "backbone", *keys, "backbone_channels", "backbone_digest"]
    for key in keys:
        if store.manifest.get(key) != wanted.get(key):
            raise UserError(
                f"{folder}: was extracted with {key} {store.manifest[key]}, but {wanted[key]} "
                f"is needed. Give config.data.store a store of those features, or {NEW_STORE}."
            )
    if projection and projection.digest != store.manifest["projection_digest"]:
        raise UserError(
            f"{folder}: has another projection than the run was trained with. Point "
            f"config.data.root at the run's store, or {NEW_STORE}."
        )
    return store


def create(folder: Path, manifest: dict[str, Any], projection: Projection | None) -> Store:
    """Creates an empty store, or opens the one that another process has started in the meantime.

    Projections that two hosts fit differ, if only by rounding or in sign, so every host uses the
    one named by the first manifest that is written.
    """
    if projection:
        partial = folder / f"{uuid.uuid4().hex}.partial"
        projection.save(partial)
        partial.replace(proposed_projection(folder, projection.digest))
        manifest = manifest | dict(projection_digest=projection.digest)
    write_once(folder / MANIFEST, json.dumps(manifest, indent=2).encode())
    store = Store.open(folder)
    if projection:
        proposed_projection(folder, projection.digest).unlink(missing_ok=True)
    return store


def fit_projection(
    manifest: dict[str, Any],
    backbone: Backbone | None,
    listed: Sequence[tuple[Source, list[Video]]],
) -> Projection | None:
    """Fits a projection on a sample of the training videos, if the manifest asks for one.

    Args:
        manifest: The manifest from `describe`.
        backbone: Gives the features. Without one there is no projection.
        listed: Each source with its videos.
    """
    if backbone is None or not (components := manifest["projection"]):
        return None
    training = [(v, source) for source, videos in listed for v in videos if not v.held_out]
    chosen = sorted(training, key=lambda pair: pair[0].fingerprint)[:FIT_FRAMES]
    for source, _ in listed:
        source.provide([video for video, owner in chosen if owner is source])
    tokens, means = _sample_tokens(manifest, backbone, [video for video, _ in chosen])
    if len(tokens) <= components:
        raise UserError(
            f"config.features.projection: the readable training videos give {len(tokens)} "
            f"patches, too few to fit {components} components. Lower it, or add videos."
        )
    if kept := backbone.vit.extra_channels:
        return Projection.for_matching(tokens, means, components, kept)
    return Projection.fit(tokens, components)


def _sample_tokens(
    manifest: dict[str, Any], backbone: Backbone, chosen: Sequence[Video]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns sampled patch features, float32 [M, C], and the mean at each position, [N, C]."""
    frames: list[np.ndarray] = []
    given: list[Video] = []  # These come as features, which are too large to keep in memory.
    each, count = FIT_FRAMES // max(len(chosen), 1), 0
    for video in chosen:
        try:
            if video.features:
                count += sum(1 for _ in itertools.islice(video.features(), each))
                given.append(video)
            else:
                stream = video.frames(manifest["fps"], manifest["image_size"])
                frames += itertools.islice(stream, each)
        except UserError:  # Extraction reports the video later.
            continue
    rng = np.random.default_rng(0)
    tokens: list[np.ndarray] = [np.empty((0, backbone.channels), np.float32)]
    means = np.zeros((manifest["patches"], backbone.channels), np.float32)
    count += len(frames)
    encoded = (backbone(np.stack(frames[i : i + 32])) for i in range(0, len(frames), 32))
    read = (x[None] for v in given if v.features for x, _ in itertools.islice(v.features(), each))
    for features in itertools.chain(encoded, read):
        means += features.sum(axis=0) / count
        per_frame = math.ceil(FIT_TOKENS / count)
        tokens += (rng.permutation(patches)[:per_frame].copy() for patches in features)
    return np.concatenate(tokens), means
