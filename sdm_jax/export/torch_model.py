"""The whole model in PyTorch, which turns videos into motion tokens.

Axes: B clips, T frames, S = T - 1 transitions, H and W pixels, N patches, C channels, D width.
"""

import copy
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from sdm_jax.data.images import checked_frames, resize
from sdm_jax.data.video import at_rate, iter_frames
from sdm_jax.errors import MALFORMED, UserError
from sdm_jax.export.torch_dynamics import Dynamics
from sdm_jax.export.torch_vit import ViT
from sdm_jax.sdm.exported.hub import (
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
from sdm_jax.sdm.windows import check_window, restarts_at

STATIC_SCENE, STATIC_CAMERA, UNLABELLED = range(3)
FRAMES_PER_BATCH = 8

# A video is a file, a folder of images, or uint8 RGB frames [H, W, 3] of any size.
VideoInput = str | os.PathLike[str] | Iterable[np.ndarray] | Iterable[Tensor]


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


class Projection(nn.Module):
    """Centres the backbone's features and projects them to fewer channels."""

    mean: Tensor
    matrix: Tensor

    def __init__(self, channels: int, kept: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("matrix", torch.zeros(channels, kept))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) @ self.matrix


class SDM(nn.Module):
    """A trained SDM with its backbone. Load one with `from_pretrained`.

    Attributes:
        config: The content of the export's config.json.
        image_size: The side, in pixels, that frames are resized to.
        fps: The frame rate that the model expects.
        backbone: The frozen image model that turns frames into features.
        projection: The projection of those features to fewer channels, or the identity.
        dynamics: The extractors and predictors, which can be trained.
        probes: The readouts that were fitted, if any. "camera" reads primary tokens, and "object"
            reads residual tokens.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        trained = config["training"]["config"]
        # Export format 1 has no `brightness`.
        vit = SimpleNamespace(**dict(brightness=0) | config["backbone"])
        self.config, self.image_size, self.fps = config, config["image_size"], config["fps"]
        channels = len(vit.blocks) * vit.width + vit.brightness**2
        kept = trained["features"]["projection"]
        self.backbone = ViT(vit).requires_grad_(False)
        self.projection = Projection(channels, kept) if kept else nn.Identity()
        grid = dict(patches=(self.image_size // vit.patch_size) ** 2, brightness=vit.brightness)
        size = dict(matching=False, warping=False) | trained["model"] | grid
        self.dynamics = Dynamics(kept or channels, SimpleNamespace(**size))
        self.probes: dict[str, Readout] = {}

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str]) -> "SDM":
        """Loads an export on the CPU, in float32.

        Args:
            name: The export's folder, or its Hugging Face name.

        Raises:
            UserError: If the export cannot be found, is damaged, or does not hold its backbone.
        """
        folder = fetch(name)
        config = read_config(folder)
        if "backbone_digest" in config:
            raise UserError(
                f"{folder}: has no backbone in it. `sdm export` writes a whole export from it."
            )
        try:
            check_weights(folder / WEIGHTS, config)
            model, tensors = cls(config), safetensors.torch.load_file(folder / WEIGHTS)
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
        return model.eval()

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes the model, with its current weights, as an export.

        The probes, scores and model card are left out, because they were valid only for the weights
        that were loaded.

        Args:
            folder: The folder to write into. An earlier export there is replaced.
        """
        config = copy.deepcopy(self.config)
        config["probes"] = {}
        config["training"].update(held_out={}, scores=[], changed_in_pytorch=True)
        tensors = {name: x.float().contiguous() for name, x in self.state_dict().items()}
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
        rows = [torch.stack(motion) for motion in self.stream(clip, window, source_fps)]
        token = self.dynamics.initial_primary
        tokens = torch.stack(rows, dim=1) if rows else token.new_zeros(2, 0, len(token))
        return Motion(*tokens)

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
        size = self.image_size
        if frames.dtype != torch.uint8 or frames.ndim < 4 or frames.shape[-3:] != (size, size, 3):
            raise UserError(
                f"The frames are {frames.dtype} {list(frames.shape)}. Give uint8 "
                f"[..., {size}, {size}, 3], as `preprocess` returns."
            )
        features = self.projection(self.backbone(frames.flatten(0, -4)))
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

    def loss(self, explained: Explained, labels: Tensor | None = None) -> Tensor:
        """Returns the batch's mean of the loss that the model was trained with.

        Args:
            explained: The result of calling the model on a batch.
            labels: Each clip's label [B], which is STATIC_SCENE, STATIC_CAMERA or UNLABELLED. By
                default, every clip is UNLABELLED.
        """
        options = self.config["training"]["config"]["loss"]

        def error(prediction: Tensor, truth: Tensor) -> Tensor:
            gap = prediction.float() - truth.float()
            return (gap.abs() if options["distance"] == "l1" else gap.square()).mean((1, 2, 3))

        before, after = explained.features[:, :-1], explained.features[:, 1:]
        losses = error(explained.twice, after)
        if labels is not None and options["static_scene"]:
            losses = torch.where(labels == STATIC_SCENE, error(explained.once, after), losses)
        if labels is not None and options["static_camera"]:
            still = options["static_camera_weight"] * error(explained.once, before)
            losses = losses + (labels == STATIC_CAMERA) * still
        return losses.mean()

    def _maps(self, frames: Iterator[Tensor]) -> Iterator[Tensor]:
        """Yields each frame's map, running the backbone on a batch of frames at a time."""
        while batch := list(itertools.islice(frames, FRAMES_PER_BATCH)):
            yield from self.dynamics.maps(self.features(torch.stack(batch)))

    def _frames(self, clip: VideoInput, source_fps: float | None) -> Iterator[Tensor]:
        """Yields each frame at the model's rate and size, on its device."""
        if isinstance(clip, str | os.PathLike):
            clip = iter_frames(clip, self.fps, self.image_size, source_fps=source_fps)
            source_fps = None
        arrays = (checked_frames([x.cpu().numpy() if isinstance(x, Tensor) else x]) for x in clip)
        for frames in at_rate(arrays, self.fps, source_fps):
            pixels = resize(frames, self.image_size)[0]
            yield torch.from_numpy(pixels).to(self.dynamics.initial_primary.device)
