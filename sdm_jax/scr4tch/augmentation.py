"""Changes of appearance for the bootstrap's input, so that its tokens cannot carry colour."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

LUMA = np.array([0.299, 0.587, 0.114], np.float32)
STRENGTH, HUE = 0.4, 0.1  # of brightness, contrast and saturation; and in turns
BLUR = (0.1 / 256, 2 / 256)  # standard deviations, in image widths


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """The chance of each change."""

    jitter: float = 0.9
    gray: float = 0.8
    blur: float = 0.3
    per_frame: bool = True  # or one draw for the whole clip

    @jax.named_scope("augmentation")
    def __call__(self, key: jax.Array, frames: jax.Array) -> jax.Array:
        """[N, H, W, 3], from 0 to 1."""
        draws = jax.random.uniform(key, (len(frames) if self.per_frame else 1, 11), minval=1e-6)
        return jax.vmap(self._change)(jnp.broadcast_to(draws, (len(frames), 11)), frames)

    def _change(self, draws: jax.Array, frame: jax.Array) -> jax.Array:
        brightness, contrast, saturation = 1 + STRENGTH * (2 * draws[3:6] - 1)
        x = 0.5 + contrast * (brightness * frame - 0.5)
        luma = (x * LUMA).sum(axis=-1, keepdims=True)
        x = rotate_hue(luma + saturation * (x - luma), HUE * (2 * draws[6] - 1))
        x = jnp.where(draws[0] < self.jitter, x, frame)

        weights = jnp.log(draws[7:10]) / jnp.log(draws[7:10]).sum()  # Dirichlet(1, 1, 1)
        x = jnp.where(draws[1] < self.gray, (x * weights).sum(axis=-1, keepdims=True), x)
        if not self.blur:
            return x
        sigma = len(x) * (BLUR[0] + (BLUR[1] - BLUR[0]) * draws[10])
        offsets = np.arange(len(x)) - np.arange(len(x))[:, None]
        kernel = jax.nn.softmax(-0.5 * jnp.square(offsets / sigma))
        return jnp.where(draws[2] < self.blur, jnp.einsum("yi,xj,ijc->yxc", kernel, kernel, x), x)


def rotate_hue(pixels: jax.Array, turns: jax.Array | float) -> jax.Array:
    """Turns RGB [..., 3] about the grey axis. A third of a turn takes red to green."""
    grey, angle = pixels.mean(axis=-1, keepdims=True), 2 * np.pi * turns
    across = (jnp.roll(pixels, 1, axis=-1) - jnp.roll(pixels, -1, axis=-1)) / np.sqrt(3)
    return jnp.clip(grey + jnp.cos(angle) * (pixels - grey) + jnp.sin(angle) * across, 0, 1)
