"""Changes the appearance of the bootstrap's input, so that its tokens cannot carry colour."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

LUMA = np.array([0.299, 0.587, 0.114], np.float32)
STRENGTH = 0.4  # Brightness, contrast and saturation change by at most this fraction.
HUE = 0.1  # Hue rotates by at most this fraction of a full circle.
BLUR = (0.1 / 256, 2 / 256)  # The blur's standard deviation lies in this range, in image widths.


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """Applies colour jitter, conversion to grey and blur, each with its own probability."""

    jitter: float = 0.9
    gray: float = 0.8
    blur: float = 0.3
    per_frame: bool = True  # If false, one random draw serves the whole clip.

    @jax.named_scope("augmentation")
    def __call__(self, key: jax.Array, frames: jax.Array) -> jax.Array:
        """Returns an augmented copy of frames [N, H, W, 3], whose values run from 0 to 1."""
        draws = jax.random.uniform(key, (len(frames) if self.per_frame else 1, 11), minval=1e-6)
        return jax.vmap(self._augment_frame)(jnp.broadcast_to(draws, (len(frames), 11)), frames)

    def _augment_frame(self, draws: jax.Array, frame: jax.Array) -> jax.Array:
        brightness, contrast, saturation = 1 + STRENGTH * (2 * draws[3:6] - 1)
        x = 0.5 + contrast * (brightness * frame - 0.5)
        luma = (x * LUMA).sum(axis=-1, keepdims=True)
        x = rotate_hue(luma + saturation * (x - luma), HUE * (2 * draws[6] - 1))
        x = jnp.where(draws[0] < self.jitter, x, frame)

        # The channels' weights in the grey image follow a Dirichlet(1, 1, 1) distribution.
        weights = jnp.log(draws[7:10]) / jnp.log(draws[7:10]).sum()
        x = jnp.where(draws[1] < self.gray, (x * weights).sum(axis=-1, keepdims=True), x)
        if not self.blur:
            return x
        sigma = len(x) * (BLUR[0] + (BLUR[1] - BLUR[0]) * draws[10])
        offsets = np.arange(len(x)) - np.arange(len(x))[:, None]
        kernel = jax.nn.softmax(-0.5 * jnp.square(offsets / sigma))
        return jnp.where(draws[2] < self.blur, jnp.einsum("yi,xj,ijc->yxc", kernel, kernel, x), x)


def rotate_hue(pixels: jax.Array, turns: jax.Array | float) -> jax.Array:
    """Rotates RGB pixels [..., 3] about the grey axis. With `turns` of 1/3, red becomes green."""
    grey, angle = pixels.mean(axis=-1, keepdims=True), 2 * np.pi * turns
    across = (jnp.roll(pixels, 1, axis=-1) - jnp.roll(pixels, -1, axis=-1)) / np.sqrt(3)
    return jnp.clip(grey + jnp.cos(angle) * (pixels - grey) + jnp.sin(angle) * across, 0, 1)
