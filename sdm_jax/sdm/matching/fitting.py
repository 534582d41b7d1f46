"""The extractors that go with matching. They are ours and not the paper's.

A token is the weighted least-squares fit of a field (see `fields.py`) to the patches' matches. The
model learns the weights: which matches are sound, and which of those belong to the camera or to the
object. Each block looks at the gap, which is the displacement that the previous fit left
unexplained, and weighs the matches again.

Axes are those of `model.py`, and: K basis functions, H hidden channels.
"""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from sdm_jax.layers.grid import (
    AFFINE,
    AFFINE_STIFFNESS,
    HIDDEN,
    RIDGE,
    TOLERANCE,
    UNIT,
    bending_stiffness,
    places,
    polynomial_counts,
    polynomials,
)
from sdm_jax.layers.transformer import Dense, Mlp
from sdm_jax.sdm.matching import fields
from sdm_jax.sdm.matching.matches import Matches


def least_squares(displacement: jax.Array, precision: jax.Array, stiffness: jax.Array) -> jax.Array:
    """Returns the polynomial coefficients [B, 2 K] that best explain the displacements.

    Args:
        displacement: Each patch's displacement, [B, N, 2].
        precision: The xx, xy and yy entries [B, N, 3] of the matrix that weighs each patch's error.
        stiffness: The penalty [K] on each squared coefficient.
    """
    clips, patches, _ = displacement.shape
    basis, count = polynomials(patches, len(stiffness)), len(stiffness)
    products = (basis[:, :, None] * basis[:, None]).reshape(patches, -1)
    xx, xy, yy = jnp.moveaxis(precision, -1, 0)
    right, down = jnp.moveaxis(displacement / UNIT, -1, 0)
    with jax.default_matmul_precision("highest"):
        a, b, c = (jnp.concatenate([xx, xy, yy]) @ products).reshape(3, clips, count, count)
        normal = jnp.block([[a, b], [b, c]]) + jnp.diag(jnp.tile(stiffness, 2))
        rhs = jnp.hstack([(xx * right + xy * down) @ basis, (xy * right + yy * down) @ basis])
    return jnp.linalg.solve(normal, rhs[..., None])[..., 0]


def _agreement(gap: jax.Array, scale: float) -> jax.Array:
    """Returns the log Cauchy weight [B, N, 1] of gaps [B, N, 2], at `scale` times TOLERANCE."""
    return -jnp.log1p(jnp.square(gap / (scale * TOLERANCE)).sum(axis=-1, keepdims=True))


def _precision(matches: Matches) -> jax.Array:
    """Returns how precise each match is along each direction, [B, N, 3]. This is not learned."""
    strength = matches.structure[..., :1] + matches.structure[..., 2:]
    shape = (matches.structure + 0.01 * strength * np.array([1, 0, 1])) / (strength + 0.05)
    return shape * (0.05 / (matches.error[..., None] + 0.05))


def _gap_cues(gap: jax.Array) -> jax.Array:
    """Encodes gaps [B, N, 2] as [B, N, 3], on a scale that is linear near 0, then logarithmic."""
    squared = jnp.square(gap / TOLERANCE).sum(axis=-1, keepdims=True)
    size = jnp.log1p(squared) / 4
    return jnp.concatenate([gap / TOLERANCE * jax.lax.rsqrt(1 + squared), size], axis=-1)


def _neighbours(x: jax.Array) -> list[jax.Array]:
    """Returns the values of x [B, N, any] to the left of, right of, above and below each patch."""
    side = math.isqrt(x.shape[1])
    grid = x.reshape(len(x), side, side, -1)
    padded = jnp.pad(grid, [(0, 0), (1, 1), (1, 1), (0, 0)], "edge")
    moved = [padded[:, 1:-1, :-2], padded[:, 1:-1, 2:], padded[:, :-2, 1:-1], padded[:, 2:, 1:-1]]
    return [y.reshape(x.shape) for y in moved]


def _match_cues(matches: Matches, gap: jax.Array) -> jax.Array:
    """Encodes each patch's position, its match's quality and how its neighbours' gaps differ.

    The result is [B, N, any]. It leaves out the displacement itself. Otherwise static-camera clips
    would teach that whatever stands still in the frame is the background, which is wrong when the
    camera follows an object.
    """
    place = jnp.broadcast_to(2 * places(gap.shape[1]) - 1, gap.shape)
    strength = matches.structure[..., 0] + matches.structure[..., 2]
    quality = [jnp.log(matches.error + 0.02) / 2 + 1, 2 * strength - 1, 2 * matches.cosine - 1]
    differences = [_gap_cues(other - gap) for other in _neighbours(gap)]
    return jnp.concatenate([2 * place, 3 * place**2 - 1, jnp.stack(quality, -1), *differences], -1)


def _motion_affinity(gap: jax.Array, trust: jax.Array) -> jax.Array:
    """Returns how alike each two patches move, [B, N, N].

    Each entry is weighted by the second patch's fraction of the total `trust` [B, N].
    """
    right, down = jnp.moveaxis(jax.lax.stop_gradient(gap) / (2 * TOLERANCE), -1, 0)
    distance = (right[:, :, None] - right[:, None]) ** 2 + (down[:, :, None] - down[:, None]) ** 2
    return (trust / (trust.sum(axis=1, keepdims=True) + 1e-3))[:, None] / (1 + distance) ** 2


class WeighingBlock(nn.Module):
    """Mixes each patch's state with its neighbours', those of patches that move alike, and all."""

    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array, gap: jax.Array, precision: jax.Array) -> jax.Array:
        """Updates states [B, N, H], given the last fit's gap [B, N, 2] and precision [B, N, 3]."""
        trust = precision[..., 0] + precision[..., 2]
        x += Mlp(HIDDEN, HIDDEN, self.dtype, name="gap")(_gap_cues(gap))
        y = nn.LayerNorm(name="norm")(x)
        near, alike, overall = jnp.split(y, [HIDDEN // 2, 3 * HIDDEN // 4], axis=-1)
        affinity = _motion_affinity(gap, trust)
        # An extra channel of ones makes the same product sum the affinities.
        group = affinity @ jnp.pad(alike, [(0, 0), (0, 0), (0, 1)], constant_values=1)
        size = group[..., -1:] + 1e-3
        overall = jnp.broadcast_to(overall.mean(axis=1, keepdims=True), overall.shape)
        near_mean = sum(_neighbours(near)) / 4
        alike_mean = group[..., :-1] / size
        context = jnp.concatenate([y, near_mean, alike_mean, jnp.log(size) / 2 + 1, overall], -1)
        return x + Mlp(2 * HIDDEN, HIDDEN, self.dtype, name="mlp")(context)


class FittingExtractor(nn.Module):
    """Fits a token to each transition in order. A subclass defines `fit` for one transition.

    Attributes:
        width: The width D of a token.
        depth: The number of weighing blocks. The residual fit has one fewer, but at least one.
        dtype: The type of the blocks' activations.
        unroll: The number of transitions in each iteration of the scan.
    """

    width: int
    depth: int
    dtype: DTypeLike
    unroll: int = 1

    def __call__(self, last: jax.Array, matches: Matches, gap: jax.Array) -> jax.Array:
        """Returns the tokens [B, S, D] of every transition.

        Args:
            last: The token [B, D] from before the first transition.
            matches: Each transition's matches, [B, S, N, ...].
            gap: The displacements [B, S, N, 2] that the tokens must explain.
        """
        return self.scan(last, matches, gap)

    def scan(self, last: jax.Array, matches: Matches, gap: jax.Array) -> jax.Array:
        """Runs `fit` on each transition in order, passing each token on to the next."""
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
        """Returns one transition's token [B, D], given the previous one and the gap [B, N, 2]."""
        raise NotImplementedError


class PrimaryFit(FittingExtractor):
    """Fits the primary token. It starts from a robust affine fit, and lets later fits bend more."""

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
                displacement, precision * weights, RIDGE + stiffer * bending_stiffness(count)
            )
        return token


class ResidualFit(FittingExtractor):
    """Fits the residual token, starting from the patches that the primary fit explained worst."""

    @nn.compact
    def fit(self, last: jax.Array, matches: Matches, gap: jax.Array) -> jax.Array:
        patches, precision = gap.shape[1], _precision(matches)
        was_masked = jnp.tanh(fields.mask_logits(last, patches) / 4)[..., None]
        change_cues = _gap_cues(gap - fields.residual_field(last, patches))
        cues = jnp.concatenate(
            [_match_cues(matches, gap), _gap_cues(gap), was_masked, change_cues], -1
        )
        x = Dense(HIDDEN, self.dtype, name="cues")(cues)
        unexplained = gap
        prior = jnp.minimum(-_agreement(gap, 1) - 3, 1)
        for i in range(max(self.depth - 1, 1)):
            x = WeighingBlock(self.dtype, name=f"blocks_{i}")(x, unexplained, precision)
            logits = 2 * Dense(2, jnp.float32, 0.01, name=f"logits_{i}")(x) + prior
            weights = nn.sigmoid(logits[..., :1])
            affine = least_squares(gap, precision * weights, jnp.array(AFFINE_STIFFNESS))
            unexplained = gap - fields.polynomial_field(affine, patches)
        return fields.residual_token(affine, logits[..., 1], self.width)
