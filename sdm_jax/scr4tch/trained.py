"""Loads and runs a trained Scr4tch, for `sdm probe` and `sdm reconstruct`.

Axes: N views, of which t are targets; H and W pixels. Frames are uint8, and images are floats from
0 to 1.
"""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from ml_collections import ConfigDict

from sdm_jax.errors import UserError
from sdm_jax.scr4tch import poses, scene
from sdm_jax.scr4tch.learner import Learner
from sdm_jax.scr4tch.model import Latents, Network, Params, Scr4tch, init_params
from sdm_jax.scr4tch.parts import Parts
from sdm_jax.scr4tch.rasteriser import Rasteriser, Rendered
from sdm_jax.scr4tch.rules import SCR4TCH
from sdm_jax.scr4tch.scene import Scene
from sdm_jax.scr4tch.schedule import Phase, Schedule
from sdm_jax.training import workdir
from sdm_jax.training.checkpoints import restore_params

INFERENCE_CAPACITY_FACTOR = (
    4  # At inference, a tile holds this many times as many Gaussians as in training.
)

log = logging.getLogger(__name__)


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

    def infer(self, frames: np.ndarray, kept: int | None = None) -> Scene:
        """Reconstructs one clip's cameras, motion masks, depth and Gaussians.

        Args:
            frames: The clip, uint8 [N, H, W, 3], at the model's image size.
            kept: How many of the motion tokens to use, from the first. The default is all.
        """
        return jax.device_get(_infer(*self._net, frames / np.float32(255), self._kept(kept)))

    def latents(self, frames: np.ndarray) -> Latents:
        """Runs only the bootstrap pass on a clip [N, H, W, 3]."""
        return jax.device_get(_latents(*self._net, frames / np.float32(255), self._kept(None)))

    def render(self, scene: Scene, time: int, pose: np.ndarray) -> Rendered:
        """Renders a scene's colour, alpha and depth, and warns if any Gaussian was left out.

        Args:
            scene: A result of `infer`.
            time: The index of the view at whose time the scene is shown.
            pose: The camera-to-world matrix [4, 4] to render from, in the scene's axes.
        """
        gaussians = jax.tree.map(lambda x: x[time], scene.gaussians)
        camera = poses.camera(pose, float(scene.cameras.focal[0]))
        rasterise = self.learner.objective.rasterise
        roomy = dataclasses.replace(
            rasterise, capacity=INFERENCE_CAPACITY_FACTOR * rasterise.capacity
        )
        view = jax.device_get(_render(roomy, gaussians, camera))
        if view.overflow:
            log.warning("A render left out %d overlaps of a tile and a Gaussian.", view.overflow)
        return view

    def draw(self, scene: Scene, time: int, pose: np.ndarray) -> np.ndarray:
        """Returns the result of `render` as an image [H, W, 3] over the scene's backdrop."""
        return np.clip(self.render(scene, time, pose).over(scene.backdrop), 0, 1)

    def latent_render(
        self, frames: np.ndarray, kept: int | None = None, styled: np.ndarray | None = None
    ) -> np.ndarray:
        """Renders a clip's targets [t, H, W, 3] with the transformer, without Gaussians.

        Args:
            frames: The clip, uint8 [N, H, W, 3]. The bootstrap sees all of it, targets included.
            kept: How many of the motion tokens to use, from the first. The default is all.
            styled: Images [N, H, W, 3] from 0 to 1 for the bootstrap to see in place of `frames`.
        """
        images = frames / np.float32(255)
        seen = images if styled is None else styled
        return np.asarray(_latent_render(*self._net, images, self._kept(kept), seen))

    def untrained(self) -> Self:
        """Returns the same model with fresh weights, as a control."""
        params = jax.jit(init_params, static_argnums=0)(
            self.model, jax.random.key(self.config.seed)
        )
        return dataclasses.replace(self, step=0, params=params)

    @property
    def _net(self) -> tuple[Scr4tch, Parts, Params]:
        return self.model, self.learner.objective.parts, self.params

    def _kept(self, kept: int | None) -> np.ndarray:
        return np.asarray(self.model.motion_tokens if kept is None else kept)


def load(folder: Path) -> Trained:
    """Loads the newest checkpoint in a run's work directory.

    Raises:
        UserError: If the folder holds no run of Scr4tch that has reached stage 2.
    """
    config, step = read_config(folder), workdir.saved_step(folder)
    border, stages = workdir.read_record(folder, SCR4TCH)["border"], config.stages
    schedule = Schedule(config.steps, border, stages.unrendered, stages.spacing)
    if schedule.phase(step - 1) < Phase.RENDERED:
        log.warning(
            "%s: stopped before it drew Gaussians, so they have not learned to move.", folder
        )
    return Trained(config, step, restore(folder, config, step))


def read_config(folder: Path) -> ConfigDict:
    """Returns the config of a run, which must have reached stage 2. It uses no device."""
    record, step = workdir.read_record(folder, SCR4TCH), workdir.saved_step(folder)
    if step <= record["border"]:
        raise UserError(
            f"{folder}: has no checkpoint of stage 2, which follows step {record['border']} and "
            "learns the cameras. Train further."
        )
    return ConfigDict(record["config"])


def restore(folder: Path, config: ConfigDict, step: int) -> Params:
    """Returns the weights that the run in `folder` saved at `step`."""
    shapes = jax.eval_shape(Learner.of(config).init, jax.random.key(0))
    return restore_params(folder / workdir.CHECKPOINTS, step, shapes)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _infer(model: Scr4tch, parts: Parts, params: Params, *inputs: Any) -> Scene:
    return scene.infer(Network(model, params), parts, *inputs)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _latents(model: Scr4tch, parts: Parts, params: Params, *inputs: Any) -> Latents:
    return _infer(model, parts, params, *inputs).latents  # The compiler drops the rest.


@functools.partial(jax.jit, static_argnums=(0, 1))
def _latent_render(model: Scr4tch, parts: Parts, params: Params, *inputs: Any) -> jax.Array:
    return scene.infer_latent(Network(model, params), parts, *inputs)


_render = jax.jit(Rasteriser.__call__, static_argnums=0)
