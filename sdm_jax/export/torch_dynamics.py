"""SDM's extractors and predictors. For each transition between fused maps h:

    p_t = extract_p(p_{t-1}; h_{t-1}, h_t)      once_t  = predict_p(h_{t-1}; p_t)
    r_t = extract_r(r_{t-1}; once_t, h_t)       twice_t = predict_r(once_t; r_t)

Axes: B clips, N patches, C channels, D width, M motion tokens.
"""

from types import SimpleNamespace

import torch
from torch import Tensor, nn

from sdm_jax.export.torch_layers import (
    FeedForward,
    Precise,
    attention,
    layer_norm,
    rope_angles,
    without_autocast,
)
from sdm_jax.export.torch_matching import Displacement, Matcher, PrimaryFit, ResidualFit, Warp

ROPE_BASE = 100.0


class Attention(nn.Module):
    """Multi-head attention from `x` to the sequence `to`, with optional RoPE angles for each."""

    def __init__(self, size: SimpleNamespace) -> None:
        super().__init__()
        self.heads = size.heads
        self.q, self.k, self.v, self.out = (nn.Linear(size.width, size.width) for _ in range(4))

    def forward(
        self, x: Tensor, to: Tensor, x_angles: Tensor | None, angles: Tensor | None
    ) -> Tensor:
        return self.out(attention(self.q(x), self.k(to), self.v(to), self.heads, x_angles, angles))


class TokenAttention(nn.Module):
    """Cross-attention to one token. A softmax over one key is 1, so queries and keys drop out."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.v, self.out = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, token: Tensor) -> Tensor:
        return self.out(self.v(token))[:, None]


class DecoderBlock(nn.Module):
    """A transformer block that attends to two maps in an extractor, or one token in a predictor."""

    def __init__(self, size: SimpleNamespace, extracts: bool) -> None:
        super().__init__()
        self.self_norm, self.self_attention = layer_norm(size.width), Attention(size)
        self.cross_norm = layer_norm(size.width) if extracts else None
        self.cross_attention = Attention(size) if extracts else TokenAttention(size.width)
        self.mlp_norm = layer_norm(size.width)
        self.mlp = FeedForward(size.width, 4 * size.width, size.width)

    def forward(self, x: Tensor, context: Tensor, angles: Tensor) -> Tensor:
        """Updates `x`. The RoPE angles belong to whichever of `x` and `context` holds patches."""
        y = self.self_norm(x)
        if self.cross_norm is None:
            x = x + self.self_attention(y, y, angles, angles) + self.cross_attention(context)
        else:
            x = x + self.self_attention(y, y, None, None)
            x = x + self.cross_attention(self.cross_norm(x), context, None, angles)
        return x + self.mlp(self.mlp_norm(x))


class Extractor(nn.Module):
    """A recurrent transformer that updates the motion tokens from a pair of maps."""

    def __init__(self, size: SimpleNamespace) -> None:
        super().__init__()
        self.pairs, self.pair_mixing = size.width // size.heads // 2, size.pair_mixing
        self.columns = size.columns
        self.registers = nn.Parameter(torch.zeros(size.registers, size.width))
        self.map_norm, self.out_norm = layer_norm(size.width), layer_norm(size.width)
        if size.pair_mixing:
            self.pair_mlp = FeedForward(2 * size.width, 2 * size.width, size.width)
            self.pair_norm = layer_norm(size.width)
        self.blocks = nn.ModuleList(DecoderBlock(size, True) for _ in range(size.extractor_depth))

    def forward(self, last: Tensor, source: Tensor, target: Tensor) -> Tensor:
        """Returns the tokens [B, M, D] that follow `last`, given two maps [B, N, D]."""
        a, b = self.map_norm(source), self.map_norm(target)
        if self.pair_mixing:
            b = self.pair_norm(self.pair_mlp(torch.cat([a, 2 * (b - a)], dim=-1)))
        time, row, column = _patch_coordinates(source, self.columns, 2)
        spatial = 3 * self.pairs // 8
        axes = [(time, self.pairs - 2 * spatial), (row, spatial), (column, spatial)]
        maps, angles = torch.cat([a, b], dim=1), rope_angles(axes, ROPE_BASE)
        x = torch.cat([last, self.registers.expand(len(last), -1, -1)], dim=1)
        for block in self.blocks:
            x = block(x, maps, angles)
        return self.out_norm(x[:, : last.shape[1]])


class Predictor(nn.Module):
    """A transformer that predicts the next map from a map and a motion token."""

    def __init__(self, size: SimpleNamespace) -> None:
        super().__init__()
        self.pairs, self.columns = size.width // size.heads // 2, size.columns
        self.blocks = nn.ModuleList(DecoderBlock(size, False) for _ in range(size.predictor_depth))

    def forward(self, x: Tensor, token: Tensor) -> Tensor:
        """Moves a map [B, N, D] by a token [B, D]."""
        _, row, column = _patch_coordinates(x, self.columns, 1)
        axes = [(row, self.pairs // 2), (column, self.pairs - self.pairs // 2)]
        angles = rope_angles(axes, ROPE_BASE)
        for block in self.blocks:
            x = block(x, token, angles)
        return x


def _patch_coordinates(like: Tensor, columns: int, maps: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the time, row and column [maps * N] of each patch in maps like [B, N, D]."""
    patches = like.shape[1]
    index = torch.arange(maps * patches, device=like.device)
    return index // patches, index % patches // columns, index % columns


class Dynamics(Precise):
    """The trainable part of SDM, which works on one transition at a time.

    Args:
        channels: The number of feature channels, C.
        size: The model's settings. They also hold the numbers of `patches` and `columns` in a map,
            and of `brightness` samples along a patch's side.
    """

    def __init__(self, channels: int, size: SimpleNamespace) -> None:
        super().__init__()
        self.joint, self.matching, self.warping = size.joint, size.matching, size.warping
        self.precise = size.matching or size.warping
        self.initial_primary = nn.Parameter(torch.zeros(size.width))
        self.initial_residual = nn.Parameter(torch.zeros(size.width))
        if not (size.matching and size.warping):
            self.fusion = FeedForward(channels, size.width, size.width)
        if size.matching:
            self.matcher = Matcher(size.patches, size.brightness)
            self.primary_fit, self.residual_fit = PrimaryFit(size), ResidualFit(size)
        elif size.joint:
            self.joint_extractor = Extractor(size)
        else:
            self.primary_extractor, self.residual_extractor = Extractor(size), Extractor(size)
        if size.warping:
            self.warp = Warp(size.patches, size.brightness)
            self.primary_displacement = Displacement(size, masked=False)
            self.residual_displacement = Displacement(size, masked=True)
        else:
            self.primary_predictor, self.residual_predictor = Predictor(size), Predictor(size)
        self.head = nn.Identity() if size.warping else nn.Linear(size.width, channels)

    def maps(self, features: Tensor) -> Tensor:
        """Returns the maps that the other methods take.

        These are the fused features or, with matching or warping, the features themselves.
        """
        return features if self.matching or self.warping else self.fusion(features)

    @without_autocast
    def forward(
        self, last: tuple[Tensor, Tensor] | None, source: Tensor, target: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Explains one transition.

        Args:
            last: The previous primary and residual tokens [B, D], or None for the initial ones.
            source: The earlier frame's map, as `maps` returns it.
            target: The later frame's map.

        Returns:
            The primary and residual tokens [B, D], and `once` [B, N, D].
        """
        initial = (self.initial_primary, self.initial_residual)
        p, r = (x.expand(len(source), -1) for x in last or initial)
        if self.matching:
            matches = self.matcher(source, target)
            p = self.primary_fit(p, matches)
            gap = matches.displacement - self.primary_fit.fields.smooth(p)
            return p, self.residual_fit(r, matches, gap), self.once(source, p)
        before, after = self._fused(source), self._fused(target)
        if self.joint:
            p, r = self.joint_extractor(torch.stack([p, r], dim=1), before, after).unbind(1)
            return p, r, self.once(source, p)
        p = self.primary_extractor(p[:, None], before, after)[:, 0]
        once = self.once(source, p)
        return p, self.residual_extractor(r[:, None], self._fused(once), after)[:, 0], once

    @without_autocast
    def once(self, source: Tensor, p: Tensor) -> Tensor:
        """Returns the source map, moved by the primary token `p`."""
        if self.warping:
            return self.warp(source, self.primary_displacement(p))
        return self.primary_predictor(self._fused(source), p)

    @without_autocast
    def twice(self, source: Tensor, once: Tensor, p: Tensor, r: Tensor) -> Tensor:
        """Returns the source map, moved by the primary token `p` and by the residual token `r`."""
        if self.warping:
            return self.warp(source, self.primary_displacement(p) + self.residual_displacement(r))
        return self.residual_predictor(once, r)

    def _fused(self, maps: Tensor) -> Tensor:
        """Applies the fusion, unless `maps` has already done so."""
        return self.fusion(maps) if self.matching or self.warping else maps
