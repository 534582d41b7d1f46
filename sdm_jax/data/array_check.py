"""Checks that saved arrays hold the backbone's features, by computing some again from videos.

A trained model reads new videos through the backbone, so it is right only if the two agree. Shapes
cannot show that, as the features of another block, crop or frame rate have the same shape.

The axes are those of `arrays.py`.
"""

import collections
import dataclasses
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sdm_jax.backbones.backbone import CHUNK, Backbone
from sdm_jax.backbones.vit import ViT
from sdm_jax.data import arrays
from sdm_jax.data.arrays import ArrayFile, Conversion, Layout
from sdm_jax.errors import UserError, printable
from sdm_jax.video.images import LazyImage, resize_image
from sdm_jax.video.reading import at_rate, iter_timed_frames
from sdm_jax.video.sizes import Size

SAMPLES = 8  # This many arrays are compared with their videos.
TOLERANCE = 0.2  # The limit of `_difference`. docs/own-data.md gives measured values.
ROUNDING = 0.05  # A larger difference that is within the limit gets a warning.
RATE_TOLERANCE = 0.05  # Every 12th frame of 25 a second passes for 2 a second.
LAST_FRAME = 10  # No later frame is compared, since a rate that is only rounded drifts.
SAME_FRAME = 0.99  # At this correlation, no other frame of the video is tried.

log = logging.getLogger(__name__)


class Pair(NamedTuple):
    """One frame's patch tokens, as they were saved and as the backbone gives them."""

    frame: int
    saved: np.ndarray  # float32 [N, C]
    computed: np.ndarray  # float32 [N, C]
    correlations: np.ndarray  # float [B, K]

    @property
    def likeness(self) -> float:
        """The mean correlation of each chosen block with the saved block that is most like it."""
        return float(self.correlations.max(axis=1).mean())


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The frames that a config reads, and the rates of the arrays and videos that it is given."""

    image_size: Size
    fps: float
    arrays_fps: float
    source_fps: float | None  # It applies to image folders and to files that state no rate.

    def frames(self, count: int) -> list[int]:
        """Returns which of an array's `count` frames are read."""
        return list(at_rate(range(count), self.fps, self.arrays_fps))


class _Sample(NamedTuple):
    """An array in one layout, beside its video."""

    array: ArrayFile
    video: str
    seconds: float  # from the video's first frame to its last
    layout: Layout
    pairs: list[Pair]
    is_as_long: bool  # Only their lengths show the rate of a still video's array.


def check(
    candidates: Iterable[tuple[Path, Path]], backbone: Backbone, sampling: Sampling
) -> Conversion:
    """Finds the conversion that turns saved arrays into the backbone's features of their videos.

    Args:
        candidates: At least one array's file, with its video. The first few that can be read are
            compared. Extraction reports those that cannot.
        backbone: Gives the features that the arrays must hold.
        sampling: The image size and the frame rates.

    Raises:
        UserError: If no array can be compared, or one differs from its video.
    """
    samples, errors = [], []
    for path, video in candidates:
        try:
            array = arrays.open_array(path)
            layouts = arrays.possible_layouts(array, backbone.vit, sampling.image_size)
            tried = (_sample(array, x, video, backbone, sampling) for x in layouts)
            samples.append(max(tried, key=lambda x: (x.is_as_long, *(y.likeness for y in x.pairs))))
        except UserError as error:
            errors.append(error)
        if len(samples) == SAMPLES:
            break
    if not samples:
        raise errors[0]
    [(layout, _)] = collections.Counter(x.layout for x in samples).most_common(1)
    samples = [x for x in samples if x.layout == layout]
    for sample in samples:
        if not sample.is_as_long:
            rate = sampling.arrays_fps
            raise UserError(
                f"{sample.array.name}: has {layout.count_frames(sample.array)} frames, but the "
                f"{sample.seconds:.1f} s of {sample.video} give {int(sample.seconds * rate) + 1} "
                f"at {rate:g} fps. {_rate_advice(sampling)}"
            )

    pairs = [pair for sample in samples for pair in sample.pairs]
    conversion = _fit(pairs, layout, backbone.vit)
    differences = [(_difference(conversion, pair), x, pair) for x in samples for pair in x.pairs]
    difference, sample, pair = max(differences, key=lambda x: x[0])
    if not difference <= TOLERANCE:
        first_agrees = _difference(conversion, sample.pairs[0]) <= TOLERANCE
        raise UserError(
            f"{sample.array.name}: frame {pair.frame} differs by {difference:.0%} from what "
            f"{backbone.name} gives for {sample.video}, past the limit of {TOLERANCE:.0%}. A model "
            "trained on it would misread videos. "
            + (_rate_advice(sampling) if first_agrees else _content_advice(backbone, sampling))
        )
    log.info(
        "Checked %d arrays %s against their videos: they differ from %s by at most %.1f%%.",
        *(len(samples), layout, backbone.name, 100 * difference),
    )
    if difference > ROUNDING:
        log.warning("That is more than rounding. %s", _content_advice(backbone, sampling))
    return conversion.expecting(np.concatenate([pair.saved for pair in pairs]))


def _sample(
    array: ArrayFile, layout: Layout, video: Path, backbone: Backbone, sampling: Sampling
) -> _Sample:
    """Pairs three of an array's frames with the video's frames that are most like them.

    Programs differ in which frame they pick for a time, so any within half a period will do.
    """
    count, rate, size = layout.count_frames(array), sampling.arrays_fps, sampling.image_size
    picked = sampling.frames(count)[: LAST_FRAME + 1]
    near: dict[int, list[np.ndarray]] = {i: [] for i in (0, picked[len(picked) // 2], picked[-1])}
    seconds = 0.0

    def watch(time: float, load: LazyImage) -> None:
        nonlocal seconds
        seconds = time
        for i in (i for i in near if abs(time - i / rate) <= 0.5 / sampling.fps + 1e-3):
            near[i].append(np.array(resize_image(load(), size)))

    for i, (_, ours) in enumerate(iter_timed_frames(video, rate, size, sampling.source_fps, watch)):
        if i in near:  # The frame that we would pick is the likeliest, and may be held for long.
            near[i].insert(0, ours)
    pairs = [_pair(i, layout.read(array, i), x, backbone) for i, x in near.items() if x]
    is_as_long = abs(count - 0.5 - seconds * rate) <= 1 + RATE_TOLERANCE * seconds * rate
    return _Sample(array, printable(str(video)), seconds, layout, pairs, is_as_long)


def _pair(frame: int, tokens: np.ndarray, images: list[np.ndarray], backbone: Backbone) -> Pair:
    """Pairs a frame's saved tokens [L, C] with the features of the image that is most like it."""
    tried: list[Pair] = []
    for start in range(0, len(images), CHUNK):
        for computed in backbone(np.stack(images[start : start + CHUNK])):
            saved = tokens[-len(computed) :]
            pair = Pair(frame, saved, computed, _correlations(saved, computed, backbone.vit))
            tried = [max([*tried, pair], key=lambda x: x.likeness)]
        if tried[0].likeness > SAME_FRAME:
            break
    return tried[0]


def _fit(pairs: Sequence[Pair], layout: Layout, vit: ViT) -> Conversion:
    """Finds the chosen blocks among the saved ones, and the weights of any final norm.

    The backbone does not keep those weights. They scale and shift each channel, so a straight line
    from the saved to the computed values undoes them.
    """
    blocks = np.sum([pair.correlations for pair in pairs], axis=0).argmax(axis=1)
    ones = np.ones((len(blocks), vit.width), np.float32)
    plain = Conversion(vit, layout, len(pairs[0].saved), blocks, ones, 0 * ones)

    saved = np.concatenate([arrays.split_blocks(x.saved, vit)[0][:, blocks] for x in pairs])
    computed = np.concatenate([arrays.split_blocks(x.computed, vit)[0] for x in pairs])
    centred = saved - saved.mean(axis=0)
    # The ratio of deviations, unlike a least-squares slope, does not shrink with noise.
    sign = np.sign((centred * computed).sum(axis=0))
    gain = sign * computed.std(axis=0) / np.maximum(centred.std(axis=0), 1e-12)
    offset = computed.mean(axis=0) - gain * saved.mean(axis=0)
    fitted = dataclasses.replace(plain, gain=gain, offset=offset)
    # A line also absorbs a little noise, so it is taken only where it clearly helps.
    before, after = (np.median([_difference(x, pair) for pair in pairs]) for x in (plain, fitted))
    return fitted if after < 0.75 * before else plain


def _difference(conversion: Conversion, pair: Pair) -> float:
    """Returns the RMS error of a converted frame, in its worst block or in its brightness.

    A block's error is relative to the RMS of its features, which is 1.
    """
    blocks, grey = arrays.split_blocks(conversion(pair.saved) - pair.computed, conversion.vit)
    squares = [*np.square(blocks).mean(axis=(0, 2)), np.square(grey).sum() / max(grey.size, 1)]
    return float(np.sqrt(np.max(squares)))


def _rate_advice(sampling: Sampling) -> str:
    return (
        f"Extract whole videos at a steady {sampling.arrays_fps:g} fps, or give the rate that you "
        "used as config.data.features_fps. To train at a lower rate, set config.features.fps."
    )


def _content_advice(backbone: Backbone, sampling: Sampling) -> str:
    return (
        f"Check that it holds blocks {list(backbone.blocks)} (counted from 0) of those weights, "
        f"for RGB frames that were resized whole to {sampling.image_size} pixels with an "
        "antialiased bicubic filter, not cropped, and scaled by the backbone's mean and deviation."
    )


def _correlations(saved: np.ndarray, computed: np.ndarray, vit: ViT) -> np.ndarray:
    """Returns how well each saved block follows each chosen one across the patches, as [B, K].

    Each channel is standardised, so the weights of a final norm make no difference.
    """

    def by_channel(blocks: np.ndarray) -> np.ndarray:
        standard = arrays.normalise(blocks.transpose(1, 2, 0))
        return standard.reshape(len(standard), -1)

    ours, theirs = (
        by_channel(arrays.split_blocks(computed, vit)[0]),
        arrays.split_blocks(saved, vit)[0],
    )
    products = [ours @ by_channel(x).T for x in (theirs, arrays.normalise(theirs))]
    return np.maximum(*products) / ours.shape[1]
