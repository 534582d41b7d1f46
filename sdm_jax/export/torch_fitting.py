"""The extractors that go with matching, and the fields of displacements that tokens stand for.

A token is a weighted least-squares fit to the matches, and the model learns the weights. A gap is
the displacement that a fit leaves unexplained.

Axes: B clips, N patches, D width, K basis functions, H hidden channels.
"""

from types import SimpleNamespace

import torch
from torch import Tensor, nn

from sdm_jax.export.torch_layers import FeedForward, Tables, layer_norm
from sdm_jax.export.torch_matching import Matches
from sdm_jax.sdm.matching.grid import (
    AFFINE,
    AFFINE_STIFFNESS,
    COEFFICIENTS,
    HIDDEN,
    LOGIT_UNIT,
    RIDGE,
    TOLERANCE,
    UNIT,
    bending_stiffness,
    cosines,
    neighbourhood,
    places,
    polynomial_counts,
    polynomials,
)

MATCH_CUES, GAP_CUES = 19, 3


class Fields(Tables):
    """Converts between tokens and displacements, using the basis functions of one patch grid."""

    def __init__(self, patches: int, width: int) -> None:
        super().__init__(
            places=places(patches),
            neighbours=neighbourhood(patches)[1:],
            polynomials=polynomials(patches, width // 2),
            cosines=cosines(patches, width - 2 * AFFINE),
            bending=bending_stiffness(width // 2),
        )

    def smooth(self, coefficients: Tensor) -> Tensor:
        """Returns the displacements [B, N, 2] that polynomial coefficients [B, 2 K] describe.

        The first K give the displacement to the right, and the rest give that downwards.
        """
        by_axis = coefficients.unflatten(1, (2, -1))
        return UNIT * self["polynomials"][:, : by_axis.shape[2]] @ by_axis.mT

    def logits(self, residual: Tensor) -> Tensor:
        """Returns the logits [B, N, 1] of a residual token's mask."""
        return LOGIT_UNIT * self["cosines"] @ residual[:, 2 * AFFINE :, None]

    def masked(self, residual: Tensor) -> Tensor:
        """Returns a residual token's displacements [B, N, 2]: an affine motion of one region."""
        return self.logits(residual).sigmoid() * self.smooth(self.about_centre(residual, -1))

    def about_centre(self, residual: Tensor, sign: int) -> Tensor:
        """Returns a token's affine motion [B, 6] about another origin.

        A `sign` of 1 moves the origin from the frame's centre to the mask's, and -1 moves it back.
        """
        mask = self.logits(residual).sigmoid().mT
        centre = mask @ self["polynomials"][:, 1:AFFINE] / (mask.sum(dim=2, keepdim=True) + 1e-3)
        affine = residual[:, : 2 * AFFINE].unflatten(1, (2, AFFINE))
        translation, slopes = affine.split([1, 2], dim=2)
        return torch.cat([translation + sign * slopes @ centre.mT, slopes], dim=2).flatten(1)

    def least_squares(self, displacement: Tensor, precision: Tensor, stiffness: Tensor) -> Tensor:
        """Returns the polynomial coefficients [B, 2 K] that best explain the displacements.

        Args:
            displacement: Each patch's displacement, [B, N, 2].
            precision: The xx, xy and yy entries [B, N, 3] of the matrix that weighs each error.
            stiffness: The penalty [K] on each squared coefficient.
        """
        basis = self["polynomials"][:, : len(stiffness)]
        xx, xy, yy = precision.split(1, dim=2)
        a, b, c = (basis.T @ (weight * basis) for weight in (xx, xy, yy))
        normal = torch.cat([torch.cat([a, b], dim=2), torch.cat([b, c], dim=2)], dim=1)
        right, down = (displacement / UNIT).split(1, dim=2)
        rhs = torch.cat([basis.T @ (xx * right + xy * down), basis.T @ (xy * right + yy * down)], 1)
        return torch.linalg.solve(normal + stiffness.repeat(2).diag(), rhs)[..., 0]

    def match_cues(self, matches: Matches, gap: Tensor) -> Tensor:
        """Encodes each patch's position, its match quality and how its neighbours' gaps differ."""
        place = (2 * self["places"] - 1).expand_as(gap)
        strength = matches.structure[..., 0] + matches.structure[..., 2]
        quality = [(matches.error + 0.02).log() / 2 + 1, 2 * strength - 1, 2 * matches.cosine - 1]
        differences = [_gap_cues(gap[:, other] - gap) for other in self["neighbours"].unbind()]
        return torch.cat(
            [2 * place, 3 * place**2 - 1, torch.stack(quality, dim=2), *differences], dim=2
        )


def _precision(matches: Matches) -> Tensor:
    """Returns how precise each match is along each direction, [B, N, 3]. This is not learned."""
    xx, xy, yy = matches.structure.split(1, dim=2)
    floor = 0.01 * (xx + yy)
    shape = torch.cat([xx + floor, xy, yy + floor], dim=2) / (xx + yy + 0.05)
    return shape * 0.05 / (matches.error[..., None] + 0.05)


def _agreement(gap: Tensor, scale: float) -> Tensor:
    """Returns the log Cauchy weight [B, N, 1] of gaps [B, N, 2], at `scale` times TOLERANCE."""
    return -(gap / (scale * TOLERANCE)).square().sum(dim=2, keepdim=True).log1p()


def _gap_cues(gap: Tensor) -> Tensor:
    """Encodes gaps [B, N, 2] as [B, N, 3], on a scale that is linear near 0, then logarithmic."""
    squared = (gap / TOLERANCE).square().sum(dim=2, keepdim=True)
    return torch.cat([gap / TOLERANCE * (1 + squared).rsqrt(), squared.log1p() / 4], dim=2)


class WeighingBlock(nn.Module):
    """Mixes each patch's state with its neighbours', those of patches that move alike, and all."""

    def __init__(self) -> None:
        super().__init__()
        self.gap, self.norm = FeedForward(GAP_CUES, HIDDEN, HIDDEN), layer_norm(HIDDEN)
        self.mlp = FeedForward(2 * HIDDEN + 1, 2 * HIDDEN, HIDDEN)

    def forward(self, x: Tensor, gap: Tensor, precision: Tensor, neighbours: Tensor) -> Tensor:
        x = x + self.gap(_gap_cues(gap))
        y = self.norm(x)
        near, alike, overall = y.split([HIDDEN // 2, HIDDEN // 4, HIDDEN // 4], dim=2)
        trust, scaled = precision[..., 0] + precision[..., 2], gap.detach() / (2 * TOLERANCE)
        affinity = (trust / (trust.sum(dim=1, keepdim=True) + 1e-3))[:, None]
        affinity = affinity / (1 + (scaled[:, :, None] - scaled[:, None]).square().sum(dim=3)) ** 2
        size = affinity.sum(dim=2, keepdim=True) + 1e-3
        context = [near[:, neighbours].mean(dim=1), affinity @ alike / size, size.log() / 2 + 1]
        context.append(overall.mean(dim=1, keepdim=True).expand_as(overall))
        return x + self.mlp(torch.cat([y, *context], dim=2))


class PrimaryFit(nn.Module):
    """Fits the primary token. It starts from a robust affine fit, and lets later fits bend more."""

    def __init__(self, size: SimpleNamespace) -> None:
        super().__init__()
        self.fields = Fields(size.patches, size.width)
        self.cues = nn.Linear(MATCH_CUES + GAP_CUES, HIDDEN)
        self.blocks = nn.ModuleList(WeighingBlock() for _ in range(size.extractor_depth))
        for i, count in enumerate(polynomial_counts(size.width, size.extractor_depth)):
            self.add_module(f"logits_{i}", nn.Linear(HIDDEN, 1))
            self.register_parameter(f"stiffness_{i}", nn.Parameter(torch.zeros(count)))

    def forward(self, last: Tensor, matches: Matches) -> Tensor:
        """Returns the token [B, D] that follows `last`."""
        fields, displacement, precision = self.fields, matches.displacement, _precision(matches)
        weights, ridge = torch.ones_like(precision), precision.new_full((AFFINE,), RIDGE)
        for scale in (8, 4, 2):
            token = fields.least_squares(displacement, precision * weights, ridge)
            gap = displacement - fields.smooth(token)
            weights = _agreement(gap, scale).exp()
        change_cues = _gap_cues(displacement - fields.smooth(last))
        x = self.cues(torch.cat([fields.match_cues(matches, gap), change_cues], dim=2))
        for i, block in enumerate(self.blocks):
            x = block(x, gap, precision, fields["neighbours"])
            weights = (2 * getattr(self, f"logits_{i}")(x) + 1 + _agreement(gap, 4)).sigmoid()
            stiffer = (4 * getattr(self, f"stiffness_{i}")).exp()
            stiffness = RIDGE + stiffer * fields["bending"][: len(stiffer)]
            token = fields.least_squares(displacement, precision * weights, stiffness)
            gap = displacement - fields.smooth(token)
        return token


class ResidualFit(nn.Module):
    """Fits the residual token, starting from the patches that the primary fit explained worst."""

    def __init__(self, size: SimpleNamespace) -> None:
        super().__init__()
        self.fields = Fields(size.patches, size.width)
        self.cues = nn.Linear(MATCH_CUES + 2 * GAP_CUES + 1, HIDDEN)
        self.blocks = nn.ModuleList(
            WeighingBlock() for _ in range(max(size.extractor_depth - 1, 1))
        )
        for i in range(len(self.blocks)):
            self.add_module(f"logits_{i}", nn.Linear(HIDDEN, 2))

    def forward(self, last: Tensor, matches: Matches, gap: Tensor) -> Tensor:
        """Returns the token [B, D] that follows `last`, given the primary fit's gap [B, N, 2]."""
        fields, precision = self.fields, _precision(matches)
        before = [(fields.logits(last) / 4).tanh(), _gap_cues(gap - fields.masked(last))]
        x = self.cues(torch.cat([fields.match_cues(matches, gap), _gap_cues(gap), *before], dim=2))
        unexplained = gap
        prior = (-_agreement(gap, 1) - 3).clamp(max=1)
        for i, block in enumerate(self.blocks):
            x = block(x, unexplained, precision, fields["neighbours"])
            logits = 2 * getattr(self, f"logits_{i}")(x) + prior
            weights = logits[..., :1].sigmoid()
            affine = fields.least_squares(
                gap, precision * weights, gap.new_tensor(AFFINE_STIFFNESS)
            )
            unexplained = gap - fields.smooth(affine)
        mask = logits[..., 1] @ fields["cosines"] / (LOGIT_UNIT * gap.shape[1])
        return torch.cat([fields.about_centre(torch.cat([affine, mask], dim=1), 1), mask], dim=1)


class Displacement(nn.Module):
    """Turns tokens [B, D] into displacements [B, N, 2], which are either smooth or `masked`."""

    def __init__(self, size: SimpleNamespace, masked: bool) -> None:
        super().__init__()
        width, self.masked = size.width if size.matching else COEFFICIENTS, masked
        self.fields = Fields(size.patches, width)
        self.coefficients = nn.Identity() if size.matching else nn.Linear(size.width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        coefficients = self.coefficients(tokens)
        return self.fields.masked(coefficients) if self.masked else self.fields.smooth(coefficients)
