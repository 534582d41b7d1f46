"""Computes LPIPS 0.1 on VGG-16 (Zhang et al., 2018), a perceptual distance between images.

VGG's weights come from Hugging Face, and the weights of its channels from the `lpips` package,
which is never imported. Axes: M images, H and W pixels.
"""

import functools
import hashlib
import importlib.metadata
from pathlib import Path
from typing import Any

import flax.linen as nn
import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors

from sdm_jax.errors import UserError, first_line

VGG = "timm/vgg16.tv_in1k"  # torchvision's VGG-16, as safetensors
BLOCKS = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))  # its convolutions' numbers
MEAN, DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
# The package's file is a pickle, so it is not loaded. Each block's float32 weights lie at these
# offsets and have these counts, in the one file that has this digest.
CHANNEL_WEIGHTS = "lpips/weights/v0.1/vgg.pth"
SHA256 = "a78928a0af1e5f0fcb1f3b9e8f8c3a2a5a3de244d830ad5c1feddc79b8432868"
PLACES = ((6001, 64), (5481, 128), (6265, 256), (3425, 512), (1369, 512))

# Each block has its convolutions' kernels [out, in, 3, 3] and biases, and its channels' weights.
Weights = list[tuple[list[tuple[Any, Any]], Any]]


def lpips(image: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Returns the distance [M] between images [M, H, W, 3] from 0 to 1. Lower is better."""
    return np.asarray(distance(load(), np.float32(image), np.float32(true)))


@jax.jit
def distance(weights: Weights, image: jax.Array, true: jax.Array) -> jax.Array:
    """Sums over VGG's blocks the weighted squared differences of unit feature vectors."""
    x, total = (jnp.concatenate([image, true]) - MEAN) / DEVIATION, jnp.zeros(len(image))
    options: Any = dict(dimension_numbers=("NHWC", "OIHW", "NHWC"), precision="highest")
    for convolutions, channels in weights:
        for kernel, bias in convolutions:
            x = nn.relu(bias + jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", **options))
        ours, theirs = jnp.split(x / (jnp.linalg.norm(x, axis=-1, keepdims=True) + 1e-10), 2)
        total += (jnp.square(ours - theirs) * channels).sum(axis=-1).mean(axis=(1, 2))
        x = nn.max_pool(x, (2, 2), (2, 2))
    return total


@functools.cache
def load() -> Weights:
    """Returns the weights, and downloads VGG-16 (553 MB) on first use.

    Raises:
        UserError: If the `lpips` package is absent, or VGG-16 cannot be fetched.
    """
    packages = importlib.metadata.distributions(name="lpips")
    data = next((Path(str(x.locate_file(CHANNEL_WEIGHTS))).read_bytes() for x in packages), b"")
    if hashlib.sha256(data).hexdigest() != SHA256:
        raise UserError("config.evaluation.lpips: needs `pip install --no-deps lpips==0.1.4`.")
    try:
        path = huggingface_hub.hf_hub_download(VGG, "model.safetensors")
    except Exception as error:  # The HTTP client's errors pass through as they are.
        raise UserError(
            f"config.evaluation.lpips: {VGG} could not be fetched ({first_line(error)}). "
            "Check the network."
        ) from error
    weights = []
    with safetensors.safe_open(path, "numpy") as file:
        for block, (offset, count) in zip(BLOCKS, PLACES, strict=True):
            layers = [
                (file.get_tensor(f"features.{i}.weight"), file.get_tensor(f"features.{i}.bias"))
                for i in block
            ]
            weights.append((layers, np.frombuffer(data, "<f4", count, offset).copy()))
    return jax.device_put(weights)
