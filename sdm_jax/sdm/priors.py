"""Our first weights, with which SDM starts as a crude estimator of optical flow and a warp.

From random weights, the extractors and the predictors wait for each other on a long plateau. Here
only the weights' values differ from the paper's model, and training is free to change them:

- The fusion gives the features' principal components, and the head undoes that.
- The primary extractor's heads work in fours. They take the derivatives of a small window of the
  map in x, y and time, and the MLP multiplies those, as the method of Lucas and Kanade does.
  Each query has a window of its own, and the next block gathers their flows into an affine field.
- The residual extractor's heads work in twos, which give the change of the map's first moments.
- A predictor's second block shifts the map by an affine field that the token steers.

Under RoPE a head's query and key are P complex numbers each, and a pair adds Re(q k* e^(-iωn)) to
the logit of a patch at n. So their biases alone can choose a frame and a window in it.

Axes: M frames, N patches, C channels, D width, H heads, d head size, P = d / 2 rotated pairs.
"""

import dataclasses

import jax
import numpy as np

from sdm_jax.layers import rope
from sdm_jax.sdm.model import SDM, Params

# A map's last channels hold no features: six are an affine field, and two the patch's x and y.
FIELD, PLACE = slice(-8, -2), slice(-2, None)
# A query's first channels hold each block's flow, then that field, and then a register's number.
QUIET = 0.1  # It scales the output of a layer that has no part in the priors.
TIME_LOGITS = 6.0  # An extractor's head prefers its own frame by about this many logits.
# These three are fractions of the frame's side.
WINDOW, STENCIL = 0.11, 0.044  # a window's deviation, and half of a derivative's step
TOKEN_RING, REGISTER_RING = 0.41, 0.33  # how far from the centre the queries' windows lie
# Adam moves each weight by about the rate, whatever its size, which would soon undo differences
# between heads. So the extractors' weights are larger by the rate times √D, over this number.
STEADY_RATE = 1e-3


def least_head_size(model: SDM) -> int:
    """Returns the channels that a head needs, which hold two for each block's flow."""
    return max(16, 2 * model.extractor_depth + 10)


def suit(model: SDM) -> bool:
    """Returns whether the model has enough heads, and channels in a head, for the priors."""
    return model.heads % 4 == 0 and model.width // model.heads >= least_head_size(model)


def principal_axes(features: np.ndarray, width: int, columns: int) -> dict[str, np.ndarray]:
    """Fits an affine map from features [M, N, C] to a map's D channels, and its inverse.

    Returns:
        The features' `mean` [C], the `encoder` [C, D] and the `decoder` [D, C].
    """
    frames, patches, channels = features.shape
    mean = features.mean(axis=(0, 1), dtype=np.float64).astype(np.float32)
    x = (features - mean).reshape(-1, channels)
    basis = np.random.default_rng(0).standard_normal((channels, width + 128), np.float32)
    for _ in range(2):  # Subspace iteration finds the top components at a cost linear in C.
        basis = np.linalg.qr(x.T @ (x @ basis))[0]
    x = x @ basis
    covariance = x.T @ x / len(x)
    variances, vectors = np.linalg.eigh(covariance)
    count = min(width + FIELD.start, channels)
    deviations = np.sqrt(np.maximum(variances[::-1][:count], 1e-6 * variances[-1]))
    axes = basis @ vectors[:, ::-1][:, :count]
    axes *= np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(count)])  # LAPACK's signs vary.
    gains = np.minimum(np.sqrt(2 / np.square(deviations).mean()), 4 / deviations)
    places = np.stack(np.divmod(np.arange(patches), columns)[::-1], axis=1)
    places = np.tile((places - places.mean(0)) / np.maximum(places.std(0), 1e-6), (frames, 1))
    encoder, decoder = np.zeros((channels, width)), np.zeros((width, channels))
    encoder[:, :count], decoder[:count] = axes * gains, (axes / gains).T
    ridge = np.diag(np.full(len(vectors), 1e-4 * variances[-1]))
    encoder[:, PLACE] = basis @ np.linalg.solve(covariance + ridge, x.T @ places / len(x))
    return dict(mean=mean, encoder=np.float32(encoder), decoder=np.float32(decoder))


@dataclasses.dataclass(frozen=True)
class Priors:
    """Writes the priors into random weights.

    Attributes:
        model: A model that `suit` accepts.
        learning_rate: The run's peak rate.
    """

    model: SDM
    learning_rate: float

    def __call__(self, params: Params, axes: dict[str, np.ndarray]) -> Params:
        """Returns a copy of the weights with the priors, given the result of `principal_axes`."""
        params = jax.tree.map(np.array, params)
        self._autoencode(params, **axes)
        for name, part in params.items():
            if name.endswith("_predictor"):
                self._predictor(part, wired=name == "primary_predictor")
            elif name.endswith("_extractor"):
                self._extractor(part, flow=name in ("primary_extractor", "joint_extractor"))
        params["initial_residual"] *= 50 * self._steadiness
        return jax.tree.map(lambda x: np.asarray(x, np.float32), params)

    @property
    def _size(self) -> int:
        return self.model.width // self.model.heads

    @property
    def _sides(self) -> np.ndarray:
        """The number of patches along x and along y."""
        return np.array(self.model.grid[::-1])

    @property
    def _steadiness(self) -> float:
        return max(1, self.learning_rate * self.model.width**0.5 / STEADY_RATE)

    @property
    def _field(self) -> np.ndarray:
        """The six channels of a query that hold the affine field."""
        return 2 * self.model.extractor_depth + np.arange(6)

    @property
    def _numbers(self) -> np.ndarray:
        """The channel that marks each of up to four registers."""
        return self._field[-1] + 1 + np.arange(min(self.model.registers, 4))

    @property
    def _register_windows(self) -> np.ndarray:
        """The x and y [blocks, H / 4, registers, 2] of those registers' windows."""
        return self._windows(REGISTER_RING, (np.arange(len(self._numbers)) + 0.5) / 4)

    def _windows(self, radius: float, turn: np.ndarray | float = 0.0) -> np.ndarray:
        """Returns the x and y [blocks, H / 4, ..., 2] of windows on a ring about the centre."""
        count = self.model.extractor_depth * self.model.heads // 4
        angles = 2 * np.pi * np.add.outer(np.arange(count) / count + 3 / 8, turn)
        places = radius * np.stack([np.cos(angles), np.sin(angles)], axis=-1)
        return places.reshape(self.model.extractor_depth, self.model.heads // 4, *places.shape[1:])

    def _autoencode(
        self, params: Params, mean: np.ndarray, encoder: np.ndarray, decoder: np.ndarray
    ) -> None:
        # Near 1.5 a GELU is almost linear, with a value of 1.4 and a slope of 1.1.
        fusion, gain, ones = params["fusion"], 0.7 / 0.6 / 1.1, np.ones(self.model.width)
        fusion["fc1"] = dict(kernel=0.6 * encoder, bias=1.5 - 0.6 * mean @ encoder)
        fusion["fc2"] = dict(kernel=np.diag(gain * ones), bias=-1.4 * gain * ones)
        params["head"] = dict(kernel=decoder, bias=mean)  # It predicts 0.7 of the features.

    def _extractor(self, part: Params, flow: bool) -> None:
        width, heads, steadiness = self.model.width, self.model.heads, self._steadiness
        if flow:
            part["registers"][np.arange(len(self._numbers)), self._numbers] = 2 * width**0.5
        part["registers"] *= steadiness * (1 if flow else 50)
        part["map_norm"]["scale"] /= steadiness
        for i in range(self.model.extractor_depth):
            block = part[f"blocks_{i}"]
            attention = block["cross_attention"]
            block["mlp"]["fc2"]["kernel"] *= QUIET
            block["self_attention"]["out"]["kernel"] *= 3 * QUIET if i else QUIET
            attention["v"]["kernel"] = 0.6 * np.tile(np.eye(width, self._size), heads)
            if flow:
                self._differentiate(attention, i)
                self._multiply(block["mlp"], i)
                if i:
                    self._gather(block["self_attention"], i - 1)
            else:
                self._subtract_moments(attention)
            block["cross_norm"]["scale"] /= steadiness
            for layer in (*attention.values(), block["self_attention"]["out"], block["mlp"]["fc2"]):
                layer["kernel"] = steadiness * layer["kernel"]

    def _frame(self, later: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns queries [H, P] and a key [P] whose first pair picks each head's frame."""
        key = np.sqrt(TIME_LOGITS * self._size**0.5) * (np.arange(self._size // 2) == 0)
        return key * np.exp(1j * (0.5 + np.pi * (later[:, None] - 0.5))), key

    def _differentiate(self, attention: Params, block: int) -> None:
        """Puts four heads at the corners of a tetrahedron in x, y and time, and subtracts them."""
        size, heads, side = self._size, self.model.heads, self._sides
        rates = rope.angles_3d((2, 2), size // 2)[0][1:3]  # [x and y, P]
        # These weights make a bump of deviation WINDOW, whose echoes the slower pairs suppress.
        weights = np.where(rates > 0.1, 1 / np.maximum(rates, 0.1), 0)
        weights /= (weights * rates**2).sum(axis=1, keepdims=True) * (WINDOW * side[:, None]) ** 2
        length = np.sqrt(weights.sum(axis=0) * size**0.5)

        def window(place: np.ndarray) -> np.ndarray:
            return length * np.exp(1j * (place * side + (side - 1) / 2) @ rates)

        corners = np.tile([[1, 1, -1], [-1, -1, -1], [1, -1, 1], [-1, 1, 1]], (heads // 4, 1))
        q, k = self._frame(corners[:, 2] > 0)
        own = window(self._windows(TOKEN_RING)[block]).repeat(4, axis=0)
        attention["q"]["bias"] = _real(q + own).ravel()
        k = k + length * np.exp(-1j * (STENCIL * side * corners[:, :2]) @ rates)
        attention["k"] = dict(kernel=0 * attention["k"]["kernel"], bias=_real(k).ravel())
        # Each register's embedding moves its windows to a place of their own.
        others = window(self._register_windows[block]).repeat(4, axis=0)
        moves = _real(others - own[:, None]).swapaxes(0, 1).reshape(-1, self.model.width)
        attention["q"]["kernel"] *= 0
        attention["q"]["kernel"][self._numbers] = moves / self._mark(block)
        # Each four writes to four groups of d channels: nothing, and the derivatives in x, y, t.
        signs = np.pad(corners[:4], [(0, 0), (1, 0)])
        attention["out"]["kernel"] = 5 * np.kron(np.eye(heads // 4), np.kron(signs, np.eye(size)))

    def _multiply(self, mlp: Params, block: int) -> None:
        """Sums |t + x| - |t - x| over the derivatives' channels, which has the sign of t x.

        That, and the same for y, is minus the flow. It goes to two channels of each four heads.
        """
        size, width = self._size, self.model.width
        channels = np.eye(width).reshape(-1, 4, size, width)  # [fours, group, d, D]
        rows, outputs = [], []
        for axis, sign, half in np.ndindex(2, 2, 2):  # Two GELUs make one absolute value.
            rows.append((-1) ** half * (channels[:, 3] + (-1) ** sign * channels[:, 1 + axis]))
            outputs.append((-1) ** sign * channels[:, 0, [2 * block + axis] * size])
        mlp["fc1"]["kernel"][:, : 2 * width] = 3 * np.reshape(rows, (-1, width)).T
        mlp["fc2"]["kernel"][: 2 * width] = 5 / size**0.5 * np.reshape(outputs, (-1, width))

    def _mark(self, block: int) -> float:
        """Returns the size of a register's mark after a LayerNorm. Flows dilute it."""
        return self.model.width**0.5 * (0.7 if block else 1)

    def _gather(self, attention: Params, block: int) -> None:
        """Lets each head add one register's flow from `block` to the affine field."""
        size, places = self._size, self._register_windows
        for name in ("q", "k", "v", "out"):
            attention[name]["kernel"] *= QUIET
        for four, register in np.ndindex(places.shape[1:3]):
            first, flow = size * (4 * four + register), 4 * size * four + 2 * block
            attention["q"]["bias"][first] = 4
            attention["k"]["kernel"][self._numbers[register], first] = 2 * size**0.5 / self._mark(1)
            attention["v"]["kernel"][[flow, flow + 1], [first, first + 1]] = 1
            # The factor undoes the LayerNorm, so these flows count as much as the token's own.
            field = 3 * _field_of(places[block, four, register]) / self.model.heads**0.5
            attention["out"]["kernel"][first : first + 2, self._field] = field

    def _subtract_moments(self, attention: Params) -> None:
        """Gives two heads one ramp of weights over the map, each in its frame, to subtract them."""
        size, heads, width = self._size, self.model.heads, self.model.width
        rates, side = rope.angles_3d((2, 2), size // 2)[0][1:3], self._sides[:, None]
        # Slow pairs give a ramp: along x for one two, along y for the next, and then backwards.
        slow = (rates > 0) & (rates <= np.maximum(2 / side, rates[rates > 0].min()))
        lengths = slow * np.sqrt(2.4 / side * size**0.5 / (slow * rates).sum(1, keepdims=True))
        head = np.arange(heads)
        q, k = self._frame(head % 2 > 0)
        ramps = lengths[head // 2 % 2]
        q, k = q + 1j * ramps * (-1) ** (head // 4)[:, None], k + ramps
        for name, bias in dict(q=q, k=k).items():
            shared = attention[name]["kernel"].reshape(width, heads // 2, 2, 2, -1)[:, :, [0, 0]]
            shared[..., 0] = 0
            attention[name] = dict(kernel=shared.reshape(width, -1) / 2, bias=_real(bias).ravel())
        out = attention["out"]["kernel"].reshape(heads // 2, 2, -1)[:, :1]
        attention["out"]["kernel"] = 6 * np.hstack([out, -out]).reshape(width, width)

    def _predictor(self, part: Params, wired: bool) -> None:
        size, heads, width = self._size, self.model.heads, self.model.width
        rates = rope.angles_2d((2, 2), size // 2)[1:3]  # [x and y, P]

        def pair(rate: float) -> np.ndarray:
            """Returns [x and y, P], which is 0 but for the rate of the pair nearest to `rate`."""
            distance = np.abs(np.log(np.maximum(rates, 1e-9) / rate))
            return rates * (distance == distance.min(axis=1, keepdims=True))

        # A patch attends to itself and its neighbours. The second pair suppresses the echoes.
        length = np.sqrt(2 * size**0.5)
        nearby = length * ((pair(1) > 0) + 1.3 * (pair(0.3) > 0)).sum(axis=0) + 0j
        for i in range(self.model.predictor_depth):
            block = part[f"blocks_{i}"]
            attention = block["self_attention"]
            for name in "qk":
                attention[name]["bias"] = np.tile(_real(nearby), heads)
                attention[name]["kernel"] *= QUIET
            for layer in (attention["out"], block["mlp"]["fc2"]):
                layer["kernel"] *= QUIET
            block["cross_attention"]["out"]["kernel"] *= 0
        if self.model.predictor_depth < 2:  # The token then reaches no attention.
            return

        # A query at right angles to its key shifts the peak. Two heads shift it in opposite
        # directions, and their difference is the first-order change of half of the channels.
        attention, signs = part["blocks_1"]["self_attention"], np.resize([1, -1], heads)[:, None]
        used = np.stack([pair(1), pair(0.1), pair(0.03)])  # for the field's 1, x and y
        lengths = length * (used > 0) / np.sqrt(np.maximum(used, 1e-9))
        steering = _real(1j * lengths)[:, :, None] * signs
        attention["q"]["kernel"][FIELD] += 0.4 * steering.reshape(6, -1)
        attention["k"]["kernel"][PLACE] += np.tile(_real(lengths[1:].sum(axis=1) + 0j), heads)
        values = np.eye(width, width // 2).reshape(width, -1, size).repeat(2, axis=1)
        attention["v"]["kernel"] = values.reshape(width, width)
        attention["out"]["kernel"] = (values * signs).reshape(width, width).T
        if wired:  # The token's flows and its field, all windows alike, steer the shift.
            token, places = part["blocks_0"]["cross_attention"], self._windows(TOKEN_RING)
            gain = 0.4 / (places.size + self._register_windows[1:].size)
            token["v"]["kernel"] = np.eye(width)
            token["out"]["kernel"][self._field, FIELD] = gain * heads**0.5 * np.eye(6)
            for block, four in np.ndindex(places.shape[:2]):
                flow, field = 4 * size * four + 2 * block, _field_of(places[block, four])
                token["out"]["kernel"][flow : flow + 2, FIELD] = gain * field


def _field_of(place: np.ndarray) -> np.ndarray:
    """Returns the affine field [2, 6] that each axis of flow at an x and y stands for."""
    return np.kron([1, *place * 12**0.5], np.eye(2))  # A map's x and y have a deviation of 1.


def _real(pairs: np.ndarray) -> np.ndarray:
    """Turns complex pairs [..., P] into a head's channels [..., d]."""
    return np.concatenate([pairs.real, pairs.imag], axis=-1)
