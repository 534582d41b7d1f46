"""The whole model in PyTorch, which turns videos into motion tokens.

Axes: B clips, T frames, S = T - 1 transitions, H and W pixels, N patches, C channels, D width.
"""

import copy
import dataclasses
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from sdm_jax.errors import MALFORMED, UserError, first_line, named
from sdm_jax.export.torch_data import VideoDataset, VideoInput, check_count, collate, model_frames
from sdm_jax.export.torch_dynamics import Dynamics
from sdm_jax.export.torch_layers import Precise, without_autocast
from sdm_jax.export.torch_vit import ViT
from sdm_jax.sdm.hub import (
    AUTO_MAP,
    CARD,
    CONFIG,
    MODULE,
    WEIGHTS,
    check_replaceable,
    check_weights,
    checksum,
    damaged_weights,
    fetch,
    read_config,
)
from sdm_jax.sdm.readout import Readout, check_finite
from sdm_jax.video.reading import check_window, listed_clips, restarts_at
from sdm_jax.video.sizes import height_and_width

STATIC_SCENE, STATIC_CAMERA, UNLABELLED = range(3)
FRAMES_PER_BATCH = 8
DISTANCES = dict(mse=torch.square, l1=torch.abs)

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Motion(NamedTuple):
    """The motion tokens, each [..., D]. Row t describes the change from frame t to frame t + 1."""

    primary: Tensor
    residual: Tensor


class Explained(NamedTuple):
    """The tokens of a batch of clips, their features, and the prediction after each stage."""

    primary: Tensor  # [B, S, D]
    residual: Tensor
    features: Tensor  # [B, T, N, C]
    once: Tensor  # [B, S, N, C]: each source map, moved by the primary token
    twice: Tensor  # that map, moved by the residual token


@dataclasses.dataclass(eq=False)
class _Progress:
    """How far `encode_batch` has come through one clip."""

    index: int
    frames: Iterator[Tensor]
    source: Tensor | None = None  # the map of the last frame that was read
    rows: list[Tensor] = dataclasses.field(default_factory=list)  # each [2, D]


class Projection(Precise):
    """Centres the backbone's features and projects them to fewer channels."""

    mean: Tensor
    matrix: Tensor

    def __init__(self, channels: int, kept: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("matrix", torch.zeros(channels, kept))

    @without_autocast
    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) @ self.matrix


class SDM(nn.Module):
    """A trained SDM with its backbone. Load one with `from_pretrained`.

    Attributes:
        config: The content of the export's config.json.
        image_size: The side in pixels that frames are resized to, or their height and width.
        fps: The frame rate that the model expects.
        backbone: The frozen image model that turns frames into features.
        projection: The projection of those features to fewer channels, or the identity.
        dynamics: The extractors and predictors, which can be trained.
        probes: The readouts that were fitted, if any. "camera" reads primary tokens, and "object"
            reads residual tokens.
    """

    collate = staticmethod(collate)

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config = config
        self._build(config)

    def _build(self, config: dict[str, Any]) -> None:
        """Creates the layers that the content of a config.json describes."""
        trained = config["training"]["config"]
        # Export format 1 has no `brightness`.
        vit = SimpleNamespace(**dict(brightness=0) | config["backbone"])
        self._about, self.image_size, self.fps = config, config["image_size"], config["fps"]
        channels = len(vit.blocks) * vit.width + vit.brightness**2
        kept = trained["features"]["projection"]
        self.backbone = ViT(vit).requires_grad_(False)
        self.projection = Projection(channels, kept) if kept else nn.Identity()
        rows, columns = (side // vit.patch_size for side in height_and_width(self.image_size))
        grid = dict(patches=rows * columns, columns=columns, brightness=vit.brightness)
        size = dict(matching=False, warping=False) | trained["model"] | grid
        self.dynamics = Dynamics(kept or channels, SimpleNamespace(**size))
        if isinstance(self.projection, Projection):
            self.projection.precise = self.dynamics.precise
        self.probes: dict[str, Readout] = {}

    @property
    def device(self) -> torch.device:
        """The device that the model is on."""
        return self.backbone.patches.weight.device

    @property
    def dtype(self) -> torch.dtype:
        """The type that the backbone computes in."""
        return self.backbone.patches.weight.dtype

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        dtype: torch.dtype | str | None = None,
        device: torch.device | str | int | None = None,
        **hub_options: Any,
    ) -> "SDM":
        """Loads an export, and checks its weights.

        Args:
            name: The export's folder, or its Hugging Face name.
            dtype: The type to compute in, which is float32 by default. In a model with matching or
                warping, 16 bits apply only to the backbone, and the tokens stay float32.
            device: The device to load onto, which is the CPU by default. "auto" picks the
                accelerator if there is one.
            **hub_options: The `subfolder` that holds the export, and the hub's `revision`, `token`,
                `cache_dir` and `local_files_only`.

        Raises:
            UserError: If the export cannot be found, is damaged, or does not hold its backbone.
        """
        return cls._load(fetch(name, **hub_options), cls, dtype, device)

    @staticmethod
    def _load(
        folder: Path, build: Callable[[dict[str, Any]], "SDM"], dtype: Any, device: Any
    ) -> "SDM":
        """Fills the model that `build` makes from an export's config with its weights."""
        dtype, device = chosen_dtype(dtype), chosen_device(device)
        config = read_config(folder)
        if "backbone_digest" in config:
            raise UserError(
                f"{folder}: has no backbone in it. `sdm export` writes a whole export from it."
            )
        try:
            check_weights(folder / WEIGHTS, config)
            model, tensors = build(config), safetensors.torch.load_file(folder / WEIGHTS)
            if not all(x.isfinite().all() for x in tensors.values()):
                raise ValueError("a weight is not finite")
            for of, about in config["probes"].items():
                if "network" in about:
                    model.probes[of] = Readout.take(tensors, f"probes.{of}.", about)
                    continue
                weight, bias = (tensors.pop(f"probes.{of}.{x}").numpy() for x in ("weight", "bias"))
                model.probes[of] = Readout(weight.T, bias, about)
            model.load_state_dict(tensors)
        except (OSError, *MALFORMED, RuntimeError, safetensors.SafetensorError) as error:
            raise damaged_weights(folder) from error
        return model.to(device, dtype).eval()

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes the model, with its current weights, as an export.

        The probes, scores and model card are left out, because they were valid only for the weights
        that were loaded.

        Args:
            folder: The folder to write into. An earlier export there is replaced.
        """
        self._save(folder, self.state_dict())

    def _save(self, folder: str | os.PathLike[str], weights: dict[str, Tensor]) -> None:
        config = copy.deepcopy(self._about)
        config.update(probes={}, auto_map=AUTO_MAP)
        config["training"].update(held_out={}, scores=[], changed_in_pytorch=True)
        tensors = {name: x.float().contiguous() for name, x in weights.items()}
        out = Path(folder).expanduser()
        check_replaceable(out)
        out.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file(tensors, out / f"{WEIGHTS}.new", dict(format="pt"))
        config["sha256"] = checksum(out / f"{WEIGHTS}.new")
        (out / f"{CONFIG}.new").write_text(json.dumps(config, indent=1))
        (out / f"{MODULE}.new").write_bytes(Path(__file__).read_bytes())
        (out / CARD).unlink(missing_ok=True)
        for name in (CONFIG, WEIGHTS, MODULE):
            (out / f"{name}.new").replace(out / name)

    def encode(self, clip: VideoInput, window: int = 0, source_fps: float | None = None) -> Motion:
        """Returns the motion tokens of one video, each [S, D], without gradients.

        Args:
            clip: A file, a folder of images, or uint8 RGB frames [T, H, W, 3] of any size.
            window: The recurrence restarts for each run of this many frames, or never if it is 0.
            source_fps: The rate of the frames, of a folder of images, or of a file that states
                none. Without it, frames are taken to be at the model's rate.
        """
        return self._motion([torch.stack(x) for x in self.stream(clip, window, source_fps)])

    @torch.no_grad()
    def encode_batch(
        self,
        clips: Iterable[VideoInput],
        window: int = 0,
        source_fps: float | None = None,
        batch_size: int = FRAMES_PER_BATCH,
    ) -> list[Motion]:
        """Returns what `encode` gives for each of several videos, of any lengths and sizes.

        Args:
            clips: The videos, each as `encode` takes it.
            window: The recurrence restarts for each run of this many frames, or never if it is 0.
            source_fps: The rate of arrays, of folders of images, and of files that state none.
            batch_size: This many videos advance together, a frame at a time. When one ends, the
                next takes its place, so nothing is padded.

        Raises:
            UserError: If a video cannot be read. The message gives its index.
        """
        check_window(window)
        check_count("batch_size", batch_size, 1)
        videos = [
            _Progress(i, self._frames(x, source_fps)) for i, x in enumerate(listed_clips(clips))
        ]
        waiting = iter(videos)
        frames: dict[_Progress, Tensor] = {}
        while True:
            candidates, frames = itertools.chain(frames, waiting), {}
            for video in candidates:
                with named(f"Clip {video.index}"):
                    frame = next(video.frames, None)
                if frame is None:
                    video.source = None
                else:
                    frames[video] = frame
                if len(frames) == batch_size:
                    break
            if not frames:
                return [self._motion(video.rows) for video in videos]
            self._advance(frames, window)

    def dataset(
        self,
        videos: Iterable[VideoInput],
        labels: Iterable[Any] | None = None,
        max_frames: int | None = None,
        source_fps: float | None = None,
    ) -> VideoDataset:
        """Returns a Dataset of videos at the model's rate and size. Batch it with `collate`.

        Args:
            videos: The videos, each as `encode` takes it.
            labels: One label for each video.
            max_frames: If it is given, only this many frames are read from the start of each video.
            source_fps: The rate of arrays, of folders of images, and of files that state none.
        """
        return VideoDataset(
            videos,
            labels,
            fps=self.fps,
            image_size=self.image_size,
            max_frames=max_frames,
            source_fps=source_fps,
        )

    @torch.no_grad()
    def stream(
        self, clip: VideoInput, window: int = 0, source_fps: float | None = None
    ) -> Iterator[Motion]:
        """Yields the rows [D] of `encode` one by one, in constant memory.

        The arguments are those of `encode`.
        """
        check_window(window)
        maps = self._maps(self._frames(clip, source_fps))
        last = None
        for t, (source, target) in enumerate(itertools.pairwise(maps), 1):
            last = None if restarts_at(t, window) else last
            p, r, _ = self.dynamics(last, source[None], target[None])
            last = (p, r)
            check_finite(torch.stack(last).float().cpu().numpy())
            yield Motion(p[0], r[0])

    def preprocess(self, clip: VideoInput, source_fps: float | None = None) -> Tensor:
        """Returns a video as uint8 [T, H, W, 3] at the model's rate and size, on its device.

        The arguments are those of `encode`.
        """
        return torch.stack(list(self._frames(clip, source_fps)))

    def features(self, frames: Tensor) -> Tensor:
        """Returns the features [..., N, C] of frames [..., H, W, 3] that `preprocess` has made."""
        shape = (*height_and_width(self.image_size), 3)
        if frames.dtype != torch.uint8 or frames.ndim < 4 or frames.shape[-3:] != shape:
            raise UserError(
                f"The frames are {frames.dtype} {list(frames.shape)}. Give uint8 "
                f"[..., {shape[0]}, {shape[1]}, 3], as `preprocess` returns."
            )
        features = self.backbone(frames.flatten(0, -4).to(self.device))
        features = self.projection(features.to(self.dynamics.initial_primary.dtype))
        return features.unflatten(0, frames.shape[:-3])

    def forward(self, clips: Tensor, last: tuple[Tensor, Tensor] | None = None) -> Explained:
        """Returns the tokens and the predictions for each transition of clips, with gradients.

        Args:
            clips: A batch [B, T, H, W, 3] of clips from `preprocess`, with at least two frames.
            last: The primary and residual tokens [B, D] that led to the first frame, to continue
                longer videos.
        """
        if clips.ndim != 5 or clips.shape[1] < 2:
            raise UserError(f"The clips are {list(clips.shape)}. Give [B, T, H, W, 3] with T >= 2.")
        dynamics, features, steps = self.dynamics, self.features(clips), []
        h = dynamics.maps(features)
        for t in range(1, h.shape[1]):
            p, r, once = dynamics(last, h[:, t - 1], h[:, t])
            steps.append((p, r, once, dynamics.twice(h[:, t - 1], once, p, r)))
            last = (p, r)
        p, r, once, twice = (torch.stack(x, dim=1) for x in zip(*steps, strict=True))
        return Explained(p, r, features, dynamics.head(once), dynamics.head(twice))

    def predict(self, features: Tensor, primary: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Moves one frame's features by the given tokens, which may be those of another clip.

        Args:
            features: The features [B, N, C] to move.
            primary: The primary tokens [B, D].
            residual: The residual tokens [B, D].

        Returns:
            The predicted features [B, N, C] after the primary token (`once`), and after both tokens
                (`twice`).
        """
        dynamics, source = self.dynamics, self.dynamics.maps(features)
        once = dynamics.once(source, primary)
        return dynamics.head(once), dynamics.head(dynamics.twice(source, once, primary, residual))

    def loss(
        self, explained: Explained, labels: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """Returns the batch's mean of the loss that the model was trained with.

        Args:
            explained: The result of calling the model on a batch.
            labels: Each clip's label [B], which is STATIC_SCENE, STATIC_CAMERA or UNLABELLED. By
                default, every clip is UNLABELLED.
            mask: Which transitions [B, S] count, as in the `mask` of a padded batch.
        """
        options = self._about["training"]["config"]["loss"]
        if not (distance := DISTANCES.get(options["distance"])):
            raise UserError(
                f"loss.distance is {options['distance']!r} in {CONFIG}, and this module has only "
                f"{' and '.join(DISTANCES)}. Correct it, or write the loss yourself."
            )

        def error(prediction: Tensor, truth: Tensor) -> Tensor:
            errors = distance(prediction.float() - truth.float()).mean((2, 3))
            if mask is None:
                return errors.mean(dim=1)
            counted = mask.to(errors)
            return (errors * counted).sum(dim=1) / counted.sum(dim=1).clamp(min=1)

        labels = None if labels is None else labels.to(self.device)
        before, after = explained.features[:, :-1], explained.features[:, 1:]
        losses = error(explained.twice, after)
        if labels is not None and options["static_scene"]:
            losses = torch.where(labels == STATIC_SCENE, error(explained.once, after), losses)
        if labels is not None and options["static_camera"]:
            still = options["static_camera_weight"] * error(explained.once, before)
            losses = losses + (labels == STATIC_CAMERA) * still
        return losses.mean()

    def _advance(self, frames: dict[_Progress, Tensor], window: int) -> None:
        """Takes each of several videos on to its next frame [H, W, 3], in one batch."""
        dynamics = self.dynamics
        maps = dynamics.maps(self.features(torch.stack(list(frames.values()))))
        initial = torch.stack([dynamics.initial_primary, dynamics.initial_residual])
        begun, inputs = [], []
        for video, target in zip(frames, maps, strict=True):
            if video.source is not None:
                last = initial if restarts_at(len(video.rows) + 1, window) else video.rows[-1]
                begun.append(video)
                inputs.append((*last, video.source, target))
            video.source = target
        if begun:
            p, r, sources, targets = (torch.stack(x) for x in zip(*inputs, strict=True))
            rows = torch.stack(dynamics((p, r), sources, targets)[:2], dim=1)
            check_finite(rows.float().cpu().numpy())
            for video, row in zip(begun, rows, strict=True):
                video.rows.append(row)

    def _motion(self, rows: list[Tensor]) -> Motion:
        """Joins the tokens [2, D] of any number of transitions."""
        token = self.dynamics.initial_primary
        return Motion(*(torch.stack(rows, dim=1) if rows else token.new_zeros(2, 0, len(token))))

    def _maps(self, frames: Iterator[Tensor]) -> Iterator[Tensor]:
        """Yields each frame's map, running the backbone on a batch of frames at a time."""
        while batch := list(itertools.islice(frames, FRAMES_PER_BATCH)):
            yield from self.dynamics.maps(self.features(torch.stack(batch)))

    def _frames(self, clip: VideoInput, source_fps: float | None) -> Iterator[Tensor]:
        """Yields each frame at the model's rate and size, on its device."""
        for frame in model_frames(clip, self.fps, self.image_size, source_fps):
            yield frame.to(self.device)


def chosen_dtype(dtype: torch.dtype | str | None) -> torch.dtype:
    """Returns a floating-point dtype, given it or its name. None and "auto" mean float32."""
    if dtype in (None, "auto"):
        return torch.float32
    found = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if found not in DTYPES:
        raise UserError(f"dtype is {dtype!r}. Give one of {', '.join(map(str, DTYPES))}.")
    return found


def chosen_device(device: Any) -> torch.device:
    """Returns a device that works, given it, its name, its index or a `device_map` of one device.

    None means the CPU, and "auto" means the accelerator if there is one.
    """
    if isinstance(device, dict):
        if len(set(device.values())) != 1:
            raise UserError(f"device_map is {device}. The model is not split, so give one device.")
        device = next(iter(device.values()))
    if device == "auto":
        device = torch.accelerator.current_accelerator(check_available=True)
    try:
        return torch.empty(0, device="cpu" if device is None else device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:  # It varies by backend.
        raise UserError(
            f"The device {device!r} cannot be used ({first_line(error)}). Give one that this "
            'machine has, or "auto".'
        ) from error
