"""The constants and tables of matching and warping, which JAX and the PyTorch export share.

This module needs only NumPy.

Axes: N patches of a square grid, K basis functions.
"""

import itertools
import math

import numpy as np

# These constants control matching.
DISTANCE_PENALTY = 0.5  # Two patches' cosine is lowered by this times their squared distance.
CONTRAST_FLOOR = 0.02  # A window is blank below this contrast, in brightness standard deviations.
DAMPING = 0.01  # This keeps a Lucas-Kanade step from sliding along an edge.
COARSE_WINDOW = 6  # The coarse window's side is this many samples of the halved brightness map.
FINE_WINDOW = 8  # The fine window's side is this many samples of the full brightness map.

# These constants define the fields that tokens stand for.
UNIT = 1 / 16  # A coefficient of 1 stands for this displacement.
LOGIT_UNIT = 4  # A mask's coefficient of 1 stands for this logit.
AFFINE = 3  # Affine motion uses the first three polynomials: 1, x and y.
COEFFICIENTS = 72  # Without matching, a token is projected to this many coefficients.

# These constants control the extractors that fit the fields.
HIDDEN = 32  # Each patch's state has this many channels.
TOLERANCE = 0.004  # Displacements start to count as different at this fraction of the frame.
RIDGE = 1e-3  # This penalty makes the token of blank frames 0.
# The residual fit needs these penalties, because it may rest on only a patch or two.
AFFINE_STIFFNESS = (0.02, 0.3, 0.3)
EARLY_POLYNOMIALS = (6, 15)  # The fits before the last have degree 2, and then degree 4.

LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601's weights of red, green and blue
LUMA_MEAN, LUMA_STD = 0.45, 0.225  # They standardise a brightness that runs from 0 to 1.


def places(patches: int) -> np.ndarray:
    """Returns the (x, y) centres [N, 2] of the patches, from 0 to 1."""
    side = math.isqrt(patches)
    columns_and_rows = np.indices((side, side))[::-1].reshape(2, -1).T
    return ((columns_and_rows + 0.5) / side).astype(np.float32)


def neighbourhood(patches: int) -> np.ndarray:
    """Returns the indices [5, N] of each patch and of those left, right, above and below it.

    A neighbour that would lie past the edge is the patch itself.
    """
    side = math.isqrt(patches)
    index = np.pad(np.arange(patches).reshape(side, side), 1, "edge")
    offsets = [(1, 1), (1, 0), (1, 2), (0, 1), (2, 1)]
    return np.stack([index[i : i + side, j : j + side].ravel() for i, j in offsets])


def degrees(count: int) -> np.ndarray:
    """Returns the first K pairs [K, 2] of a degree in x and a degree in y, ordered by their sum."""
    pairs = ((total - i, i) for total in itertools.count() for i in range(total + 1))
    return np.array(list(itertools.islice(pairs, count)))


def polynomials(patches: int, count: int) -> np.ndarray:
    """Returns a basis [N, K] of products of two Legendre polynomials, one in x and one in y.

    Each product has a mean square of 1 over the frame.
    """
    pairs = degrees(count)
    values = np.polynomial.legendre.legvander(2 * places(patches) - 1, pairs.max())
    products = values[:, 0, pairs[:, 0]] * values[:, 1, pairs[:, 1]]
    return (products * np.sqrt(2 * pairs + 1).prod(axis=1)).astype(np.float32)


def cosines(patches: int, count: int) -> np.ndarray:
    """Returns the basis [N, K] of the discrete cosine transform, scaled as `polynomials` is."""
    pairs = degrees(count)
    waves = np.cos(np.pi * places(patches)[:, None] * pairs) * np.where(pairs, np.sqrt(2), 1)
    return waves.prod(axis=-1).astype(np.float32)


def polynomial_counts(width: int, depth: int) -> list[int]:
    """Returns how many polynomials each of the primary extractor's blocks fits."""
    first, second = EARLY_POLYNOMIALS
    counts = [first] * depth + [second, width]
    return [min(count, width // 2) for count in counts[-depth:]]


def bending_stiffness(count: int) -> np.ndarray:
    """Returns each polynomial's stiffness [K], which is 0 if it is affine and grows with degree."""
    return 0.003 * np.maximum(degrees(count).sum(axis=1) - 1, 0).astype(np.float32) ** 2
