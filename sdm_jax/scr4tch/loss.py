"""Computes Scr4tch's loss on one clip. docs/scr4tch.md gives the equations.

Stage 1 trains only the latent render, in which the transformer itself draws the target views. Stage
2 adds explicit cameras, motion masks, depth and Gaussians.

Axes: N views, of which c are contexts, t are targets and S have a depth; H and W pixels, P patches,
D width.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.lax import stop_gradient as sg

from sdm_jax.scr4tch import layers, scene, warping
from sdm_jax.scr4tch.augmentation import Augmentation
from sdm_jax.scr4tch.cues import SHRINK, Estimate
from sdm_jax.scr4tch.geometry import Camera
from sdm_jax.scr4tch.model import Latents, Network, Params, Scr4tch, cameras_of, init_params
from sdm_jax.scr4tch.parts import Parts, Phase
from sdm_jax.scr4tch.rasteriser import Rasteriser, Rendered

NO_MOTION = 0.25  # With this probability, a clip keeps no motion token.
FADE = 0.05  # Over this first fraction of stage 2, re-encoded cameras replace the camera tokens.
RAMP = 0.2  # Over this first fraction of stage 2, the mask and depth terms reach their full weight.
CONTEXT_WEIGHT = 0.1  # In the deformed render's loss, contexts weigh this much and targets 1.
MASK_RATIO = 1.25  # A pixel is labelled as moving once its error is this many times the baseline.
MAX_MISALIGNMENT = 0.75  # A static edge may miss its place by this many pixels.

Terms = dict[str, jax.Array]


class Draws(NamedTuple):
    """The random choices for one clip, whose frames have P patches each."""

    reference: jax.Array  # int []: the index of the reference view
    splits: jax.Array  # int [2, P / 2]: the patches of splits A and B
    kept: jax.Array  # int []: how many motion tokens nested dropout keeps
    geometry_split: jax.Array  # int []: the split whose cameras place and render the Gaussians
    routed: jax.Array  # bool []: whether the undeformed render sends gradients to the cameras
    single_view: jax.Array  # int []: the view on which depth consistency is measured
    augmentation: jax.Array  # the random key of the augmentation
    background: jax.Array  # the random key of the noise behind the Gaussians

    @classmethod
    def of(cls, key: jax.Array, model: Scr4tch, views: int, nested_dropout: bool) -> Self:
        """Draws the choices for a clip. Without `nested_dropout`, every motion token is kept."""
        first, augmentation, background = jax.random.split(key, 3)
        u = jax.random.uniform(first, (10,))
        nested = jnp.where(u[0] < NO_MOTION, 0, (model.motion_tokens + 1) ** u[1]).astype(int)
        return cls(
            reference=(views * u[2]).astype(int),
            splits=layers.split_patches(jnp.argsort(u[6:]), model.side),
            kept=nested if nested_dropout else jnp.array(model.motion_tokens),
            geometry_split=(2 * u[3]).astype(int),
            routed=u[4] < 0.5,
            single_view=(views * u[5]).astype(int),
            augmentation=augmentation,
            background=background,
        )


class Activations(NamedTuple):
    """The inputs and intermediate results that the terms of stage 2 share."""

    frames: jax.Array  # [N, H, W, 3]
    draws: Draws
    latents: Latents
    moving: jax.Array  # [N, H, W]: the motion masks, without gradient
    cameras: Camera  # [N]: the cameras of one split
    outputs: jax.Array  # [c, H, W, 12]: the Gaussian head's raw outputs
    moves: jax.Array  # [N, c, H, W, 7]: how the contexts' Gaussians have moved at each time
    estimate: Estimate | None = None


@dataclasses.dataclass(frozen=True)
class Objective:
    """The loss of both stages. The attributes from `mask_teacher` on are `config.loss`.

    Attributes:
        parts: Which parts of the method are on.
        augment: The augmentation of the bootstrap's input.
        rasterise: The renderer of the Gaussians.
        mask_teacher: What labels a pixel as moving. With "latent", the static latent render does
            worse there than the dynamic one. With "reprojection", the reprojection error is more
            than a misalignment of MAX_MISALIGNMENT pixels explains. With "matching", the labels are
            the estimate's soft masks.
        mask_margin: The further squared error that a pixel needs to be labelled as moving.
        mask_weight: The weight of the mask loss.
        mask_balance: The weight of a moving pixel in the mask loss, where a static one has 1.
        depth_weight: The weight of depth distillation and of depth consistency.
        motion_weight: The weight of the reprojection loss of the moved points.
        smoothness_weight: The weight of the smoothness loss.
        reprojection_scales: The number of image scales that the reprojection loss averages.
        reprojection_fades: Whether that loss's weight falls linearly to 0 over stage 2.
        noise_backdrop: Whether Gaussians are drawn over noise, or the contexts' mean colour.
    """

    parts: Parts
    augment: Augmentation
    rasterise: Rasteriser
    mask_teacher: str = "latent"
    mask_margin: float = 0.002
    mask_weight: float = 0.02
    mask_balance: float = 1.0
    depth_weight: float = 0.02
    motion_weight: float = 1.0
    smoothness_weight: float = 0.001
    reprojection_scales: int = 1
    reprojection_fades: bool = True
    noise_backdrop: bool = True

    def __call__(
        self,
        net: Network,
        frames: jax.Array,
        draws: Draws,
        phase: Phase,
        progress: jax.Array,
        estimate: Estimate | None = None,
    ) -> tuple[jax.Array, Terms]:
        """Returns the loss of one clip, and its unweighted terms by name (none in stage 1).

        Args:
            net: The model with its weights.
            frames: The clean frames, [N, H, W, 3] from 0 to 1.
            draws: The clip's random choices.
            phase: The phase of training, which decides which terms are computed.
            progress: The fraction of the current stage that is done.
            estimate: What matching has found, for a model with `matching`.
        """
        if phase == Phase.LATENT:
            return self.stage_one(net, frames, draws, estimate), {}
        terms = self.stage_two(net, frames, draws, progress, phase == Phase.RENDERED, estimate)
        ramp = jnp.minimum(progress / RAMP, 1)
        fade = 1 - progress if self.reprojection_fades else 1
        weights = dict(
            latent=1,
            static=1,
            dynamic=1,
            reprojection=fade,
            motion=fade * self.motion_weight,
            smoothness=self.smoothness_weight,
            mask=ramp * self.mask_weight,
            distillation=ramp * self.depth_weight,
            consistency=ramp * self.depth_weight,
        )
        total = sum(weight * terms.get(name, 0) for name, weight in weights.items())
        return jnp.asarray(total), terms

    def stage_one(
        self, net: Network, frames: jax.Array, draws: Draws, estimate: Estimate | None = None
    ) -> jax.Array:
        """Returns the only term of stage 1: the squared error of the targets' latent render."""
        augmented = self.augment(draws.augmentation, frames)
        latents = net.bootstrap(augmented, draws.reference, draws.splits, estimate)
        (error,) = self._latent_errors(net, frames, draws, latents, latents.cameras, [draws.kept])
        return _mse(error).mean()

    def stage_two(
        self,
        net: Network,
        frames: jax.Array,
        draws: Draws,
        progress: jax.Array,
        rendered: bool,
        estimate: Estimate | None = None,
    ) -> Terms:
        """Returns the unweighted terms of stage 2. Gaussians are drawn only if `rendered`.

        Two entries are metrics and not losses: `moving` is the mean of the masks, and `overflow`
        counts what the rasteriser left out.
        """
        parts = self.parts
        contexts, targets = net.model.views(len(frames))
        augmented = self.augment(draws.augmentation, frames)
        latents = net.bootstrap(augmented, draws.reference, draws.splits, estimate)
        moving = scene.moving(parts, latents)

        # Both splits' cameras are decoded and encoded again. While the new tokens fade in, the
        # focal length is frozen.
        both = cameras_of(scene.decode(net, parts, latents, draws.reference))
        both = both._replace(focal=jnp.where(progress < FADE, sg(both.focal), both.focal))
        if estimate:
            both = jax.tree.map(lambda x: jnp.stack([x, x]), estimate.cameras)
        fade = parts.explicit_cameras * jnp.minimum(progress / FADE, 1)
        tokens = (1 - fade) * latents.cameras + fade * jax.vmap(net.encode_cameras)(both)
        features, outputs = scene.lift(net, parts, frames, tokens[draws.geometry_split], estimate)
        cameras = both.at(draws.geometry_split)
        moves = scene.deform(net, parts, features, latents, draws.kept, estimate)
        clip = Activations(frames, draws, latents, moving, cameras, outputs, moves, estimate)

        kept = [jnp.array(0), draws.kept]
        static, dynamic = self._latent_errors(net, frames, draws, latents, tokens, kept)
        blend = _mse(static + moving[targets, ..., None] * (dynamic - static))
        latent = blend + 0.5 * _mse(dynamic) + 0.5 * (1 - moving[targets]) * _mse(static)
        terms = dict(latent=latent.mean(), moving=moving.mean())

        sources, depth = contexts, scene.depth_of(clip.outputs)
        if rendered:
            views, gaussian_terms = self._gaussians(net, clip)
            terms |= gaussian_terms | self._depths(net, clip, views)
            # Where nothing was drawn there is no depth to lift by.
            drawn = jnp.where(views.alpha > 0.5, views.depth, sg(depth.mean()))[targets]
            sources = np.concatenate([contexts, targets])
            depth = jnp.concatenate([depth, drawn])
        if parts.reprojection:
            terms["reprojection"] = warping.reprojection_loss(
                frames, moving, clip.cameras, sources, depth, self.reprojection_scales
            )
            terms["smoothness"] = warping.smoothness_loss(frames[sources], depth)
        if parts.reprojection and parts.deformation and self.motion_weight:
            # Every pixel counts, but only the moves learn, and those are gated by the masks.
            fixed = jnp.zeros_like(moving), sg(cameras), contexts, sg(depth[: len(contexts)])
            terms["motion"] = warping.reprojection_loss(
                frames, *fixed, self.reprojection_scales, moves[..., :3]
            )
        if parts.masks and self.mask_teacher == "latent":
            labels = self._clearly_worse(_mse(static), _local_mean(_mse(dynamic)))
            terms["mask"] = (draws.kept > 0) * self._mask_loss(latents.mask_logits[targets], labels)
        elif parts.masks and estimate and self.mask_teacher == "matching":
            labels = jax.nn.sigmoid(estimate.mask_logits)
            terms["mask"] = self._mask_loss(latents.mask_logits, labels)
        elif parts.masks:
            labels = self._unexplained(frames, sg(clip.cameras), sources, sg(depth))
            terms["mask"] = self._mask_loss(latents.mask_logits[sources], labels)
        return terms

    def _latent_errors(
        self,
        net: Network,
        frames: jax.Array,
        draws: Draws,
        latents: Latents,
        cameras: jax.Array,
        kept: list[jax.Array],
    ) -> jax.Array:
        """Returns latent renders minus their targets, [len(kept), t, H, W, 3].

        There is one render for each count of motion tokens in `kept`. `cameras` holds the camera
        tokens of both splits, [2, N, D], and each split is rendered with the other's.
        """
        cameras = cameras[::-1] if self.parts.exchange else cameras
        _, targets = net.model.views(len(frames))

        def render(count: jax.Array) -> jax.Array:
            return scene.latent_images(net, frames, cameras, latents, count, draws.splits)

        return jax.vmap(render)(jnp.stack(kept)) - frames[targets]

    def _gaussians(self, net: Network, clip: Activations) -> tuple[Rendered, Terms]:
        """Returns the deformed render of every view, and the photometric losses of the Gaussians.

        `dynamic` is the error of the deformed render, whose cameras get no gradient. `static` is
        that of the undeformed render on the targets. In a routed clip it trains the cameras, but
        only on static pixels. In other clips it covers every pixel, with the cameras detached.
        With an estimate it is left out: no camera learns, and it would teach movers to fade.
        """
        frames, draws, cameras = clip.frames, clip.draws, clip.cameras
        contexts, targets = net.model.views(len(frames))
        still = targets[:0] if clip.estimate else targets  # the views of the undeformed render
        is_routed = draws.routed if self.parts.routing else jnp.array(True)
        routed = jax.tree.map(lambda x: jnp.where(is_routed, x, sg(x)), cameras)
        undeformed = scene.place(clip.outputs, frames[contexts], routed.at(contexts))
        deformed = jax.vmap(
            lambda x: scene.place(clip.outputs, frames[contexts], sg(cameras.at(contexts)), x)
        )(clip.moves)

        def append_for_each_target(batch: jax.Array, one: jax.Array) -> jax.Array:
            return jnp.concatenate([batch, jnp.broadcast_to(one, (len(still), *one.shape))])

        # One call renders the deformed scene in every view, then the undeformed one in each target.
        scenes = jax.tree.map(append_for_each_target, deformed, undeformed)
        viewpoints = jax.tree.map(lambda *x: jnp.concatenate(x), sg(cameras), routed.at(still))
        views = jax.vmap(self.rasterise)(scenes, viewpoints)
        noise = jax.random.uniform(draws.background, frames.shape[1:])
        images = views.over(noise if self.noise_backdrop else scene.backdrop(frames[contexts]))
        errors = _mse(images - jnp.concatenate([frames, frames[still]]))
        # Pixels are averaged before views are picked, or XLA spends minutes on the gradient of
        # every pixel.
        dynamic, static = errors[: len(frames)].mean(axis=(1, 2)), errors[len(frames) :]
        terms = dict(
            dynamic=dynamic[targets].mean() + CONTEXT_WEIGHT * dynamic[contexts].mean(),
            overflow=views.overflow.mean(),
        )
        if len(still):
            counted = 1 - self.parts.routing * is_routed * clip.moving[still]
            terms["static"] = (counted * static).mean()
        return jax.tree.map(lambda x: x[: len(frames)], views), terms

    def _depths(self, net: Network, clip: Activations, views: Rendered) -> Terms:
        """Returns the two losses on log depth, which count only where the Gaussians cover a pixel.

        In `distillation`, rendered depth teaches the depth that the head predicts for the contexts.
        In `consistency`, rendered depth teaches single-view depth on static pixels, and learns from
        it on moving ones.
        """
        contexts, _ = net.model.views(len(clip.frames))
        covered, terms = views.alpha > 0.5, {}
        log_depth = jnp.log(jnp.where(covered, views.depth, 1))
        if self.parts.distillation:
            gap = jnp.abs(jnp.log(scene.depth_of(clip.outputs)) - sg(log_depth[contexts]))
            terms["distillation"] = (covered[contexts] * gap).mean()
        if self.parts.consistency:
            i = clip.draws.single_view
            origin = clip.cameras.at(clip.draws.reference[None])
            _, (outputs,) = net.gaussian_pass(clip.frames[i, None], net.encode_cameras(origin))
            single = jnp.log(scene.depth_of(outputs))
            rendered, moving = log_depth[i], clip.moving[i]
            # One view cannot tell the scene's scale, so it takes that of the static pixels' render.
            single += sg(warping.weighted_mean(rendered - single, covered[i] * (1 - moving)))
            gap = (1 - moving) * jnp.abs(single - sg(rendered))
            gap += moving * jnp.abs(sg(single) - rendered)
            terms["consistency"] = (covered[i] * gap).mean()
        return terms

    def _unexplained(
        self, frames: jax.Array, cameras: Camera, sources: np.ndarray, depth: jax.Array
    ) -> jax.Array:
        """Marks the pixels [S, H, W] that a static scene cannot explain.

        At their `depth` [S, H, W], these pixels of the views `sources` differ from the neighbouring
        views by more than a misalignment of MAX_MISALIGNMENT pixels would cause.
        """
        errors = warping.reprojection_error(frames, cameras, sources, depth)
        return self._clearly_worse(errors, _local_mean(_slip_error(frames[sources])))

    def _clearly_worse(self, static: jax.Array, baseline: jax.Array) -> jax.Array:
        """Marks where a static scene's error [..., H, W] is clearly above a baseline's error."""
        return _local_mean(static) > MASK_RATIO * baseline + self.mask_margin

    def _mask_loss(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        costs = optax.sigmoid_binary_cross_entropy(logits, labels)
        return ((1 + (self.mask_balance - 1) * labels) * costs).mean()


def _mse(difference: jax.Array) -> jax.Array:
    """Returns each pixel's mean squared error [..., H, W] from RGB differences [..., H, W, 3]."""
    return jnp.square(difference).mean(axis=-1)


def _slip_error(frames: jax.Array) -> jax.Array:
    """Returns, to first order, the largest squared error [S, H, W] of a MAX_MISALIGNMENT shift."""
    down, across = jnp.gradient(frames, axis=(1, 2))
    return MAX_MISALIGNMENT**2 * (_mse(down) + _mse(across))


def _local_mean(errors: jax.Array) -> jax.Array:
    """Averages error maps [views, H, W] over 3 x 3 pixels, with no gradient."""
    x = jnp.pad(sg(errors), ((0, 0), (1, 1), (1, 1)), "edge")
    x = x[:, :-2] + x[:, 1:-1] + x[:, 2:]
    return (x[..., :-2] + x[..., 1:-1] + x[..., 2:]) / 9


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """A batch of B clips. Training sees nothing of its data but the frames."""

    frames: Any  # uint8 [B, N, H, W, 3]
    keys: Any  # uint32 [B, 2], from which each clip's random choices come
    progress: Any  # float32 [B], the fraction of the stage that is done
    phase: Phase = dataclasses.field(metadata=dict(static=True))
    estimates: Estimate | None = None  # [B], which matching has made from the frames


@dataclasses.dataclass(frozen=True)
class Learner:
    """A model and its objective, as the `init` and the `loss` that the training step calls."""

    model: Scr4tch
    objective: Objective

    @classmethod
    def of(cls, config: Any) -> Self:
        size = config.features.image_size // (SHRINK if config.model.matching else 1)
        objective = Objective(
            Parts(**config.parts),
            Augmentation(**config.augment),
            Rasteriser(size, size, **config.rasteriser),
            **config.loss,
        )
        return cls(Scr4tch(size, **config.model, remat=config.speed.remat), objective)

    def init(self, key: jax.Array) -> Params:
        return init_params(self.model, key)

    def loss(self, params: Params, batch: Batch) -> tuple[jax.Array, Terms]:
        """Returns the loss and its terms, averaged over the batch."""
        return jax.tree.map(jnp.mean, self.losses(params, batch))

    def losses(self, params: Params, batch: Batch) -> tuple[jax.Array, Terms]:
        """Returns each clip's loss and its terms, all of shape [B]."""
        clips = batch.frames, batch.keys, batch.progress, batch.estimates
        return jax.vmap(functools.partial(self._clip_loss, batch.phase, params))(*clips)

    @functools.partial(jax.jit, static_argnums=(0, 1))  # Batches of any size then share one trace.
    def _clip_loss(self, phase: Phase, params: Params, *clip: Any) -> tuple[jax.Array, Terms]:
        frames, key, progress, estimate = clip
        key = jax.random.wrap_key_data(key, impl="threefry2x32")
        draws = Draws.of(key, self.model, len(frames), self.objective.parts.nested_dropout)
        images = estimate.images if estimate else frames / 255
        return self.objective(Network(self.model, params), images, draws, phase, progress, estimate)
