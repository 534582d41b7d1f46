"""Scr4tch's network: one shared transformer, the passes that run it, and their heads.

The bootstrap pass reads a whole clip and gives each view camera tokens, a time and a motion mask,
and the clip its motion tokens. The other passes read clean frames together with those tokens, and
render the target views or predict Gaussians. Every method works on one clip. docs/scr4tch.md
says what each pass may see.

Axes: N views, of which c are contexts and t targets; H and W pixels, P patches, K motion tokens, D
width. Frames are RGB from 0 to 1.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from sdm_jax.layers.transformer import Dense, Mlp
from sdm_jax.scr4tch import cues, geometry, layers
from sdm_jax.scr4tch.cues import CUES, MEDIAN_DEPTH, Estimate, Refiner
from sdm_jax.scr4tch.geometry import Camera
from sdm_jax.scr4tch.layers import Transformer

Params = dict[str, Any]

FOCAL = 1.25  # This is the focal length before training, in image widths.
TRANSLATION_SCALE = 0.1  # A unit of the camera head's output translates a camera this far.
MASK_BIAS = -2.0  # Mask logits start here, so that every pixel begins as static.
TOKENS = nn.initializers.normal(0.5)


class Latents(NamedTuple):
    """What the bootstrap pass reads from a clip."""

    cameras: jax.Array  # [2, N, D]: each view's camera token from split A and from split B
    times: jax.Array  # [N]: each view's time τ, on the clip's own scale
    motion: jax.Array  # [K, D]: the clip's motion tokens
    mask_logits: jax.Array  # [N, H, W]: positive where a pixel moves
    features: jax.Array  # [N, P, D]: the transformer's output for each patch


class Scr4tch(nn.Module):
    """The network, with one method for each pass. `Network` binds it to its weights.

    Attributes:
        image_size: The side of a square frame, in pixels.
        patch_size: The side of a patch, in pixels.
        width: The number of channels in a token.
        depth: The number of layers in the shared transformer.
        heads: The number of attention heads.
        motion_tokens: The number of motion tokens in a clip.
        deformation_depth: The number of layers in the transformer that moves the Gaussians.
        contexts: How many of a clip's views are contexts. The others are targets.
        flow_cues: Whether the bootstrap also reads the block matching of `cues.flow_cues`.
        matching: Whether the network corrects an `Estimate`, in place of starting from nothing. It
            then takes frames of any size, and resizes them to `image_size` and its outputs back.
        relative_time: Whether a clip's times are standardised over its views, and a Gaussian moves
            by a velocity times the time that passes. Otherwise each time is a tanh, which can
            saturate alike in all views, and a move is the difference of two offsets.
        turn_scale: The radians of rotation for each unit of the camera head's output.
        dtype: The dtype of the transformers' matmuls. The heads always use float32.
        remat: Whether to save memory by computing activations again for the gradient.
    """

    image_size: int = 256
    patch_size: int = 16
    width: int = 768
    depth: int = 24
    heads: int = 12
    motion_tokens: int = 64
    deformation_depth: int = 2
    contexts: int = 3
    flow_cues: bool = False
    turn_scale: float = 0.1
    dtype: DTypeLike = jnp.bfloat16
    remat: bool = False
    matching: bool = False
    relative_time: bool = True

    def setup(self) -> None:
        width, pixels, exact = self.width, self.patch_size**2, jnp.float32
        self.trunk = Transformer(self.depth, self.heads, self.dtype, remat=self.remat)
        self.augmented_in, self.clean_in = Dense(width, self.dtype), Dense(width, self.dtype)
        self.flow_in, self.errors_in = Dense(width, self.dtype), Dense(width, self.dtype)
        self.estimate_in = Dense(width, self.dtype)
        self.mask_refiner, self.gaussian_refiner = Refiner(), Refiner()
        self.roles = {
            name: self.param(name, TOKENS, (width,))
            for name in ("reference", "camera", "time", "target", "static", "lifted")
        }
        self.motion_queries = self.param("motion_queries", TOKENS, (self.motion_tokens, width))
        self.motion_order = self.param("motion_order", TOKENS, (self.motion_tokens, width))
        self.time_out, self.time_in = Dense(1, exact), Mlp(width, width, exact)
        self.pose_out, self.focal_out = Mlp(width, 6, exact, gain=0.01), Dense(1, exact, gain=0)
        self.pose_in = Mlp(width, width, exact)
        self.mask_out = Dense(pixels, exact, gain=0)
        self.colour_out = Dense(3 * pixels, exact)
        self.gaussian_out = Dense(12 * pixels, exact, gain=0)
        self.deformer = Transformer(
            self.deformation_depth, self.heads, self.dtype, alternate=False, remat=self.remat
        )
        self.wanted_time = Dense(width, self.dtype)
        self.deformation_out = Dense(7 * pixels, exact, gain=0)

    @property
    def side(self) -> int:
        """The number of patches along one side of a frame."""
        return self.image_size // self.patch_size

    @property
    def diagonal_splits(self) -> jax.Array:
        """The splits at inference, [2, P / 2]. Each is two diagonally opposite quadrants."""
        return layers.split_patches(jnp.array([0, 3, 1, 2]), self.side)

    @nn.nowrap
    def views(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices of the contexts and of the targets among `count` views.

        The contexts are evenly spaced from the first view to the last. The rest are targets.
        """
        contexts = np.linspace(0, count - 1, min(self.contexts, count)).round().astype(int)
        return contexts, np.setdiff1d(np.arange(count), contexts)

    def bootstrap(
        self,
        frames: jax.Array,
        reference: jax.Array,
        splits: jax.Array,
        estimate: Estimate | None = None,
    ) -> Latents:
        """Reads cameras, times, motion tokens and motion masks from a whole clip.

        Args:
            frames: The clip, [N, H, W, 3]. In training it is augmented.
            reference: The index of the reference view.
            splits: The indices of the patches in splits A and B, [2, P / 2].
            estimate: What matching has found, for a model with `matching`.
        """
        count, length = len(frames), self.side**2
        tokens = self.augmented_in(self._pixels(frames)) + self._positions
        if self.flow_cues:
            flow, errors = cues.flow_cues(frames, reference, self.patch_size)
            tokens += self.flow_in(flow) + self.errors_in(errors)
        if estimate:
            tokens += self.estimate_in(self._patches(estimate.cues))
        queries = jnp.stack([self.roles[name] for name in ("camera", "camera", "time")])
        views = jnp.concatenate([tokens, jnp.tile(queries, (count, 1, 1))], axis=1)
        views += (np.arange(count) == reference)[:, None, None] * self.roles["reference"]

        # Groups 0 and 1 hold the patches and cameras of splits A and B, and see only themselves.
        # Group 2 holds the time and motion tokens, and sees everything.
        in_view = jnp.zeros(length + 3, int).at[splits[1]].set(1).at[length:].set(np.arange(3))
        group = jnp.concatenate([jnp.tile(in_view, count), np.full(self.motion_tokens, 2)])
        visible = (group[:, None] == group) | (group[:, None] == 2)
        views, (motion,) = self.trunk([views, self.motion_queries[None]], visible)

        features, cameras = views[:, :length], views[:, length:-1].swapaxes(0, 1)
        raw = self.time_out(views[:, -1])[:, 0]
        standard = nn.standardize(raw, variance=raw.var(-1, keepdims=True))
        times = standard if self.relative_time else jnp.tanh(raw)
        coarse = self._image(self.mask_out(features), frames)
        if estimate:
            logits = estimate.mask_logits + self.mask_refiner(coarse, frames, estimate.cues)[..., 0]
        else:
            logits = coarse[..., 0] + MASK_BIAS
        return Latents(cameras, times, motion, logits, features)

    def time_tokens(self, times: jax.Array, kept: jax.Array) -> jax.Array:
        """Embeds times [N] as tokens [N, D], which are zero if no motion token is kept."""
        return self.time_in(times[:, None]) * (kept > 0)

    def latent_render(
        self,
        contexts: jax.Array,
        tokens: jax.Array,
        motion: jax.Array,
        kept: jax.Array,
        wanted: jax.Array,
    ) -> jax.Array:
        """Renders some patches of each target view with the transformer, without Gaussians.

        Args:
            contexts: The clean context frames, [c, H, W, 3].
            tokens: The sum of each view's camera token and time token, [N, D].
            motion: The motion tokens, [K, D].
            kept: How many of the motion tokens are visible. With 0, the render is static.
            wanted: The indices of the patches to render, [Q].

        Returns:
            The RGB pixels of those patches, [t, Q, 3 patch_size²].
        """
        given, hidden = self.views(len(tokens))
        known = self._clean(contexts, tokens[given]) + self.roles["static"]
        blank = self.roles["target"] + jnp.asarray(self._positions)[wanted] + tokens[hidden, None]

        # Contexts are view 0, each target is a view of its own, and motion tokens are view -1.
        sizes = [len(given) * self.side**2, *[len(wanted)] * len(hidden), self.motion_tokens]
        view = np.repeat([*range(len(hidden) + 1), -1], sizes)
        patches_seen = (view[:, None] >= 0) & ((view == 0) | (view[:, None] == view))
        visible = patches_seen | self._kept(len(view), kept)
        _, drawn, _ = self.trunk([known, blank, (motion + self.motion_order)[None]], visible)
        return nn.sigmoid(self.colour_out(drawn))

    def decode_cameras(self, tokens: jax.Array, reference: jax.Array) -> jax.Array:
        """Decodes one split's camera tokens [N, D] into camera parameters [N, 7].

        Each row holds a rotation vector and a centre, both relative to the reference view, and then
        log(focal length / FOCAL), which all views share.
        """
        h = self.pose_out(jnp.hstack([jnp.broadcast_to(tokens[reference], tokens.shape), tokens]))
        focal = jnp.broadcast_to(self.focal_out(tokens).mean(), (len(tokens), 1))
        scales = np.repeat([self.turn_scale, TRANSLATION_SCALE], 3).astype(np.float32)
        return jnp.hstack([scales * (h - h[reference]), focal])

    def encode_cameras(self, cameras: Camera) -> jax.Array:
        """Encodes explicit cameras [N] back into camera tokens [N, D].

        Each input is scaled so that a typical camera motion is near 1.
        """
        rotation = (cameras.rotation - np.eye(3))[..., :2].reshape(-1, 6) / self.turn_scale
        focal = jnp.log(cameras.focal / FOCAL)[:, None]
        unit = TRANSLATION_SCALE * (MEDIAN_DEPTH if self.matching else 1)
        return self.pose_in(jnp.hstack([rotation, cameras.centre / unit, focal]))

    def gaussian_pass(
        self, frames: jax.Array, cameras: jax.Array, cues: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Predicts a Gaussian for each pixel of clean frames [c, H, W, 3].

        `cameras` holds the frames' camera tokens [c, D], which get no gradient. `cues` is their
        part of `Estimate.cues`, if there is an estimate.

        Returns:
            The patch features [c, P, D], and the raw outputs [c, H, W, 12] that `scene.place`
            converts to Gaussians.
        """
        views = self._clean(frames, jax.lax.stop_gradient(cameras)) + self.roles["lifted"]
        if cues is not None:
            views += self.estimate_in(self._patches(cues))
        (features,) = self.trunk([views], jnp.ones((views[..., 0].size,) * 2, bool))
        coarse = self._image(self.gaussian_out(features), frames)
        return features, coarse if cues is None else self.gaussian_refiner(coarse, frames, cues)

    def deformation(
        self, features: jax.Array, own: jax.Array, to: jax.Array, motion: jax.Array, kept: jax.Array
    ) -> jax.Array:
        """Predicts how the Gaussians of one context are displaced at another time.

        Args:
            features: The context's patch features from `gaussian_pass`, [P, D].
            own: The context's own time token, [D].
            to: The time token of the wanted time, [D].
            motion: The motion tokens, [K, D].
            kept: How many of the motion tokens are visible.

        Returns:
            A translation and a quaternion offset for each pixel, [H, W, 7], which `scene.deform`
            turns into moves.
        """
        length = len(features) + self.motion_tokens
        is_patch = np.arange(length) < len(features)
        visible = self._kept(length, kept) | (is_patch[:, None] & is_patch)
        groups = [features + own + self.wanted_time(to), motion + self.motion_order]
        (moved,), _ = self.deformer([x[None] for x in groups], visible)
        return layers.unpatchify(self.deformation_out(moved), self.patch_size)

    @property
    def _positions(self) -> np.ndarray:
        return layers.positions(self.side, self.width)

    def _pixels(self, frames: jax.Array) -> jax.Array:
        return self._patches(4 * frames - 2)

    def _patches(self, images: jax.Array) -> jax.Array:
        square = layers.resize(images, self.image_size, self.image_size)
        return layers.patchify(square, self.patch_size)

    def _image(self, outputs: jax.Array, frames: jax.Array) -> jax.Array:
        """Joins a head's outputs for each patch into images of the frames' size."""
        return layers.resize(layers.unpatchify(outputs, self.patch_size), *frames.shape[1:3])

    def _clean(self, frames: jax.Array, tokens: jax.Array) -> jax.Array:
        """Embeds the patches of clean frames, and adds each view's token to all of its patches."""
        return self.clean_in(self._pixels(frames)) + self._positions + tokens[:, None]

    def _kept(self, length: int, kept: jax.Array) -> jax.Array:
        """Returns a mask [length] of the first `kept` motion tokens, which end the sequence."""
        rank = jnp.arange(length) - (length - self.motion_tokens)
        return (rank >= 0) & (rank < kept)


def cameras_of(decoded: jax.Array) -> Camera:
    """Converts the parameters [..., 7] of `Scr4tch.decode_cameras` to cameras."""
    quaternion = geometry.exponential(decoded[..., :3])
    return Camera(quaternion, decoded[..., 3:6], FOCAL * jnp.exp(decoded[..., 6]))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Network:
    """A model and its weights, on which any pass can be called, as in `net.bootstrap(...)`.

    Unlike the methods of a bound Flax module, these work under `jax.vmap`.
    """

    model: Scr4tch = dataclasses.field(metadata=dict(static=True))
    params: Params

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self.model.apply, {"params": self.params}, method=name)


@functools.partial(jax.jit, static_argnums=0, inline=True)  # Each model is traced once.
def init_params(model: Scr4tch, key: jax.Array) -> Params:
    """Returns fresh float32 weights for both stages. They suit any number of frames."""

    def every_pass(m: Scr4tch, frames: jax.Array) -> None:
        zero = jnp.array(0)
        latents = m.bootstrap(frames, zero, m.diagonal_splits)
        cameras = m.encode_cameras(cameras_of(m.decode_cameras(latents.cameras[0], zero)))
        time, *_ = m.time_tokens(latents.times, zero)
        m.colour_out(latents.features)
        cues = jnp.zeros((*frames.shape[:3], CUES)) if m.matching else None
        (features, *_), _ = m.gaussian_pass(frames, cameras, cues)
        if cues is not None:
            m.mask_refiner(latents.mask_logits[..., None], frames, cues)
        m.deformation(features, time, time, latents.motion, zero)

    frames = jax.ShapeDtypeStruct((1, model.image_size, model.image_size, 3), jnp.float32)
    return model.clone(remat=False).lazy_init(key, frames, method=every_pass)["params"]
