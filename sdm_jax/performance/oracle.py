"""Implements SDM literally in PyTorch, as the oracle and speed baseline for the JAX model.

It shares no code with the JAX model and takes no shortcuts, so that agreement means something.

Shapes: B clips, T frames, N patches (a row-major grid), C feature channels, D width, d head
size, P = d / 2 rotated pairs, Q queries, K keys.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

STATIC_SCENE, STATIC_CAMERA, UNLABELLED = 0, 1, 2
ROPE_BASE = 100.0
NORM_EPS = 1e-6
TOKEN_STD = 0.02


class Output(NamedTuple):
    """Motion tokens and predicted features, one entry per transition."""

    primary: Tensor  # [B, T-1, D]
    residual: Tensor  # [B, T-1, D]
    once: Tensor  # [B, T-1, N, C]
    twice: Tensor  # [B, T-1, N, C]


def axis_angles(positions: Tensor, pairs: int) -> Tensor:
    """Returns the RoPE angles [K, pairs] of integer positions [K] along one axis."""
    j = torch.arange(pairs, device=positions.device, dtype=torch.float32)
    return positions[:, None] * ROPE_BASE ** (-j / pairs)


def angles_2d(grid: tuple[int, int], pairs: int, device: torch.device) -> Tensor:
    """Returns the RoPE angles [N, P] of one map. The pairs encode the row, then the column."""
    index, columns = torch.arange(math.prod(grid), device=device), grid[1]
    row = axis_angles(index // columns, pairs // 2)
    column = axis_angles(index % columns, pairs - pairs // 2)
    return torch.cat([row, column], dim=-1)


def angles_3d(grid: tuple[int, int], pairs: int, device: torch.device) -> Tensor:
    """Returns the RoPE angles [2N, P] of a source map followed by a target map.

    The pairs encode the time, then the row, then the column.
    """
    patches, columns, spatial = math.prod(grid), grid[1], 3 * pairs // 8
    index = torch.arange(2 * patches, device=device)
    time = axis_angles(index // patches, pairs - 2 * spatial)
    row = axis_angles(index % patches // columns, spatial)
    column = axis_angles(index % columns, spatial)
    return torch.cat([time, row, column], dim=-1)


def rotate(vectors: Tensor, angles: Tensor) -> Tensor:
    """Rotates each pair of channels (i, i + P) of vectors [..., K, d] by angles [K, P]."""
    x, y = vectors.chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([x * cos - y * sin, x * sin + y * cos], dim=-1).to(vectors.dtype)


def layer_norm(width: int) -> nn.LayerNorm:
    """Returns a LayerNorm with a weight and a bias."""
    return nn.LayerNorm(width, eps=NORM_EPS)


class Mlp(nn.Module):
    """Two linear layers with an exact GELU between them."""

    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(inputs, hidden)
        self.fc2 = nn.Linear(hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        """Maps [..., inputs] to [..., outputs]."""
        return self.fc2(nn.functional.gelu(self.fc1(x)))


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Computes softmax(QK^T / sqrt(d)) V for queries [..., Q, d], keys and values [..., K, d]."""
    return torch.softmax(q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1]), dim=-1) @ v


class Attention(nn.Module):
    """Multi-head attention."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attend: Callable[[Tensor, Tensor, Tensor], Tensor] = attend
        self.q = nn.Linear(width, width)
        self.k = nn.Linear(width, width)
        self.v = nn.Linear(width, width)
        self.out = nn.Linear(width, width)

    def forward(
        self, x: Tensor, context: Tensor, query_angles: Tensor | None, key_angles: Tensor | None
    ) -> Tensor:
        """Attends from x [B, Q, D] to context [B, K, D]. The angles are [Q, P], [K, P] or None."""
        q = self.q(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        k = self.k(context).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        v = self.v(context).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        if query_angles is not None:
            q = rotate(q, query_angles)
        if key_angles is not None:
            k = rotate(k, key_angles)
        return self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    """A pre-LayerNorm decoder block of self-attention, cross-attention and an MLP."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.self_norm = layer_norm(width)
        self.self_attention = Attention(width, heads)
        self.cross_norm = layer_norm(width)
        self.cross_attention = Attention(width, heads)
        self.mlp_norm = layer_norm(width)
        self.mlp = Mlp(width, 4 * width, width)

    def forward(
        self,
        x: Tensor,
        context: Tensor,
        self_angles: Tensor | None = None,
        context_angles: Tensor | None = None,
    ) -> Tensor:
        """Updates x [B, Q, D] from context [B, K, D]. The angles are [Q, P], [K, P] or None."""
        normed = self.self_norm(x)
        x = x + self.self_attention(normed, normed, self_angles, self_angles)
        x = x + self.cross_attention(self.cross_norm(x), context, None, context_angles)
        return x + self.mlp(self.mlp_norm(x))


class Extractor(nn.Module):
    """Reads the change between two maps into motion tokens."""

    def __init__(
        self, width: int, heads: int, depth: int, registers: int, pair_mixing: bool
    ) -> None:
        super().__init__()
        self.registers = nn.Parameter(TOKEN_STD * torch.randn(registers, width))
        self.map_norm = layer_norm(width)
        self.pair_mixing = pair_mixing
        if pair_mixing:
            self.pair_mlp = Mlp(2 * width, 2 * width, width)
            self.pair_norm = layer_norm(width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.out_norm = layer_norm(width)

    def forward(self, tokens: Tensor, source: Tensor, target: Tensor, angles: Tensor) -> Tensor:
        """Updates M motion tokens [B, M, D], given two maps [B, N, D] and angles [2N, P]."""
        a, b = self.map_norm(source), self.map_norm(target)
        if self.pair_mixing:
            b = self.pair_norm(self.pair_mlp(torch.cat([a, 2 * (b - a)], dim=-1)))
        maps = torch.cat([a, b], dim=1)
        x = torch.cat([tokens, self.registers.expand(len(tokens), -1, -1)], dim=1)
        for block in self.blocks:
            x = block(x, maps, context_angles=angles)
        return self.out_norm(x[:, : tokens.shape[1]])


class Predictor(nn.Module):
    """Moves a map by one motion token."""

    def __init__(self, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))

    def forward(self, x: Tensor, token: Tensor, angles: Tensor) -> Tensor:
        """Predicts the next map from a map x [B, N, D], a token [B, 1, D] and angles [N, P]."""
        for block in self.blocks:
            x = block(x, token, self_angles=angles)
        return x


class Oracle(nn.Module):
    """The whole model. The paper's size is `Oracle(9216, 768, 12, 4, 2)`."""

    def __init__(
        self,
        channels: int,
        width: int,
        heads: int,
        extractor_depth: int,
        predictor_depth: int,
        registers: int = 4,
        joint: bool = False,
        pair_mixing: bool = False,
        grid: tuple[int, int] = (16, 16),
    ) -> None:
        super().__init__()
        if width % (2 * heads):
            raise ValueError(f"width {width} does not split into {heads} heads of even size")
        self.pairs = width // heads // 2
        self.joint, self.grid = joint, grid
        self.initial_primary = nn.Parameter(TOKEN_STD * torch.randn(width))
        self.initial_residual = nn.Parameter(TOKEN_STD * torch.randn(width))
        self.fusion = Mlp(channels, width, width)
        extractor = (width, heads, extractor_depth, registers, pair_mixing)
        if joint:
            self.joint_extractor = Extractor(*extractor)
        else:
            self.primary_extractor = Extractor(*extractor)
            self.residual_extractor = Extractor(*extractor)
        self.primary_predictor = Predictor(width, heads, predictor_depth)
        self.residual_predictor = Predictor(width, heads, predictor_depth)
        self.head = nn.Linear(width, channels)

    def forward(self, features: Tensor) -> Output:
        """Runs every transition of features [B, T, N, C]."""
        clips, frames, patches, _ = features.shape
        if frames < 2 or patches != math.prod(self.grid):
            raise ValueError(
                f"need at least 2 frames of {self.grid} patches, got {frames} of {patches}"
            )
        map_angles = angles_2d(self.grid, self.pairs, features.device)
        pair_angles = angles_3d(self.grid, self.pairs, features.device)

        h = self.fusion(features)
        p = self.initial_primary.expand(clips, 1, -1)
        r = self.initial_residual.expand(clips, 1, -1)
        steps = []
        for t in range(1, frames):
            source, target = h[:, t - 1], h[:, t]
            if self.joint:
                both = self.joint_extractor(torch.cat([p, r], dim=1), source, target, pair_angles)
                p, r = both.chunk(2, dim=1)
                once = self.primary_predictor(source, p, map_angles)
            else:
                p = self.primary_extractor(p, source, target, pair_angles)
                once = self.primary_predictor(source, p, map_angles)
                r = self.residual_extractor(r, once, target, pair_angles)
            twice = self.residual_predictor(once, r, map_angles)
            steps.append((p[:, 0], r[:, 0], self.head(once), self.head(twice)))
        return Output(*(torch.stack(field, dim=1) for field in zip(*steps, strict=True)))


def loss(
    output: Output,
    features: Tensor,
    labels: Tensor,
    *,
    static_scene: bool = True,
    static_camera: bool = True,
    static_camera_weight: float = 0.5,
    distance: Literal["mse", "l1"] = "mse",
) -> Tensor:
    """Returns the float32 scalar loss for features [B, T, N, C] and labels [B].

    Labels are STATIC_SCENE, STATIC_CAMERA or UNLABELLED. A False flag makes the clips with that
    label count as unlabelled.
    """
    if distance not in ("mse", "l1"):
        raise ValueError(f"distance must be 'mse' or 'l1', got {distance!r}")

    def error(prediction: Tensor, truth: Tensor) -> Tensor:
        difference = prediction.float() - truth.float()
        return (difference.square() if distance == "mse" else difference.abs()).mean(dim=(1, 2, 3))

    source, target = features[:, :-1], features[:, 1:]
    per_clip = error(output.twice, target)
    if static_camera:
        anchored = per_clip + static_camera_weight * error(output.once, source)
        per_clip = torch.where(labels == STATIC_CAMERA, anchored, per_clip)
    if static_scene:
        per_clip = torch.where(labels == STATIC_SCENE, error(output.once, target), per_clip)
    return per_clip.mean()
