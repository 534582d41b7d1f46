"""Matching, its extractors and warping, which sdm_jax adds to the paper's model.

A token is a weighted least-squares fit to the matches, and the model learns the weights. A gap is
the displacement that a fit leaves unexplained.

Axes: B pairs of frames, N patches, C channels, D width, W samples in a window, A alternatives,
K basis functions, H hidden channels. Positions and displacements are (right, down), as fractions of
the frame's width and height.
"""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sdm_jax.export.torch_layers import FeedForward, Tables, layer_norm
from sdm_jax.layers.grid import (
    AFFINE,
    AFFINE_STIFFNESS,
    COARSE_WINDOW,
    COEFFICIENTS,
    CONTRAST_FLOOR,
    DAMPING,
    DISTANCE_PENALTY,
    FINE_WINDOW,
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


class Matches(NamedTuple):
    """The match in the source frame of each patch of the target frame.

    Attributes:
        displacement: How far the patch has moved since the source frame, [B, N, 2].
        error: The error [B, N] between the two windows.
        structure: The xx, xy and yy entries [B, N, 3] of the window's structure tensor.
        cosine: The cosine similarity [B, N] between the patch's features and their best match.
    """

    displacement: Tensor
    error: Tensor
    structure: Tensor
    cosine: Tensor


def _as_image(features: Tensor) -> Tensor:
    """Reshapes features [B, N, C] into images [B, C, side, side]."""
    return features.mT.unflatten(2, (round(math.sqrt(features.shape[1])), -1))


def _brightness(features: Tensor, cells: int) -> Tensor:
    """Returns the images [B, 1, H, W] that the last `cells`² channels of the features hold."""
    return nn.functional.pixel_shuffle(_as_image(features[..., -(cells**2) :]), cells)


def _sample(images: Tensor, where: Tensor) -> Tensor:
    """Samples images [B, C, H, W] bilinearly at positions [B, I, J, 2], giving [B, C, I, J]."""
    return nn.functional.grid_sample(images, 2 * where - 1, "bilinear", "border", False)


class Warp(nn.Module):
    """A predictor that moves features without changing them."""

    def __init__(self, patches: int, cells: int) -> None:
        super().__init__()
        self.cells = cells
        self.tables = Tables(patches=places(patches), samples=places(patches * max(cells, 1) ** 2))

    def forward(self, features: Tensor, displacement: Tensor) -> Tensor:
        """Moves features [B, N, C] by displacements [B, N, 2], and brightness sample by sample."""
        cells, origins = self.cells, (self.tables["patches"] - displacement)[:, None]
        patch_features = _as_image(features[..., : features.shape[2] - cells**2])
        moved = _sample(patch_features, origins)[:, :, 0].mT
        if not cells:
            return moved
        image = _brightness(features, cells)
        dense = nn.functional.interpolate(_as_image(displacement), image.shape[2:], mode="bilinear")
        sample_origins = self.tables["samples"].view(*image.shape[2:], 2) - dense.movedim(1, 3)
        image = _sample(image, sample_origins)
        return torch.cat([moved, nn.functional.pixel_unshuffle(image, cells).flatten(2).mT], dim=2)


class Matcher(nn.Module):
    """Matches patches by their features, and refines that by Lucas-Kanade steps on brightness."""

    def __init__(self, patches: int, cells: int) -> None:
        super().__init__()
        self.cells = cells
        self.tables = Tables(
            places=places(patches),
            neighbours=neighbourhood(patches),
            coarse=(places(COARSE_WINDOW**2) - 0.5) * COARSE_WINDOW,
            fine=(places(FINE_WINDOW**2) - 0.5) * FINE_WINDOW,
        )

    def forward(self, source: Tensor, target: Tensor) -> Matches:
        """Matches each target patch to the source frame, given both frames' features [B, N, C]."""
        source, target, place = source.detach(), target.detach(), self.tables["places"]
        a, b = (x[..., : -(self.cells**2)] for x in (source, target))
        a, b = (x - x.mean(dim=1, keepdim=True) for x in (a, b))
        a, b = (x * (x.square().sum(dim=2, keepdim=True) + 1e-6).rsqrt() for x in (a, b))
        distances = (place[:, None] - place).square().sum(dim=2)
        cosine, nearest = (b @ a.mT - DISTANCE_PENALTY * distances).max(dim=2)

        images = torch.cat([_brightness(x, self.cells) for x in (source, target)], dim=1)
        half = max(images.shape[-1] // 2, 2)
        halved = nn.functional.interpolate(images, half, mode="bilinear", antialias=True)
        zero_jacobian = source.new_zeros(*source.shape[:2], 2, 2)
        step, _ = self._lucas_kanade(halved, self.tables["coarse"], zero_jacobian)
        own, _ = step(place - place[nearest])
        own, _ = step(own)
        ranked, count = own.sort(dim=1).values, len(place)
        typical = (ranked[:, (count - 1) // 2] + ranked[:, count // 2])[:, None].expand_as(own) / 2
        displacement, _ = _best(step, [own, torch.zeros_like(own), typical])
        displacement, error = _best(step, self._with_neighbours(displacement, zero_jacobian))

        jacobian = self._jacobian(displacement, 1 / (error + 0.05), distances)
        step, structure = self._lucas_kanade(images, self.tables["fine"], jacobian)
        displacement, _ = _best(step, self._with_neighbours(displacement, jacobian))
        displacement, _ = step(displacement)
        displacement, error = step(displacement)
        return Matches(displacement, error, structure, cosine)

    def _lucas_kanade(
        self, images: Tensor, window: Tensor, jacobian: Tensor
    ) -> tuple[Callable[[Tensor], tuple[Tensor, Tensor]], Tensor]:
        """Returns a Lucas-Kanade step and its structure tensors, for image pairs [B, 2, H, W].

        Each pair holds the source and then the target. The step takes displacements, and returns
        better ones and the error of those it took.
        """
        (source, target), size = images.split(1, dim=1), images.shape[-1]
        where = self.tables["places"][:, None] + window / size  # [N, W, 2]
        inside = ((where > 0) & (where < 1)).all(dim=2).to(images.dtype)
        inside = inside / inside.sum(dim=1, keepdim=True)

        def mean(values: Tensor) -> Tensor:
            return (inside * values).sum(dim=-1, keepdim=True)

        def normalised(values: Tensor) -> Tensor:
            """Centres windows [B, any, N, W], and divides by their first channel's contrast."""
            values = values - mean(values)
            return values * (mean(values[:, :1] ** 2) + CONTRAST_FLOOR**2).rsqrt()

        layers = torch.cat([target, *torch.gradient(target, dim=(2, 3))], dim=1)
        windows = _sample(layers, where.expand(len(images), -1, -1, -1))
        template, down, right = normalised(windows).unbind(1)
        xx, xy, yy = mean(right * right), mean(right * down), mean(down * down)
        determinant = (xx + DAMPING) * (yy + DAMPING) - xy**2
        deformed = where - window / size @ jacobian.mT

        def step(displacement: Tensor) -> tuple[Tensor, Tensor]:
            gap = normalised(_sample(source, deformed - displacement[:, :, None]))[:, 0] - template
            a, b = mean(gap * right), mean(gap * down)
            change = torch.cat([(yy + DAMPING) * a - xy * b, (xx + DAMPING) * b - xy * a], dim=2)
            return displacement + change / determinant / size, mean(gap**2)[..., 0]

        return step, torch.cat([xx, xy, yy], dim=2)

    def _with_neighbours(self, displacement: Tensor, jacobian: Tensor) -> list[Tensor]:
        """Returns each patch's displacement, and the four that its neighbours suggest for it."""
        place = self.tables["places"]
        return [
            displacement[:, other] + (jacobian * (place - place[other])[:, None]).sum(dim=3)
            for other in self.tables["neighbours"].unbind()
        ]

    def _jacobian(self, displacement: Tensor, trust: Tensor, distances: Tensor) -> Tensor:
        """Returns the slopes [B, N, 2, 2] of a plane fitted to nearby, similar displacements."""
        place = self.tables["places"]
        differences = (displacement[:, :, None] - displacement[:, None]).square().sum(dim=3)
        weights = (-distances * len(place) / 4.5).exp() * trust[:, None]
        weights = weights / (1 + differences / (distances / 16 + 1e-5)) ** 2
        weights = weights / weights.sum(dim=2, keepdim=True)
        offsets = place - (weights @ place)[:, :, None]  # [B, N, N, 2]
        weighted = (weights[..., None] * offsets).mT
        spread = weighted @ offsets + 3e-4 * torch.eye(2, device=place.device)
        return torch.linalg.solve(spread, weighted @ displacement[:, None]).mT


def _best(
    step: Callable[[Tensor], tuple[Tensor, Tensor]], alternatives: list[Tensor]
) -> tuple[Tensor, Tensor]:
    """Steps each patch from the one of its displacements that has the least error."""
    results = [step(displacement) for displacement in alternatives]
    stepped = torch.stack([displacement for displacement, _ in results])
    errors = torch.stack([error for _, error in results])
    error, which = errors.min(dim=0)
    return stepped.gather(0, which[None, ..., None].expand(-1, -1, -1, 2))[0], error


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
