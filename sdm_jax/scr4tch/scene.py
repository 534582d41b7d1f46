"""From a clip's tokens to its images and its 4D scene, in training and at inference alike.

Axes: N views, of which c are contexts and t targets; H and W pixels, G = c H W Gaussians, D width.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdm_jax.scr4tch import geometry, patches
from sdm_jax.scr4tch.geometry import NO_TURN, Camera
from sdm_jax.scr4tch.model import DIAGONAL, Latents, Network, cameras_of
from sdm_jax.scr4tch.parts import Parts
from sdm_jax.scr4tch.rasteriser import Gaussians

DEFORMATION_SCALE = 0.1  # of dx and dq


class Scene(NamedTuple):
    """In the axes of the reference view, and at the model's own scale."""

    cameras: Camera  # [N]
    masks: jax.Array  # [N, H, W]: m, where 1 is moving
    depth: jax.Array  # [c, H, W]: z
    gaussians: Gaussians  # [N, G], at each view's time
    backdrop: jax.Array  # [3]
    latents: Latents


def infer(net: Network, parts: Parts, frames: jax.Array, kept: jax.Array) -> Scene:
    """From frames [N, H, W, 3], with `kept` motion tokens."""
    latents, cameras, tokens = _observe(net, parts, frames)
    masks = moving(parts, latents)
    features, outputs = lift(net, parts, frames, tokens)
    moves = deform(net, parts, features, latents, kept)
    contexts, _ = net.model.views(len(frames))
    gaussians = jax.vmap(lambda x: place(outputs, frames[contexts], cameras.at(contexts), x))(moves)
    return Scene(cameras, masks, depth_of(outputs), gaussians, backdrop(frames[contexts]), latents)


def infer_latent(
    net: Network, parts: Parts, frames: jax.Array, kept: jax.Array, seen: jax.Array
) -> jax.Array:
    """Id [t, H, W, 3], from the contexts of `frames`, and tokens that are read from `seen`."""
    latents, _, tokens = _observe(net, parts, seen)
    return latent_images(net, frames, jnp.stack([tokens] * 2), latents, kept, _diagonal(net))


def _observe(net: Network, parts: Parts, frames: jax.Array) -> tuple[Latents, Camera, jax.Array]:
    """The bootstrap's results, the mean of the two splits' cameras [N], and their C [N, D]."""
    reference = jnp.array(len(frames) // 2)
    latents = net.bootstrap(frames, reference, _diagonal(net))
    cameras = cameras_of(decode(net, parts, latents, reference).mean(axis=0))
    tokens = net.encode_cameras(cameras) if parts.explicit_cameras else latents.cameras.mean(axis=0)
    return latents, cameras, tokens


def _diagonal(net: Network) -> jax.Array:
    return patches.split_patches(jnp.asarray(DIAGONAL), net.model.side)


def backdrop(contexts: jax.Array) -> jax.Array:
    """The colour [3] that shows where no Gaussian is: the mean of frames [c, H, W, 3]."""
    return contexts.mean(axis=(0, 1, 2))


def moving(parts: Parts, latents: Latents) -> jax.Array:
    """n = sg(m), [N, H, W]."""
    return parts.masks * jax.lax.stop_gradient(jax.nn.sigmoid(latents.mask_logits))


def decode(net: Network, parts: Parts, latents: Latents, reference: jax.Array) -> jax.Array:
    """Each split's cameras, [2, N, 7]."""
    decoded = jax.vmap(net.decode_cameras, (0, None))(latents.cameras, reference)
    return decoded if parts.intrinsics else decoded.at[..., 6].set(0)


@jax.named_scope("latent_render")
def latent_images(
    net: Network,
    frames: jax.Array,
    cameras: jax.Array,
    latents: Latents,
    kept: jax.Array,
    splits: jax.Array,
) -> jax.Array:
    """The targets [t, H, W, 3]. Each split's patches [2, P / 2] are drawn with its C [2, N, D]."""
    contexts, targets = net.model.views(len(frames))
    tokens = cameras + net.time_tokens(latents.times, kept)
    halves = jax.vmap(net.latent_render, (None, 0, None, None, 0))(
        frames[contexts], tokens, latents.motion, kept, splits
    )
    drawn = halves.swapaxes(0, 1).reshape(len(targets), splits.size, -1)
    return patches.unpatchify(drawn[:, jnp.argsort(splits.ravel())], net.model.patch_size)


def lift(
    net: Network, parts: Parts, frames: jax.Array, cameras: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The contexts' F [c, P, D] and head outputs [c, H, W, 12], from all frames and their C."""
    contexts, _ = net.model.views(len(frames))
    if parts.context_only:
        return net.gaussian_pass(frames[contexts], cameras[contexts])
    features, outputs = net.gaussian_pass(frames, cameras)
    return features[contexts], outputs[contexts]


def depth_of(outputs: jax.Array) -> jax.Array:
    """z [..., H, W], from 1 to 100."""
    return 1 / (0.01 + 0.99 * jax.nn.sigmoid(outputs[..., 0]))


def deform(
    net: Network, parts: Parts, features: jax.Array, latents: Latents, kept: jax.Array
) -> jax.Array:
    """n·(dx, dq) of each context's pixels at each view's time, [N, c, H, W, 7]."""
    count, *sides = latents.mask_logits.shape
    contexts, _ = net.model.views(count)
    if not parts.deformation:
        return jnp.zeros((count, len(contexts), *sides, 7))
    times = net.time_tokens(latents.times, kept)
    of_contexts = jax.vmap(net.deformation, (0, 0, None, None, None))
    g = jax.vmap(lambda to: of_contexts(features, times[contexts], to, latents.motion, kept))(times)
    moves = DEFORMATION_SCALE * (g - g[contexts, np.arange(len(contexts))])
    gated = parts.masks and parts.mask_gate
    return moves * moving(parts, latents)[contexts, ..., None] if gated else moves


def place(
    outputs: jax.Array, frames: jax.Array, cameras: Camera, moves: jax.Array | None = None
) -> Gaussians:
    """One Gaussian for each pixel of the contexts, moved by one time's [c, H, W, 7] if given."""

    def of_view(
        a: jax.Array, frame: jax.Array, camera: Camera, move: jax.Array | None
    ) -> Gaussians:
        z = depth_of(a)
        means = camera.lift(z)
        scales = z[..., None] / (camera.focal * len(z)) * (0.25 + jax.nn.sigmoid(a[..., 1:4] - 3))
        turns = geometry.multiply(camera.quaternion, geometry.unit(a[..., 4:8] + NO_TURN))
        if move is not None:
            means += z[..., None] * camera.turn_to_world(move[..., :3])
            turns = geometry.multiply(geometry.unit(move[..., 3:] + NO_TURN), turns)
        return Gaussians(means, scales, turns, jax.nn.sigmoid(a[..., 8]), frame + a[..., 9:] / 4)

    views = jax.vmap(of_view)(outputs, frames, cameras, moves)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[3:]), views)
