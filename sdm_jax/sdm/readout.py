"""Reads translation and rotation from motion tokens, with a linear probe or a small network.

This module needs only NumPy.

Axes: S transitions, D width, K components, G bands, H hidden channels, L layers.
"""

import dataclasses
from typing import Any

import numpy as np

from sdm_jax.errors import UserError
from sdm_jax.sdm.matching.epipolar import refined, rotations

PROBED_TOKENS = dict(camera="primary", object="residual")
NEAR_CHANCE = 0.8  # A column with a test MSE above this is little better than predicting its mean.
STILL_ODDS = 10  # A network reports exactly no motion where the odds of that are above this.

Network = dict[str, Any]  # A network is its arrays by name, which `outputs` applies.


@dataclasses.dataclass(frozen=True, eq=False)
class Readout:
    """Turns motion tokens into the motion of the camera or of an object.

    A model keeps its readouts in `probes`. The "camera" readout takes primary tokens, and the
    "object" readout takes residual tokens.

    Attributes:
        weight: The float32 weights [D, K] of a linear probe, or those of a network's last layer.
        bias: The float32 bias [K] of a linear probe, or that of a network's last layer.
        about: A JSON description with the keys `of` ("camera" or "object"), `task`, `fitted_on`,
            `axes`, `unit`, `validated_mse` and `columns`. Each column has a `name`, and its
            standard deviation (`deviation`) and `mse` over the test clips. A network also has the
            key `network`, with the shape of each of its `tensors`. With the key `epipolar`,
            geometry then refines its answer, and the columns give the errors from before that.
        network: A network's other arrays, or None for a linear probe.
    """

    weight: np.ndarray
    bias: np.ndarray
    about: dict[str, Any]
    network: Network | None = None

    def __call__(self, tokens: Any) -> np.ndarray:
        """Reads the motion of each transition from its token.

        Args:
            tokens: An array or a PyTorch tensor [..., D].

        Returns:
            The motion [..., K], whose columns `about["columns"]` names. Angles are in degrees.
        """
        tokens = tokens.detach().float().cpu().numpy() if hasattr(tokens, "detach") else tokens
        tokens = np.asarray(tokens, np.float64)
        if self.network:
            units = self.network["units"]
            directions, lengths, still = outputs(self.tensors, tokens, np)
            motion = (directions * lengths[..., None]).reshape(*still.shape, len(units)) * units
            if self.about.get("epipolar"):
                rows = refined(motion.reshape(-1, 6), tokens.reshape(-1, tokens.shape[-1]))
                motion = rows.reshape(motion.shape)
            return np.where(still[..., None] > np.log(STILL_ODDS), 0, motion)
        target = tokens @ self.weight + self.bias
        if self.about["of"] == "camera":
            return own_motion(target.reshape(-1, 6)).reshape(target.shape)
        return target

    @property
    def tensors(self) -> Network:
        """All of the readout's arrays by name, including `weight` and `bias`."""
        return (self.network or {}) | dict(weight=self.weight, bias=self.bias)

    @classmethod
    def take(cls, tensors: Network, prefix: str, about: dict[str, Any]) -> "Readout":
        """Builds a readout from its arrays in `tensors`, and removes them from there.

        Args:
            tensors: Arrays by name, which may include those of other things.
            prefix: The text that the names of this readout's arrays start with.
            about: The readout's description, whose `network` key lists a network's arrays.

        Raises:
            KeyError: If one of the arrays is missing.
        """
        names = about.get("network", ("weight", "bias"))
        network = {name: np.asarray(tensors.pop(prefix + name)) for name in names}
        return cls(network.pop("weight"), network.pop("bias"), about, network or None)


def check_finite(values: np.ndarray) -> None:
    """Raises UserError if tokens or motion hold a NaN or an infinity, which no video can cause."""
    if not np.isfinite(values).all():
        raise UserError(
            "The model gives numbers that are not finite, so its weights are damaged. Copy or "
            "export it again."
        )


def outputs(network: Network, tokens: Any, xp: Any) -> tuple[Any, Any, Any]:
    """Runs a readout's network on tokens.

    Each row of the network's `bands` [G, D] picks and scales some of a token's numbers. The network
    sees the direction and the size of each band, and so works alike at all speeds. Lengths are
    multiples of the first band's size, so a token of no motion reads as none.

    Args:
        network: The network's arrays by name.
        tokens: The tokens [..., D].
        xp: The array module, `numpy` or `jax.numpy`.

    Returns:
        Directions [..., K / 3, 3], lengths [..., K / 3], and the logit [...] that nothing moves.
    """

    def normalised(x: Any) -> Any:
        return x / xp.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-6)

    leading, bands = tokens.shape[:-1], network["bands"]
    sizes = xp.sqrt(tokens**2 @ (bands > 0).T)[..., None]  # [..., G, 1]
    parts = [xp.arcsinh(tokens[..., None, :] * bands / (sizes + 5e-3)), xp.log(sizes + 5e-3) / 2]
    x = xp.concatenate(parts, axis=-1).reshape(*leading, len(network["entry"]))
    x = x @ network["entry"] + network["entry_bias"]
    for up, bias, down in zip(network["up"], network["up_bias"], network["down"], strict=True):
        gate, value = xp.split(normalised(x) @ up + bias, 2, axis=-1)
        x = x + (gate * (1 + xp.tanh(gate / 2)) / 2 * value) @ down  # SwiGLU
    y = normalised(x) @ network["weight"] + network["bias"]
    vectors = len(network["units"]) // 3
    lengths = xp.logaddexp(0, y[..., 3 * vectors : -1]) * sizes[..., 0, :]
    return y[..., : 3 * vectors].reshape(*leading, vectors, 3), lengths, 4 * y[..., -1]


def own_motion(scene: np.ndarray) -> np.ndarray:
    """Returns the camera's motion [S, 6] in the earlier frame's axes, from a probe's target.

    The target [S, 6] is how the scene moves as the camera sees it, so the result is its inverse.
    The target's angles are in radians, and those of the result in degrees.
    """
    inverse = rotations(scene[:, 3:]).swapaxes(1, 2)
    yaw = np.arctan2(inverse[:, 0, 2], inverse[:, 2, 2])
    pitch = np.arctan2(-inverse[:, 1, 2], np.hypot(inverse[:, 1, 0], inverse[:, 1, 1]))
    roll = np.arctan2(inverse[:, 1, 0], inverse[:, 1, 1])
    translation = -np.einsum("sij,sj->si", inverse, scene[:, :3])
    return np.column_stack([translation, *np.degrees([yaw, pitch, roll])])
