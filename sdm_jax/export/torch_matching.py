"""Matching and warping, which sdm_jax adds to the paper's model. Neither has weights.

Axes: B pairs of frames, N patches, C channels, W samples in a window, A alternatives. Positions and
displacements are (right, down), as fractions of the frame's width and height.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sdm_jax.export.torch_layers import Tables
from sdm_jax.sdm.matching.grid import (
    COARSE_WINDOW,
    CONTRAST_FLOOR,
    DAMPING,
    DISTANCE_PENALTY,
    FINE_WINDOW,
    neighbourhood,
    places,
)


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
