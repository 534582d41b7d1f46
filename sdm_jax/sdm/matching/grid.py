"""The constants and tables of matching and warping, which JAX and the PyTorch export share.

Axes: N patches of a square grid, K functions of a place. It needs only NumPy.
"""

import itertools
import math

import numpy as np

# Of matching.
DISTANCE_PENALTY = 0.5  # lowers a cosine by this times the squared distance between two patches
CONTRAST_FLOOR = 0.02  # in standard deviations of brightness; fainter windows count as blank
DAMPING = 0.01  # keeps a step from sliding along an edge
COARSE_WINDOW, FINE_WINDOW = 6, 8  # sides, in samples of the halved and of the whole brightness map

# Of the fields that tokens stand for.
UNIT = 1 / 16  # the displacement that a token's 1 stands for
LOGIT_UNIT = 4  # and the logit of a mask
AFFINE = 3  # the first polynomials: 1, x and y
COEFFICIENTS = 72  # that a token is turned into, unless it is such coefficients already

# Of the extractors that fit them.
HIDDEN = 32
TOLERANCE = 0.004  # in frames: the gap between two displacements at which they start to differ
RIDGE = 1e-3  # makes the token of blank frames 0
AFFINE_STIFFNESS = (0.02, 0.3, 0.3)  # of the residual fit, which may have only a patch or two
EARLY_POLYNOMIALS = (6, 15)  # The fits before the last have degree 2, and then degree 4.


def places(patches: int) -> np.ndarray:
    """[N, 2]: the patches' centres, from 0 to 1."""
    side = math.isqrt(patches)
    return ((np.indices((side, side))[::-1].reshape(2, -1).T + 0.5) / side).astype(np.float32)


def neighbourhood(patches: int) -> np.ndarray:
    """[5, N]: each patch, and those left, right, above and below. Past an edge, the patch again."""
    side = math.isqrt(patches)
    index = np.pad(np.arange(patches).reshape(side, side), 1, "edge")
    offsets = [(1, 1), (1, 0), (1, 2), (0, 1), (2, 1)]
    return np.stack([index[i : i + side, j : j + side].ravel() for i, j in offsets])


def degrees(count: int) -> np.ndarray:
    """[K, 2]: pairs of a degree along x and one along y, by rising sum."""
    pairs = ((total - i, i) for total in itertools.count() for i in range(total + 1))
    return np.array(list(itertools.islice(pairs, count)))


def polynomials(patches: int, count: int) -> np.ndarray:
    """[N, K]: products of two Legendre polynomials, each with a mean square of 1 over the frame."""
    pairs = degrees(count)
    values = np.polynomial.legendre.legvander(2 * places(patches) - 1, pairs.max())
    products = values[:, 0, pairs[:, 0]] * values[:, 1, pairs[:, 1]]
    return (products * np.sqrt(2 * pairs + 1).prod(axis=1)).astype(np.float32)


def cosines(patches: int, count: int) -> np.ndarray:
    """[N, K]: the basis of the discrete cosine transform, scaled as the polynomials are."""
    pairs = degrees(count)
    waves = np.cos(np.pi * places(patches)[:, None] * pairs) * np.where(pairs, np.sqrt(2), 1)
    return waves.prod(axis=-1).astype(np.float32)


def polynomial_counts(width: int, depth: int) -> list[int]:
    """How many polynomials each of the primary extractor's blocks fits."""
    first, second = EARLY_POLYNOMIALS
    return [min(count, width // 2) for count in [*[first] * depth, second, width][-depth:]]


def bending(count: int) -> np.ndarray:
    """[K]: a stiffness that leaves affine motion free, and grows with a polynomial's degree."""
    return 0.003 * np.maximum(degrees(count).sum(axis=1) - 1, 0).astype(np.float32) ** 2
