"""Scr4tch's tokens as descriptors for ProbeMotion. Axes: M clips, D width."""

import collections
import itertools
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from sdm_jax.data.images import resize
from sdm_jax.data.sources.source import Source
from sdm_jax.evaluation.probemotion.descriptors import ClipKey
from sdm_jax.scr4tch.trained import Trained


def describe(
    model: Trained,
    sources: Sequence[Source],
    clips: Sequence[ClipKey],
    frames: int,
    like: ConfigDict,
) -> dict[str, np.ndarray]:
    """[M, 2 D] by name: the last two views' C, and the first motion token beside their mean.

    It reads the frames that SDM does (`like` is SDM's `features`), up to its own clips' length.
    """
    length, lasts = min(frames, model.config.data.frames), collections.defaultdict(set)
    for clip in clips:
        lasts[clip.source, clip.video].add(clip.last)
    names = {video for _, video in lasts}
    videos = {(x.name, video.name): video for x in sources for video in x.find(names)}
    for source in sources:
        source.provide([videos[key] for key in lasts if key[0] == source.name])

    found = {}
    for key, ends in tqdm(lasts.items(), "Describing with Scr4tch", unit="video", mininterval=1):
        recent: collections.deque[np.ndarray] = collections.deque(maxlen=length)
        stream = videos[key].frames(like.fps, like.image_size)
        for t, frame in enumerate(itertools.islice(stream, max(ends) + 1)):
            recent.append(frame)
            if t in ends:
                tokens = model.latents(resize(np.array(recent), model.model.image_size))
                camera = tokens.cameras.mean(axis=0)[-2:].ravel()
                found[*key, t] = camera, np.hstack([tokens.motion[0], tokens.motion.mean(axis=0)])
    camera, motion = np.array([found[*clip] for clip in clips]).swapaxes(0, 1)
    return dict(scr4tch_camera=camera, scr4tch_motion=motion)
