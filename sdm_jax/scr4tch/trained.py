"""Loads, runs and exports a trained Scr4tch. An export is a small folder: a config and weights.

Axes: N views, of which t are targets; H and W pixels. Frames are uint8, and images are floats from
0 to 1.
"""

import dataclasses
import functools
import json
import logging
from pathlib import Path
from typing import Self

import jax
import numpy as np
import safetensors.numpy
import xxhash
from flax import traverse_util
from ml_collections import ConfigDict

from sdm_jax.config import add_later_keys, check, flatten, load_config
from sdm_jax.errors import UserError, check_format, named_damage
from sdm_jax.files import as_path, write_atomically
from sdm_jax.scr4tch import geometry, scene
from sdm_jax.scr4tch.cues import Estimate
from sdm_jax.scr4tch.framing import Framing
from sdm_jax.scr4tch.loss import Learner
from sdm_jax.scr4tch.matching import flow, matched
from sdm_jax.scr4tch.matching.cameras import USUAL_FOCAL
from sdm_jax.scr4tch.model import FOCAL, Latents, Network, Params, Scr4tch
from sdm_jax.scr4tch.parts import Parts, Phase, Schedule
from sdm_jax.scr4tch.rasteriser import Rasteriser, Rendered
from sdm_jax.scr4tch.rules import SCR4TCH
from sdm_jax.scr4tch.scene import Scene
from sdm_jax.training import workdir
from sdm_jax.training.checkpoints import restore_params
from sdm_jax.training.step import op_by_op

# At inference, a tile holds this many times as many Gaussians as in training.
INFERENCE_CAPACITY_FACTOR = 4
# A full tile drops its faintest Gaussians. That is reported past this many for each in the scene.
TOLERATED_OVERFLOW = 0.5

log = logging.getLogger(__name__)

_infer = jax.jit(scene.infer, static_argnums=1)
_read_clip = jax.jit(scene.read_clip, static_argnums=1)
_latent_render = jax.jit(scene.infer_latent, static_argnums=1)
_render = jax.jit(Rasteriser.__call__, static_argnums=0)

FORMAT_VERSION = 1
ABOUT, WEIGHTS = "scr4tch.json", "scr4tch.safetensors"
BUILTIN_FOLDER = Path(__file__).with_name("builtin")
# An export is made to be shared, so these keys, which can name a user's folders, get the defaults.
PRIVATE = (
    "wandb",
    "data.root",
    "data.videos",
    "evaluation.posed",
    "evaluation.davis",
    "evaluation.footage",
)


@dataclasses.dataclass(frozen=True)
class Trained:
    """A model's weights at one step, with its run's config. Its methods take and return NumPy."""

    config: ConfigDict
    step: int
    params: Params

    @functools.cached_property
    def learner(self) -> Learner:
        return Learner.of(self.config)

    @property
    def model(self) -> Scr4tch:
        return self.learner.model

    @property
    def framing(self) -> Framing:
        """Turns a video's frame into one that the methods below take."""
        return Framing(self.config.features.image_size, self.model.matching)

    def usual_focal(self, frame: np.ndarray) -> float:
        """Returns the focal length, in widths of a frame [H, W, 3], that the model starts from."""
        return USUAL_FOCAL * max(frame.shape[:2]) / frame.shape[1] if self.model.matching else FOCAL

    def images(self, frames: np.ndarray) -> np.ndarray:
        """Converts frames [N, H, W, 3] to images of the size at which their scene is rendered."""
        small = np.array([flow.shrink(x) for x in frames]) if self.model.matching else frames
        return small / np.float32(255)

    def infer(
        self, frames: np.ndarray, kept: int | None = None, estimate: Estimate | None = None
    ) -> Scene:
        """Reconstructs one clip's cameras, motion masks, depth and Gaussians.

        Args:
            frames: The clip, uint8 [N, H, W, 3], as `framing` gives its frames.
            kept: How many of the motion tokens to use, from the first. The default is all.
            estimate: For a model with `matching`, the clip's estimate. By default the clip is
                matched by itself, but a longer stretch of its video gives a better one.
        """
        kept = self.model.motion_tokens if kept is None else kept
        inputs = self.images(frames), np.asarray(kept), estimate or self.estimate(frames)
        return jax.device_get(_infer(*self._net, *inputs))

    def estimate(self, frames: np.ndarray) -> Estimate | None:
        """Matches a clip [N, H, W, 3] by itself, if the model has `matching`."""
        contexts, _ = self.model.views(len(frames))
        return matched.estimate(frames, contexts) if self.model.matching else None

    def latents(self, frames: np.ndarray) -> Latents:
        """Runs only the bootstrap pass on a clip [N, H, W, 3]."""
        return jax.device_get(_read_clip(*self._net, self.images(frames), self.estimate(frames))[0])

    def render(self, scene: Scene, time: int, pose: np.ndarray) -> Rendered:
        """Renders a scene's colour, alpha and depth, and warns if much was left out.

        Args:
            scene: A result of `infer`.
            time: The index of the view at whose time the scene is shown.
            pose: The camera-to-world matrix [4, 4] to render from, in the scene's axes.
        """
        gaussians = jax.tree.map(lambda x: x[time], scene.gaussians)
        camera = geometry.camera_of(pose, float(scene.cameras.focal[0]))
        options, (height, width) = self.config.rasteriser, scene.masks.shape[1:]
        # The scenes of a model with `matching` are large, and their depth is smooth.
        capacity = INFERENCE_CAPACITY_FACTOR * options.capacity // (1 + self.model.matching)
        roomy = Rasteriser(height, width, options.tile, capacity)
        view = jax.device_get(_render(roomy, gaussians, camera))
        if view.overflow > TOLERATED_OVERFLOW * len(gaussians.means):
            log.warning("A render left out %d overlaps of a tile and a Gaussian.", view.overflow)
        return view

    def draw(self, scene: Scene, time: int, pose: np.ndarray) -> np.ndarray:
        """Returns the result of `render` as an image [H, W, 3] over the scene's backdrop."""
        return np.clip(self.render(scene, time, pose).over(scene.backdrop), 0, 1)

    def latent_render(self, frames: np.ndarray, kept: int, seen: np.ndarray) -> np.ndarray:
        """Renders a clip's targets [t, H, W, 3] with the transformer, without Gaussians.

        Args:
            frames: The clip, uint8 [N, H, W, 3].
            kept: How many of the motion tokens to use, from the first.
            seen: What the bootstrap sees of the clip, targets included, as `images` gives it.
        """
        inputs = self.images(frames), np.asarray(kept), seen, self.estimate(frames)
        return np.asarray(_latent_render(*self._net, *inputs))

    def untrained(self) -> Self:
        """Returns the same model with fresh weights, as a control."""
        params = op_by_op(self.learner.init, jax.random.key(self.config.seed))
        return dataclasses.replace(self, step=0, params=params)

    @property
    def _net(self) -> tuple[Network, Parts]:
        return Network(self.model, self.params), self.learner.objective.parts


def find(model: str | Path | None) -> Path:
    """Returns the folder of a `--model`. None, "builtin" and "scr4tch" name the package's."""
    if model is None or (model in ("builtin", SCR4TCH) and not Path(model).is_dir()):
        return BUILTIN_FOLDER
    return as_path(model)


def load(folder: Path = BUILTIN_FOLDER) -> Trained:
    """Loads an export, the newest checkpoint in a work directory, or else the built-in model.

    Raises:
        UserError: If the folder holds neither an export nor a run that has reached stage 2.
    """
    if is_export(folder):
        config, step, checksum = _read_about(folder)
        return Trained(config, step, _read_params(folder, config, checksum))
    config, step = read_config(folder), workdir.saved_step(folder)
    schedule = Schedule.of(config, workdir.read_record(folder, SCR4TCH)["border"])
    if schedule.phase(step - 1) < Phase.RENDERED:
        log.warning(
            "%s: stopped before it drew Gaussians, so they have not learned to move.", folder
        )
    return Trained(config, step, restore(folder, config, step))


def read_config(folder: Path) -> ConfigDict:
    """Returns the config of an export, or of a run that has reached stage 2. It uses no device."""
    if is_export(folder):
        return _read_about(folder)[0]
    record, step = workdir.read_record(folder, SCR4TCH), workdir.saved_step(folder)
    if step <= record["border"]:
        raise UserError(
            f"{folder}: has no checkpoint of stage 2, which follows step {record['border']} and "
            "learns the cameras. Train further."
        )
    return ConfigDict(record["config"])


def is_export(folder: Path) -> bool:
    return (folder / ABOUT).exists() and not (folder / workdir.RECORD).exists()


def restore(folder: Path, config: ConfigDict, step: int) -> Params:
    """Returns the weights that the run in `folder` saved at `step`."""
    shapes = jax.eval_shape(Learner.of(config).init, jax.random.key(0))
    return restore_params(folder / workdir.CHECKPOINTS, step, shapes)


def export(folder: Path, config: ConfigDict, step: int, params: Params) -> None:
    """Writes a model into a folder, in place of any earlier export of Scr4tch there."""
    shared, defaults = ConfigDict(config.to_dict()), flatten(load_config(SCR4TCH))
    shared.update_from_flattened_dict({key: defaults[key] for key in PRIVATE})
    weights = safetensors.numpy.save(traverse_util.flatten_dict(jax.device_get(params), sep="."))
    checksum = xxhash.xxh3_64_hexdigest(weights)
    about = dict(format=FORMAT_VERSION, step=step, checksum=checksum, config=shared.to_dict())
    write_atomically(folder / WEIGHTS, weights)
    write_atomically(folder / ABOUT, json.dumps(about, indent=1).encode())


def _read_about(folder: Path) -> tuple[ConfigDict, int, str]:
    """Returns an export's checked config, its step and its weights' checksum. It uses no device."""
    path = folder / ABOUT
    with named_damage(f"{path}: is damaged. Export or copy the model again."):
        about = json.loads(path.read_bytes())
        check_format(path, about["format"], FORMAT_VERSION)
        add_later_keys(about["config"])
        check(config := ConfigDict(about["config"]))
        return config, int(about["step"]), about["checksum"]


def _read_params(folder: Path, config: ConfigDict, checksum: str) -> Params:
    """Returns an export's weights, which must have this checksum and suit this config."""
    path = folder / WEIGHTS
    weights = path.read_bytes() if path.is_file() else b""
    if xxhash.xxh3_64_hexdigest(weights) == checksum:
        params = traverse_util.unflatten_dict(safetensors.numpy.load(weights), sep=".")
        shapes = jax.eval_shape(Learner.of(config).init, jax.random.key(0))
        if jax.tree.map(np.shape, params) == jax.tree.map(np.shape, shapes):
            return jax.device_put(params)
    raise UserError(
        f"{path}: is missing, or does not match {ABOUT}. Export or copy the model again."
    )
