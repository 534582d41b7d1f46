"""Computes Scr4tch's tokens as descriptors for ProbeMotion.

Axes: M clips, D width.
"""

import collections
import itertools
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from sdm_jax.data.sources.source import Source
from sdm_jax.evaluation.probemotion.descriptors import ClipKey
from sdm_jax.scr4tch.trained import Trained
from sdm_jax.video.images import resize


def describe(
    model: Trained,
    sources: Sequence[Source],
    clips: Sequence[ClipKey],
    frames: int,
    like: ConfigDict,
) -> dict[str, np.ndarray]:
    """Runs Scr4tch on the same frames that SDM reads, and returns two descriptors of each clip.

    Args:
        model: The trained Scr4tch model.
        sources: The sources that hold the clips' videos.
        clips: The M clips to describe.
        frames: The clip length. Scr4tch reads no more frames than it was trained on.
        like: SDM's `config.features`, which gives the frame rate and the image size.

    Returns:
        Descriptors [M, 2 D] by name. "scr4tch_camera" joins the camera tokens C of the last two
        views. "scr4tch_motion" joins the first motion token and the mean of the motion tokens.
    """
    length = min(frames, model.config.data.frames)
    ends_by_video = collections.defaultdict(set)
    for clip in clips:
        ends_by_video[clip.source, clip.video].add(clip.last)
    names = {video for _, video in ends_by_video}
    videos = {(x.name, video.name): video for x in sources for video in x.find(names)}
    for source in sources:
        source.provide([videos[key] for key in ends_by_video if key[0] == source.name])

    found = {}
    progress = tqdm(ends_by_video.items(), "Describing with Scr4tch", unit="video", mininterval=1)
    for key, ends in progress:
        recent: collections.deque[np.ndarray] = collections.deque(maxlen=length)
        stream = videos[key].frames(like.fps, like.image_size)
        for t, frame in enumerate(itertools.islice(stream, max(ends) + 1)):
            recent.append(frame)
            if t in ends:
                tokens = model.latents(resize(np.array(recent), model.config.features.image_size))
                camera = tokens.cameras.mean(axis=0)[-2:].ravel()
                motion = np.hstack([tokens.motion[0], tokens.motion.mean(axis=0)])
                found[*key, t] = camera, motion
    camera, motion = np.array([found[*clip] for clip in clips]).swapaxes(0, 1)
    return dict(scr4tch_camera=camera, scr4tch_motion=motion)
