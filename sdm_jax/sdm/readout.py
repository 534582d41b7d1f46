"""Motion in plain terms, read from tokens by a linear probe or a network. It needs only NumPy.

Axes: S transitions, D width, K components, G bands, H hidden channels, L layers.
"""

import dataclasses
from typing import Any

import numpy as np

from sdm_jax.errors import UserError

PROBED_TOKENS = dict(camera="primary", object="residual")
NEAR_CHANCE = 0.8  # A column with a test MSE above this is little better than its mean.
STILL_ODDS = 10  # A network reports no motion at all where that is this much likelier than some.

Network = dict[str, Any]  # arrays by name; see `outputs`


@dataclasses.dataclass(frozen=True, eq=False)
class Readout:
    weight: np.ndarray  # float32 [D, K], or a network's last layer
    bias: np.ndarray  # float32 [K], or that layer's
    # JSON: `of` (camera or object), `task`, `fitted_on`, `axes`, `unit`, `validated_mse`, and
    # `columns`, each with its `name`, `deviation` and `mse` over the test clips. That of a network
    # also has `network`, with the shape of each of its `tensors`.
    about: dict[str, Any]
    network: Network | None = None  # its other arrays

    def __call__(self, tokens: Any) -> np.ndarray:
        """An array or tensor [..., D] to each transition's motion [..., K], angles in degrees."""
        tokens = tokens.detach().float().cpu().numpy() if hasattr(tokens, "detach") else tokens
        tokens = np.asarray(tokens, np.float64)
        if self.network:
            units = self.network["units"]
            directions, lengths, still = outputs(self.tensors, tokens, np)
            motion = (directions * lengths[..., None]).reshape(*still.shape, len(units)) * units
            return np.where(still[..., None] > np.log(STILL_ODDS), 0, motion)
        target = tokens @ self.weight + self.bias
        if self.about["of"] == "camera":
            return own_motion(target.reshape(-1, 6)).reshape(target.shape)
        return target

    @property
    def tensors(self) -> Network:
        return (self.network or {}) | dict(weight=self.weight, bias=self.bias)

    @classmethod
    def take(cls, tensors: Network, prefix: str, about: dict[str, Any]) -> "Readout":
        """Removes a network's `tensors` from among others. Raises KeyError if one is missing."""
        network = {name: np.asarray(tensors.pop(prefix + name)) for name in about["network"]}
        return cls(network.pop("weight"), network.pop("bias"), about, network)


def check_finite(values: np.ndarray) -> None:
    """Refuses tokens or motion that hold a NaN or an infinity, which no video can cause."""
    if not np.isfinite(values).all():
        raise UserError(
            "The model gives numbers that are not finite, so its weights are damaged. Copy or "
            "export it again."
        )


def outputs(network: Network, tokens: Any, xp: Any) -> tuple[Any, Any, Any]:
    """Directions [..., K / 3, 3], lengths [..., K / 3] and the logit of there being no motion.

    Each row of `bands` [G, D] picks and scales some of the numbers of tokens [..., D]. The network
    sees the direction and the size of each such part, and so works alike at all speeds. Lengths are
    multiples of the first part's size, so a token of no motion reads as none.

    Args:
        xp: `numpy` or `jax.numpy`.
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
    """The camera's motion [S, 6] in the earlier frame's axes, from a probe's target [S, 6].

    The target is how the scene moves as the camera sees it, so this is its inverse.
    """
    turn = _turn(scene[:, 3], 2, 0) @ _turn(scene[:, 4], 1, 2) @ _turn(scene[:, 5], 0, 1)
    back = turn.swapaxes(1, 2)
    yaw = np.arctan2(back[:, 0, 2], back[:, 2, 2])
    pitch = np.arctan2(-back[:, 1, 2], np.hypot(back[:, 1, 0], back[:, 1, 1]))
    roll = np.arctan2(back[:, 1, 0], back[:, 1, 1])
    step = -np.einsum("sij,sj->si", back, scene[:, :3])
    return np.column_stack([step, *np.degrees([yaw, pitch, roll])])


def _turn(angles: np.ndarray, i: int, j: int) -> np.ndarray:
    """Rotations [S, 3, 3] that turn axis i towards axis j."""
    matrices = np.tile(np.eye(3), (len(angles), 1, 1))
    matrices[:, i, i] = matrices[:, j, j] = np.cos(angles)
    matrices[:, j, i], matrices[:, i, j] = np.sin(angles), -np.sin(angles)
    return matrices
