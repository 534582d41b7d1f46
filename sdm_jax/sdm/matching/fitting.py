"""The extractors that go with matching. They are ours and not the paper's.

A token is the weighted least-squares fit of a field (see `fields.py`) to the patches' matches. What
is learned is the weights: which matches are sound, and which of those belong to the camera or to
the object. Each block looks at what the fit before it left unexplained, and weighs them again.

Axes are those of `sdm.py`, and: K functions of a place, H hidden channels.
"""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from sdm_jax.layers.transformer import Dense, Mlp
from sdm_jax.sdm.matching import fields
from sdm_jax.sdm.matching.grid import (
    AFFINE,
    AFFINE_STIFFNESS,
    HIDDEN,
    RIDGE,
    TOLERANCE,
    UNIT,
    bending,
    places,
    polynomial_counts,
    polynomials,
)
from sdm_jax.sdm.matching.matches import Matches


def least_squares(displacement: jax.Array, precision: jax.Array, stiffness: jax.Array) -> jax.Array:
    """The polynomials' coefficients [B, 2 K] that best explain displacements [B, N, 2].

    Args:
        precision: [B, N, 3], xx, xy and yy of the matrix that weighs each displacement's error.
        stiffness: [K], the penalty on each squared coefficient.
    """
    clips, patches, _ = displacement.shape
    basis, count = polynomials(patches, len(stiffness)), len(stiffness)
    products = (basis[:, :, None] * basis[:, None]).reshape(patches, -1)
    xx, xy, yy = jnp.moveaxis(precision, -1, 0)
    right, down = jnp.moveaxis(displacement / UNIT, -1, 0)
    with jax.default_matmul_precision("highest"):
        a, b, c = (jnp.concatenate([xx, xy, yy]) @ products).reshape(3, clips, count, count)
        normal = jnp.block([[a, b], [b, c]]) + jnp.diag(jnp.tile(stiffness, 2))
        pull = jnp.hstack([(xx * right + xy * down) @ basis, (xy * right + yy * down) @ basis])
    return jnp.linalg.solve(normal, pull[..., None])[..., 0]


def _agreement(gap: jax.Array, scale: float) -> jax.Array:
    """[B, N, 1]: the logarithm of a Cauchy weight of gaps [B, N, 2], at `scale` tolerances."""
    return -jnp.log1p(jnp.square(gap / (scale * TOLERANCE)).sum(axis=-1, keepdims=True))


def _precision(matches: Matches) -> jax.Array:
    """[B, N, 3]: how well each match is placed along each direction. This is not learned."""
    strength = matches.structure[..., :1] + matches.structure[..., 2:]
    shape = (matches.structure + 0.01 * strength * np.array([1, 0, 1])) / (strength + 0.05)
    return shape * (0.05 / (matches.error[..., None] + 0.05))


def _gap_cues(gap: jax.Array) -> jax.Array:
    """[B, N, 2] to [B, N, 3], on a scale that is linear near 0 and logarithmic far from it."""
    squared = jnp.square(gap / TOLERANCE).sum(axis=-1, keepdims=True)
    size = jnp.log1p(squared) / 4
    return jnp.concatenate([gap / TOLERANCE * jax.lax.rsqrt(1 + squared), size], axis=-1)


def _neighbours(x: jax.Array) -> list[jax.Array]:
    """[B, N, any] as it is to the left of, right of, above and below each patch."""
    side = math.isqrt(x.shape[1])
    grid = x.reshape(len(x), side, side, -1)
    padded = jnp.pad(grid, [(0, 0), (1, 1), (1, 1), (0, 0)], "edge")
    moved = [padded[:, 1:-1, :-2], padded[:, 1:-1, 2:], padded[:, :-2, 1:-1], padded[:, 2:, 1:-1]]
    return [y.reshape(x.shape) for y in moved]


def _match_cues(matches: Matches, gap: jax.Array) -> jax.Array:
    """[B, N, any]: each patch's place, how good its match is, and how its neighbours' differ.

    Its displacement itself is left out. Or the static-camera clips would teach that whatever stands
    still in the frame is the background, which is wrong when the camera follows an object.
    """
    place = jnp.broadcast_to(2 * places(gap.shape[1]) - 1, gap.shape)
    strength = matches.structure[..., 0] + matches.structure[..., 2]
    quality = [jnp.log(matches.error + 0.02) / 2 + 1, 2 * strength - 1, 2 * matches.cosine - 1]
    steps = [_gap_cues(other - gap) for other in _neighbours(gap)]
    return jnp.concatenate([2 * place, 3 * place**2 - 1, jnp.stack(quality, -1), *steps], -1)


def _alike(gap: jax.Array, trust: jax.Array) -> jax.Array:
    """[B, N, N]: how alike two patches move, times the second's share of all `trust` [B, N]."""
    right, down = jnp.moveaxis(jax.lax.stop_gradient(gap) / (2 * TOLERANCE), -1, 0)
    distance = (right[:, :, None] - right[:, None]) ** 2 + (down[:, :, None] - down[:, None]) ** 2
    return (trust / (trust.sum(axis=1, keepdims=True) + 1e-3))[:, None] / (1 + distance) ** 2


class WeighingBlock(nn.Module):
    """Lets each patch hear from its neighbours, from those that move alike, and from all."""

    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array, gap: jax.Array, precision: jax.Array) -> jax.Array:
        """[B, N, H] to the same, given what the last fit left [B, N, 2] and `_precision`."""
        trust = precision[..., 0] + precision[..., 2]
        x += Mlp(HIDDEN, HIDDEN, self.dtype, name="gap")(_gap_cues(gap))
        y = nn.LayerNorm(name="norm")(x)
        near, alike, overall = jnp.split(y, [HIDDEN // 2, 3 * HIDDEN // 4], axis=-1)
        group = _alike(gap, trust) @ jnp.pad(alike, [(0, 0), (0, 0), (0, 1)], constant_values=1)
        size = group[..., -1:] + 1e-3
        overall = jnp.broadcast_to(overall.mean(axis=1, keepdims=True), overall.shape)
        heard = [sum(_neighbours(near)) / 4, group[..., :-1] / size, jnp.log(size) / 2 + 1, overall]
        return x + Mlp(2 * HIDDEN, HIDDEN, self.dtype, name="mlp")(jnp.concatenate([y, *heard], -1))


class FittingExtractor(nn.Module):
    """A scan over the transitions. A subclass gives `fit`, which makes one transition's tokens."""

    width: int
    depth: int
    dtype: DTypeLike
    unroll: int = 1

    def __call__(self, last: jax.Array, matches: Matches, gap: jax.Array) -> jax.Array:
        """Tokens [B, S, D], from the one before [B, D] and what they must explain [B, S, N, 2]."""
        return self.scan(last, matches, gap)

    def scan(self, last: jax.Array, matches: Matches, gap: jax.Array) -> jax.Array:
        over_time = nn.scan(
            lambda extractor, *inputs: (extractor.fit(*inputs),) * 2,
            variable_broadcast="params",
            split_rngs={"params": False},
            in_axes=1,
            out_axes=1,
            unroll=self.unroll,
        )
        return over_time(self, last, matches, gap)[1]

    def fit(self, last: jax.Array, matches: Matches, gap: jax.Array) -> jax.Array:
        raise NotImplementedError


class PrimaryFit(FittingExtractor):
    """Starts from a robust affine fit, and lets each later one bend more."""

    @nn.compact
    def fit(self, last: jax.Array, matches: Matches, displacement: jax.Array) -> jax.Array:
        def gap(token: jax.Array) -> jax.Array:
            return displacement - fields.polynomial_field(token, displacement.shape[1])

        precision, weights = _precision(matches), jnp.ones((1, 1, 1))
        for scale in (8, 4, 2):
            token = least_squares(displacement, precision * weights, jnp.full(AFFINE, RIDGE))
            weights = jnp.exp(_agreement(gap(token), scale))

        cues = jnp.concatenate([_match_cues(matches, gap(token)), _gap_cues(gap(last))], axis=-1)
        x = Dense(HIDDEN, self.dtype, name="cues")(cues)
        for i, count in enumerate(polynomial_counts(self.width, self.depth)):
            x = WeighingBlock(self.dtype, name=f"blocks_{i}")(x, gap(token), precision)
            logits = Dense(1, jnp.float32, 0.01, name=f"logits_{i}")(x)
            weights = nn.sigmoid(2 * logits + 1 + _agreement(gap(token), 4))
            stiffer = jnp.exp(4 * self.param(f"stiffness_{i}", nn.initializers.zeros, (count,)))
            token = least_squares(
                displacement, precision * weights, RIDGE + stiffer * bending(count)
            )
        return token


class ResidualFit(FittingExtractor):
    """Starts from the patches that the primary fit left furthest behind."""

    @nn.compact
    def fit(self, last: jax.Array, matches: Matches, gap: jax.Array) -> jax.Array:
        patches, precision = gap.shape[1], _precision(matches)
        was_masked = jnp.tanh(fields.mask_logits(last, patches) / 4)[..., None]
        since = _gap_cues(gap - fields.residual_field(last, patches))
        cues = jnp.concatenate([_match_cues(matches, gap), _gap_cues(gap), was_masked, since], -1)
        x = Dense(HIDDEN, self.dtype, name="cues")(cues)
        left, prior = gap, jnp.minimum(-_agreement(gap, 1) - 3, 1)
        for i in range(max(self.depth - 1, 1)):
            x = WeighingBlock(self.dtype, name=f"blocks_{i}")(x, left, precision)
            logits = 2 * Dense(2, jnp.float32, 0.01, name=f"logits_{i}")(x) + prior
            weights = nn.sigmoid(logits[..., :1])
            affine = least_squares(gap, precision * weights, jnp.array(AFFINE_STIFFNESS))
            left = gap - fields.polynomial_field(affine, patches)
        return fields.residual_token(affine, logits[..., 1], self.width)
