"""Builds a clip's images and its 4D scene from its tokens, in training and at inference alike.

Axes: N views, of which c are contexts and t targets; H and W pixels, P patches, G = c H W
Gaussians, D width.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sdm_jax.scr4tch import geometry, layers
from sdm_jax.scr4tch.cues import Estimate
from sdm_jax.scr4tch.geometry import IDENTITY_QUATERNION, Camera
from sdm_jax.scr4tch.model import Latents, Network, cameras_of
from sdm_jax.scr4tch.parts import Parts
from sdm_jax.scr4tch.rasteriser import Gaussians

DEFORMATION_SCALE = 0.1  # It scales the deformation head's translations and quaternion offsets.
# A matched pixel moves all the way or not at all, unless its mask's logit is near 0.
GATE_SHARPNESS = 3.0
DEPTH_CORRECTION = 0.1  # It scales the network's correction of an estimated depth.


class Scene(NamedTuple):
    """A clip's reconstruction, in the axes of the reference view and at the model's own scale."""

    cameras: Camera  # [N]
    masks: jax.Array  # [N, H, W]: the motion masks, where 1 is moving
    depth: jax.Array  # [c, H, W]: the contexts' depth along the optical axis
    gaussians: Gaussians  # [N, G]: the Gaussians at each view's time
    backdrop: jax.Array  # [3]: the colour behind the Gaussians
    latents: Latents


def infer(
    net: Network, parts: Parts, frames: jax.Array, kept: jax.Array, estimate: Estimate | None = None
) -> Scene:
    """Reconstructs the scene of frames [N, H, W, 3], using the first `kept` motion tokens.

    Here and below, a model with `matching` needs the clip's `estimate`, whose images are `frames`.
    """
    latents, cameras, tokens = read_clip(net, parts, frames, estimate)
    masks = moving(parts, latents)
    features, outputs = lift(net, parts, frames, tokens, estimate)
    moves = deform(net, parts, features, latents, kept, estimate)
    contexts, _ = net.model.views(len(frames))
    gaussians = jax.vmap(lambda x: place(outputs, frames[contexts], cameras.at(contexts), x))(moves)
    return Scene(cameras, masks, depth_of(outputs), gaussians, backdrop(frames[contexts]), latents)


def infer_latent(
    net: Network,
    parts: Parts,
    frames: jax.Array,
    kept: jax.Array,
    seen: jax.Array,
    estimate: Estimate | None = None,
) -> jax.Array:
    """Returns the latent render of the targets, [t, H, W, 3], with `kept` motion tokens.

    The contexts come from `frames`, while the bootstrap reads its tokens from `seen`. Both are
    [N, H, W, 3].
    """
    latents, _, tokens = read_clip(net, parts, seen, estimate)
    cameras = jnp.stack([tokens] * 2)
    drawn = latent_images(net, frames, cameras, latents, kept, net.model.diagonal_splits)
    return layers.resize(drawn, *frames.shape[1:3])


def read_clip(
    net: Network, parts: Parts, frames: jax.Array, estimate: Estimate | None
) -> tuple[Latents, Camera, jax.Array]:
    """Runs the bootstrap as at inference, with the middle view as the reference.

    Returns:
        The bootstrap's results, the cameras [N], and the camera tokens [N, D] for the other
        passes. The cameras are the estimate's, or else the mean of the two splits'.
    """
    reference = jnp.array(len(frames) // 2)
    latents = net.bootstrap(frames, reference, net.model.diagonal_splits, estimate)
    decoded = decode(net, parts, latents, reference).mean(axis=0)
    cameras = estimate.cameras if estimate else cameras_of(decoded)
    tokens = net.encode_cameras(cameras) if parts.explicit_cameras else latents.cameras.mean(axis=0)
    return latents, cameras, tokens


def backdrop(contexts: jax.Array) -> jax.Array:
    """Returns the colour [3] that shows where no Gaussian is: the mean of frames [c, H, W, 3]."""
    return contexts.mean(axis=(0, 1, 2))


def moving(parts: Parts, latents: Latents) -> jax.Array:
    """Returns the motion masks [N, H, W] without gradient, or zeros if masks are switched off."""
    return parts.masks * jax.lax.stop_gradient(jax.nn.sigmoid(latents.mask_logits))


def decode(net: Network, parts: Parts, latents: Latents, reference: jax.Array) -> jax.Array:
    """Returns each split's camera parameters, [2, N, 7], as `Scr4tch.decode_cameras` gives them."""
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
    """Renders the target views [t, H, W, 3] with the transformer, one split at a time.

    Args:
        net: The model with its weights.
        frames: The clean frames [N, H, W, 3], of which only the contexts are read.
        cameras: The camera tokens with which each split is rendered, [2, N, D].
        latents: The bootstrap's results, for their times and motion tokens.
        kept: How many of the motion tokens are visible.
        splits: The indices of each split's patches, [2, P / 2].
    """
    contexts, targets = net.model.views(len(frames))
    tokens = cameras + net.time_tokens(latents.times, kept)
    halves = jax.vmap(net.latent_render, (None, 0, None, None, 0))(
        frames[contexts], tokens, latents.motion, kept, splits
    )
    drawn = halves.swapaxes(0, 1).reshape(len(targets), splits.size, -1)
    return layers.unpatchify(drawn[:, jnp.argsort(splits.ravel())], net.model.patch_size)


def lift(
    net: Network,
    parts: Parts,
    frames: jax.Array,
    cameras: jax.Array,
    estimate: Estimate | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Runs the Gaussian pass, given all frames [N, H, W, 3] and their camera tokens [N, D].

    Returns:
        The contexts' patch features [c, P, D] and the head's raw outputs for them, [c, H, W, 12].
    """
    contexts, _ = net.model.views(len(frames))
    shown = contexts if parts.context_only else np.arange(len(frames))
    cues = estimate.cues[shown] if estimate else None
    features, outputs = net.gaussian_pass(frames[shown], cameras[shown], cues)
    if not parts.context_only:
        features, outputs = features[contexts], outputs[contexts]
    if estimate:  # An output of 0 then stands for the estimate's depth.
        share = jnp.clip((estimate.disparity[contexts] - 0.01) / 0.99, 1e-3, 0.99)
        depth = jax.scipy.special.logit(share) + DEPTH_CORRECTION * outputs[..., 0]
        outputs = outputs.at[..., 0].set(depth)
    return features, outputs


def depth_of(outputs: jax.Array) -> jax.Array:
    """Converts the Gaussian head's outputs [..., H, W, 12] to depth [..., H, W], from 1 to 100."""
    return 1 / (0.01 + 0.99 * jax.nn.sigmoid(outputs[..., 0]))


def deform(
    net: Network,
    parts: Parts,
    features: jax.Array,
    latents: Latents,
    kept: jax.Array,
    estimate: Estimate | None = None,
) -> jax.Array:
    """Returns how each context's Gaussians have moved at each view's time, [N, c, H, W, 7].

    A move is a translation and a quaternion offset, multiplied by the pixel's motion mask. It is
    zero at the context's own time. `features` are the contexts' patch features, [c, P, D].
    """
    count, *image_shape = latents.mask_logits.shape
    contexts, _ = net.model.views(count)
    if not parts.deformation:
        return jnp.zeros((count, len(contexts), *image_shape, 7))
    times = net.time_tokens(latents.times, kept)
    deform_contexts = jax.vmap(net.deformation, (0, 0, None, None, None))

    def offsets_at(time: jax.Array) -> jax.Array:
        return deform_contexts(features, times[contexts], time, latents.motion, kept)

    offsets = jax.vmap(offsets_at)(times)
    if net.model.relative_time:
        elapsed = (kept > 0) * (latents.times[:, None] - latents.times[contexts])
        offsets *= elapsed[..., None, None, None]
    else:
        offsets -= offsets[contexts, np.arange(len(contexts))]
    moves = layers.resize(DEFORMATION_SCALE * offsets, *image_shape)
    gate = moving(parts, latents)
    if estimate:
        moves = moves.at[..., :3].add((kept > 0) * estimate.moves)
        # The masks then learn from the render whether following the matches helps.
        gate = jax.nn.sigmoid(GATE_SHARPNESS * latents.mask_logits)
    return moves * gate[contexts, ..., None] if parts.masks and parts.mask_gate else moves


def place(
    outputs: jax.Array, frames: jax.Array, cameras: Camera, moves: jax.Array | None = None
) -> Gaussians:
    """Places one Gaussian in the world for each pixel of the contexts, G in all.

    Args:
        outputs: The Gaussian head's raw outputs, [c, H, W, 12]. Each pixel has one for depth, three
            for scale, four for rotation, one for opacity and three for colour.
        frames: The context frames, [c, H, W, 3].
        cameras: The contexts' cameras, [c].
        moves: One time's moves from `deform`, [c, H, W, 7]. Without them nothing is deformed.
    """

    def place_view(
        a: jax.Array, frame: jax.Array, camera: Camera, move: jax.Array | None
    ) -> Gaussians:
        z = depth_of(a)
        means = camera.lift(z, None if move is None else move[..., :3])
        pixel = z[..., None] / (camera.focal * z.shape[1])
        scales = pixel * (0.25 + jax.nn.sigmoid(a[..., 1:4] - 3))
        rotations = geometry.multiply(camera.quaternion, _rotation(a[..., 4:8]))
        if move is not None:
            rotations = geometry.multiply(_rotation(move[..., 3:]), rotations)
        opacities, colours = jax.nn.sigmoid(a[..., 8]), frame + a[..., 9:] / 4
        return Gaussians(means, scales, rotations, opacities, colours)

    views = jax.vmap(place_view)(outputs, frames, cameras, moves)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[3:]), views)


def _rotation(offsets: jax.Array) -> jax.Array:
    """Converts offsets [..., 4] from the identity to unit quaternions."""
    q = offsets + IDENTITY_QUATERNION
    return q * jax.lax.rsqrt(jnp.square(q).sum(axis=-1, keepdims=True) + 1e-12)
