"""The losses of one clip. docs/scr4tch-method.md gives the equations.

Axes: N views, of which c are contexts and t targets; H and W pixels.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.lax import stop_gradient as sg

from sdm_jax.scr4tch import scene, warping
from sdm_jax.scr4tch.augmentation import Augmentation
from sdm_jax.scr4tch.draws import Draws
from sdm_jax.scr4tch.geometry import Camera
from sdm_jax.scr4tch.model import Latents, Network, cameras_of
from sdm_jax.scr4tch.parts import Parts
from sdm_jax.scr4tch.rasteriser import Rasteriser, Rendered
from sdm_jax.scr4tch.schedule import Phase

FADE, RAMP = 0.05, 0.2  # shares of stage 2: C fades to C'; the mask and depth terms come in
CONTEXT_WEIGHT = 0.1
MASK_RATIO = 1.25
SLIP = 0.75  # pixels by which a static edge may miss its place

Terms = dict[str, jax.Array]


class Activations(NamedTuple):
    """What the terms of stage 2 share."""

    frames: jax.Array  # [N, H, W, 3]
    draws: Draws
    latents: Latents
    moving: jax.Array  # [N, H, W]: n
    cameras: Camera  # [N], of one split
    features: jax.Array  # [c, P, D]
    outputs: jax.Array  # [c, H, W, 12]


@dataclasses.dataclass(frozen=True)
class Objective:
    parts: Parts
    augment: Augmentation
    rasterise: Rasteriser
    mask_teacher: str = "latent"
    mask_margin: float = 0.002
    mask_weight: float = 0.02
    mask_balance: float = 1.0
    depth_weight: float = 0.02
    smoothness_weight: float = 0.001
    reprojection_scales: int = 1
    reprojection_fades: bool = True
    noise_backdrop: bool = True

    def __call__(
        self, net: Network, frames: jax.Array, draws: Draws, phase: Phase, progress: jax.Array
    ) -> tuple[jax.Array, Terms]:
        """The loss of frames [N, H, W, 3] and its terms, `progress` of the way through a stage."""
        if phase == Phase.LATENT:
            terms = self.stage_one(net, frames, draws)
            return terms["latent"], {}
        terms = self.stage_two(net, frames, draws, progress, phase == Phase.RENDERED)
        ramp = jnp.minimum(progress / RAMP, 1)
        weights = dict(
            latent=1,
            static=1,
            dynamic=1,
            reprojection=1 - progress if self.reprojection_fades else 1,
            smoothness=self.smoothness_weight,
            mask=ramp * self.mask_weight,
            distillation=ramp * self.depth_weight,
            consistency=ramp * self.depth_weight,
        )
        return jnp.asarray(sum(x * terms.get(name, 0) for name, x in weights.items())), terms

    def stage_one(self, net: Network, frames: jax.Array, draws: Draws) -> Terms:
        latents = self._bootstrap(net, frames, draws)
        (error,) = self._latent_errors(net, frames, draws, latents, latents.cameras, [draws.kept])
        return dict(latent=_mse(error).mean())

    def stage_two(
        self, net: Network, frames: jax.Array, draws: Draws, progress: jax.Array, rendered: bool
    ) -> Terms:
        parts, (contexts, targets) = self.parts, net.model.views(len(frames))
        latents = self._bootstrap(net, frames, draws)
        n = scene.moving(parts, latents)
        both = cameras_of(scene.decode(net, parts, latents, draws.reference))
        both = both._replace(focal=jnp.where(progress < FADE, sg(both.focal), both.focal))
        fade = parts.explicit_cameras * jnp.minimum(progress / FADE, 1)
        tokens = (1 - fade) * latents.cameras + fade * jax.vmap(net.encode_cameras)(both)
        lifted = scene.lift(net, parts, frames, tokens[draws.geometry_split])
        clip = Activations(frames, draws, latents, n, both.at(draws.geometry_split), *lifted)

        kept = [jnp.array(0), draws.kept]
        static, dynamic = self._latent_errors(net, frames, draws, latents, tokens, kept)
        blend = _mse(static + n[targets, ..., None] * (dynamic - static))
        latent = blend + 0.5 * _mse(dynamic) + 0.5 * (1 - n[targets]) * _mse(static)
        terms = dict(latent=latent.mean(), moving=n.mean())

        sources, depth = contexts, scene.depth_of(clip.outputs)
        if rendered:
            views, gaussian_terms = self._gaussians(net, clip)
            terms |= gaussian_terms | self._depths(net, clip, views)
            # Where nothing was drawn there is no depth to lift by.
            drawn = jnp.where(views.alpha > 0.5, views.depth, sg(depth.mean()))[targets]
            sources, depth = np.concatenate([contexts, targets]), jnp.concatenate([depth, drawn])
        if parts.reprojection:
            terms["reprojection"] = warping.reprojection_loss(
                frames, n, clip.cameras, sources, depth, self.reprojection_scales
            )
            terms["smoothness"] = warping.smoothness_loss(frames[sources], depth)
        if parts.masks and self.mask_teacher == "latent":
            labels = self._worse(_mse(static), _local_mean(_mse(dynamic)))
            terms["mask"] = (draws.kept > 0) * self._mask_loss(latents.mask_logits[targets], labels)
        elif parts.masks:
            labels = self._unexplained(frames, sg(clip.cameras), sources, sg(depth))
            terms["mask"] = self._mask_loss(latents.mask_logits[sources], labels)
        return terms

    def _bootstrap(self, net: Network, frames: jax.Array, draws: Draws) -> Latents:
        return net.bootstrap(
            self.augment(draws.augmentation, frames), draws.reference, draws.splits
        )

    def _latent_errors(
        self,
        net: Network,
        frames: jax.Array,
        draws: Draws,
        latents: Latents,
        cameras: jax.Array,
        kept: list[jax.Array],
    ) -> jax.Array:
        """Render minus target [len(kept), t, H, W, 3]. Each split has the other's C [2, N, D]."""
        cameras = cameras[::-1] if self.parts.exchange else cameras
        images = jax.vmap(
            lambda x: scene.latent_images(net, frames, cameras, latents, x, draws.splits)
        )(jnp.stack(kept))
        return images - frames[net.model.views(len(frames))[1]]

    def _gaussians(self, net: Network, clip: Activations) -> tuple[Rendered, Terms]:
        """The deformed render of every view, and Lsta and Ldyn."""
        frames, draws, cameras = clip.frames, clip.draws, clip.cameras
        contexts, targets = net.model.views(len(frames))
        b = draws.routed if self.parts.routing else jnp.array(True)
        routed = jax.tree.map(lambda x: jnp.where(b, x, sg(x)), cameras)
        still = scene.place(clip.outputs, frames[contexts], routed.at(contexts))
        moves = scene.deform(net, self.parts, clip.features, clip.latents, draws.kept)
        moved = jax.vmap(
            lambda x: scene.place(clip.outputs, frames[contexts], sg(cameras.at(contexts)), x)
        )(moves)

        # Gd of every view and then Gs of each target, in one call.
        scenes = jax.tree.map(
            lambda a, b: jnp.concatenate([a, jnp.broadcast_to(b, (len(targets), *b.shape))]),
            *(moved, still),
        )
        eyes = jax.tree.map(lambda *x: jnp.concatenate(x), sg(cameras), routed.at(targets))
        views = jax.vmap(self.rasterise)(scenes, eyes)
        noise = jax.random.uniform(draws.background, frames.shape[1:])
        images = views.over(noise if self.noise_backdrop else scene.backdrop(frames[contexts]))
        errors = _mse(images - jnp.concatenate([frames, frames[targets]]))
        # A mean before the choice of views, or XLA spends minutes on the gradient of every pixel.
        dynamic, static = errors[: len(frames)].mean(axis=(1, 2)), errors[len(frames) :]
        terms = dict(
            static=((1 - self.parts.routing * b * clip.moving[targets]) * static).mean(),
            dynamic=dynamic[targets].mean() + CONTEXT_WEIGHT * dynamic[contexts].mean(),
            overflow=views.overflow.mean(),
        )
        return jax.tree.map(lambda x: x[: len(frames)], views), terms

    def _depths(self, net: Network, clip: Activations, views: Rendered) -> Terms:
        """Ldis and Lcon."""
        contexts, _ = net.model.views(len(clip.frames))
        covered, terms = views.alpha > 0.5, {}
        log_depth = jnp.log(jnp.where(covered, views.depth, 1))
        if self.parts.distillation:
            gap = jnp.abs(jnp.log(scene.depth_of(clip.outputs)) - sg(log_depth[contexts]))
            terms["distillation"] = (covered[contexts] * gap).mean()
        if self.parts.consistency:
            i, origin = clip.draws.single_view, clip.cameras.at(clip.draws.reference[None])
            _, (outputs,) = net.gaussian_pass(clip.frames[i, None], net.encode_cameras(origin))
            x, y, n = jnp.log(scene.depth_of(outputs)), log_depth[i], clip.moving[i]
            x += sg(warping.weighted_mean(y - x, covered[i] * (1 - n)))
            gap = (1 - n) * jnp.abs(x - sg(y)) + n * jnp.abs(sg(x) - y)
            terms["consistency"] = (covered[i] * gap).mean()
        return terms

    def _unexplained(
        self, frames: jax.Array, cameras: Camera, sources: np.ndarray, depth: jax.Array
    ) -> jax.Array:
        """Where the sources, at their depth [S, H, W], miss their neighbours by more than SLIP."""
        errors = warping.reprojection_error(frames, cameras, sources, depth)
        return self._worse(errors, _local_mean(_slip_error(frames[sources])))

    def _worse(self, static: jax.Array, rival: jax.Array) -> jax.Array:
        """Where a static scene's error [..., H, W] is clearly above its rival's."""
        return _local_mean(static) > MASK_RATIO * rival + self.mask_margin

    def _mask_loss(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        costs = optax.sigmoid_binary_cross_entropy(logits, labels)
        return (jnp.where(labels, self.mask_balance, 1) * costs).mean()


def _mse(difference: jax.Array) -> jax.Array:
    """e, [..., H, W]."""
    return jnp.square(difference).mean(axis=-1)


def _slip_error(frames: jax.Array) -> jax.Array:
    """The most e [V, H, W] that a shift by SLIP gives, to first order."""
    down, across = jnp.gradient(frames, axis=(1, 2))
    return SLIP**2 * (_mse(down) + _mse(across))


def _local_mean(errors: jax.Array) -> jax.Array:
    """ē: over 3 x 3 pixels of [V, H, W], with no gradient."""
    x = jnp.pad(sg(errors), ((0, 0), (1, 1), (1, 1)), "edge")
    x = x[:, :-2] + x[:, 1:-1] + x[:, 2:]
    return (x[..., :-2] + x[..., 1:-1] + x[..., 2:]) / 9
