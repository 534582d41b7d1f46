"""Ridge regressions from tokens to the true motion: for readouts, and to probe a run as it trains.

The loss cannot say how well a token gives the motion, since it also falls while the model merely
learns to blur. Axes: M clips or rows, S transitions, D width, K components of motion.
"""

from collections.abc import Mapping

import numpy as np

from sdm_jax.scenes.targets import CAMERA

STRENGTHS = 10.0 ** np.arange(-5, 3)  # per row, for standardised tokens
FEWEST_CLIPS = 4  # to fit on
COMPONENTS = dict(camera=slice(len(CAMERA)), object=slice(len(CAMERA), None))


def affine_map(
    tokens: np.ndarray, targets: np.ndarray, validation: tuple[np.ndarray, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns float32 weights [D, K] and a bias [K] that map tokens [M, D] to targets [M, K].

    Each component gets the strength that does best on the tokens and targets of `validation`.
    """
    tokens = tokens.astype(np.float64)
    mean, scale, centre = tokens.mean(0), np.maximum(tokens.std(0), 1e-9), targets.mean(0)
    weights = _weights((tokens - mean) / scale, targets - centre) / scale[:, None]
    errors = np.square((validation[0] - mean) @ weights + centre - validation[1]).mean(axis=1)
    best = weights[errors.argmin(axis=0), :, np.arange(len(centre))].T
    return np.ascontiguousarray(best, np.float32), (centre - mean @ best).astype(np.float32)


def probe_errors(
    tokens: Mapping[str, np.ndarray], motion: np.ndarray, fitted: np.ndarray
) -> dict[str, float]:
    """Fits ridge regressions on some clips, and returns their errors on the others.

    Args:
        tokens: Each token's values [M, S, D], by its name.
        motion: The camera's and then the object's true motion, [M, S, K]. Clips with a NaN are left
            out.
        fitted: Whether each clip is one to fit on, bool [M].

    Returns:
        Standardised mean squared errors, where 1 is chance, named like "probe_camera_primary".
        There are none if too few clips are left, or a token is not finite.
    """
    known = np.isfinite(motion).all(axis=(1, 2))
    fit, test = np.flatnonzero(known & fitted), np.flatnonzero(known & ~fitted)
    is_finite = all(np.isfinite(x).all() for x in tokens.values())
    if len(fit) < FEWEST_CLIPS or not len(test) or not is_finite:
        return {}
    truth, split = _standardised(motion, fit), 3 * len(fit) // 4
    errors = {}
    for token, values in tokens.items():
        x = _standardised(values, fit)
        validated = _errors(x, truth, fit[:split], fit[split:])
        tested = _errors(x, truth, fit, test)
        for name, components in COMPONENTS.items():
            best = validated[:, components].mean(axis=1).argmin()
            errors[f"probe_{name}_{token}"] = float(tested[best, components].mean())
    return dict(sorted(errors.items()))


def _standardised(x: np.ndarray, fit: np.ndarray) -> np.ndarray:
    x = x.astype(np.float64)
    return (x - x[fit].mean(axis=(0, 1))) / np.maximum(x[fit].std(axis=(0, 1)), 1e-9)


def _errors(x: np.ndarray, y: np.ndarray, fit: np.ndarray, test: np.ndarray) -> np.ndarray:
    """Returns the mean squared error on the `test` clips, for each strength and component."""
    weights = _weights(np.concatenate(x[fit]), np.concatenate(y[fit]))
    return np.square(np.concatenate(x[test]) @ weights - np.concatenate(y[test])).mean(axis=1)


def _weights(inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """Returns the weights [strengths, D, K] from standardised rows [M, D] to centred [M, K]."""
    variances, axes = np.linalg.eigh(inputs.T @ inputs / len(inputs))
    covariances = axes.T @ inputs.T @ outputs / len(inputs)
    return axes @ (covariances / (variances + STRENGTHS[:, None])[..., None])
