"""Tests Scr4tch on real video: posed sequences, DAVIS's masks, and footage with a CSV of motion.

Axes: T frames, S = T - 1 transitions.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from ml_collections import ConfigDict
from PIL import Image
from scipy.spatial.transform import Rotation
from tqdm import tqdm

from sdm_jax.data.sources.masked import VOID, MaskedVideo
from sdm_jax.errors import UserError
from sdm_jax.evaluation.footage import clips, readers
from sdm_jax.evaluation.footage import scores as motion_scores
from sdm_jax.evaluation.footage.clips import LabelledClip
from sdm_jax.evaluation.scr4tch import masks, metrics, views
from sdm_jax.evaluation.scr4tch.metrics import Comparison, Result
from sdm_jax.files import as_path
from sdm_jax.scr4tch import geometry
from sdm_jax.scr4tch.posed import Posed
from sdm_jax.scr4tch.reconstruction import pictures, windows
from sdm_jax.scr4tch.task import adapt
from sdm_jax.scr4tch.trained import Trained
from sdm_jax.video import images

MOTION_METRICS = ("turn_error", "turn_sign", "heading_30", "still_turn_deg")
MOTION_NOTE = (
    "turn_error is the median rotation error over the true turn, and turn_sign the share of right "
    "signs, for turns above 2 degrees. heading_30 is the share of directions of travel within 30 "
    "degrees, where a reversed one is wrong."
)

ANNOTATED = "Every annotated object counts as moving."


def sequence(model: Trained, name: str, posed: Posed, config: ConfigDict) -> Iterator[Result]:
    """Yields the results on one posed sequence: cameras, withheld views and adapted cameras.

    Views are scored only before test-time training, since that sees every frame. A sequence that is
    shorter than a clip gets only the first result.

    Args:
        model: The model to test.
        name: The sequence's name in the report.
        posed: Its frames and true cameras.
        config: The config whose `evaluation.adapt_steps` and `adapt` set the test-time training.
    """
    yield _cameras(model, name, "cameras", posed)
    length = model.config.data.frames
    if spans := views.spans(len(posed.frames), length):
        pieces = [(posed.frames[x], posed.poses[x]) for x in spans]
        yield views.result(name, views.measure(model, pieces, config.evaluation.lpips))
        if steps := config.evaluation.adapt_steps:
            adapted = adapt(model, posed.frames, steps, config.adapt)
            yield _cameras(adapted, name, f"cameras after {steps} test-time steps", posed)


def davis(model: Trained, videos: Sequence[MaskedVideo], probe_steps: int) -> Result:
    """Scores motion masks on DAVIS's `val` videos.

    Without `matching`, they are cut into clips, and a probe is also fitted to the `train` videos.
    """
    if model.model.matching:
        if not (tested := [x for x in videos if x.test]):
            raise UserError("config.evaluation.davis: has no video of val.")
        note = f"{len(tested)} videos of val. {ANNOTATED} {masks.THRESHOLD_NOTE}"
        scores = masks.whole_video_scores(model, (_labelled(model, x) for x in tested))
        return Result("DAVIS", "masks", note, scores)
    train: list[masks.Labelled] = []
    test: list[masks.Labelled] = []
    for video in tqdm(videos, "Reading DAVIS", unit="video", mininterval=1):
        frames, labels = _labelled(model, video)
        for span in views.spans(len(frames), model.config.data.frames):
            (test if video.test else train).append(masks.Labelled(frames[span], labels[span]))
    if not (train and test):
        raise UserError("config.evaluation.davis: train and val each need a whole clip with masks.")
    note = f"{len(test)} clips of val. {ANNOTATED} {masks.NOTE}"
    return Result("DAVIS", "masks", note, masks.scores(model, train, test, probe_steps))


def read_footage(folder: str, frames: int) -> list[LabelledClip]:
    """Returns the first `frames` frames of each video whose camera is known throughout them."""
    found = []
    for pair in clips.list_labelled(as_path(folder)) if folder else ():
        clip = clips.read_labelled(*pair)
        if "camera" in clip.truth and np.isfinite(true := clip.truth["camera"][: frames - 1]).all():
            first = clip.frames[:frames].copy()
            found.append(LabelledClip(clip.sequence, first, dict(camera=true)))
    if folder and not found:
        raise UserError(f"config.evaluation.footage: no CSV in {folder} gives the camera's motion.")
    return found


def footage(model: Trained, labelled: Sequence[LabelledClip], lpips: bool) -> Iterator[Result]:
    """Yields the scores of cameras and of withheld views, for each sequence and then for all."""
    all_motions, all_views = [], []
    for name, group in itertools.groupby(labelled, lambda x: x.sequence):
        motions, tables = [], []
        for clip in tqdm(list(group), "Finding cameras", unit="clip", mininterval=1):
            video = np.array([model.framing(x) for x in clip.frames])
            path, _ = windows.trajectory(model, video)
            baselines = readers.optical_flow(clip.frames), readers.no_motion(clip.frames)
            motions.append((clip.truth, dict(camera=motion_of(path)), *baselines))
            true = path_of(clip.truth["camera"])
            spans = views.spans(len(video), model.config.data.frames)
            tables += views.measure(model, [(video[x], true[x]) for x in spans], lpips)
        yield from _results(f"footage: {name}", motions, tables)
        all_motions += motions
        all_views += tables
    yield from _results("footage", all_motions, all_views)


def motion_of(path: np.ndarray) -> np.ndarray:
    """Converts poses [T, 4, 4] to a CSV's columns [S, 6]: a step, then yaw, pitch and roll."""
    steps = metrics.steps(path)
    angles = Rotation.from_matrix(steps[:, :3, :3]).as_euler("YXZ", degrees=True)
    return np.hstack([steps[:, :3, 3], angles])


def path_of(motion: np.ndarray) -> np.ndarray:
    """Undoes `motion_of`, in the first camera's axes."""
    rotations = Rotation.from_euler("YXZ", motion[:, 3:], degrees=True).as_matrix()
    steps = geometry.compose(rotations, motion[:, :3])
    return np.array(list(itertools.accumulate(steps, np.matmul, initial=np.eye(4))))


def _results(
    data: str, motions: Sequence[tuple[motion_scores.Motion, ...]], tables: list[np.ndarray]
) -> Iterator[Result]:
    """Scores each clip's truth against the three readings that follow it, and pools the views."""
    ours, flow, none = (motion_scores.scores([(x[0], x[i]) for x in motions]) for i in (1, 2, 3))
    rows = [
        Comparison(x, value, {"optical flow": flow[x] or 0.0, "no motion": none[x] or 0.0})
        for x in MOTION_METRICS
        if (value := ours[x]) is not None
    ]
    yield Result(data, "cameras", MOTION_NOTE, rows)
    if tables:
        yield views.result(data, tables)


def _cameras(model: Trained, name: str, test: str, posed: Posed) -> Result:
    predicted, focals = windows.trajectory(model, posed.frames)
    usual = model.usual_focal(posed.frames[0])
    scores = metrics.camera_scores(predicted[None], posed.poses[None], focals, posed.focal, usual)
    true = (np.linalg.inv(posed.poses[0]) @ posed.poses)[:, :3, 3]
    paths = {"predicted, aligned": metrics.align(predicted[:, :3, 3], true), "true": true}
    note = f"{len(true)} frames. {metrics.CAMERA_NOTE}"
    return Result(name, test, note, scores, {"Trajectory": pictures.trajectory(paths)})


def _labelled(model: Trained, video: MaskedVideo) -> masks.Labelled:
    """Reads a video at the model's frame rate. A frame with no mask is undecided.

    With `matching` the masks keep their own size, and otherwise they are framed as the video is.
    """
    source, (size, whole) = video.footage(), model.framing
    files = [source.files[n] for n in source.pick(model.config.features.fps)]
    if whole and len(files) < 2:
        raise UserError(f"{video.images}: has under two frames at the model's rate. Fetch it anew.")
    frames = np.array([model.framing(np.asarray(images.read_image(x))) for x in files])
    sides = images.read_image(files[0]).size if whole else (size, size)
    labels = np.full((len(files), *sides[::-1]), -1, np.int8)
    for label, mask in zip(labels, map(video.mask, files), strict=True):
        if mask is not None:
            framed = Image.fromarray(model.framing.crop(mask))
            ids = np.asarray(framed.resize(sides, Image.Resampling.NEAREST))
            label[ids != VOID] = ids[ids != VOID] > 0
    return masks.Labelled(frames, labels)
