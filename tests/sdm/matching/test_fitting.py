import numpy as np

from sdm_jax.layers.grid import UNIT, polynomials
from sdm_jax.sdm.matching.fitting import least_squares


def test_the_fit_is_numpys_weighted_ridge_regression():
    rng = np.random.default_rng(0)
    displacement, roots = rng.normal(0, 0.05, (25, 2)), rng.normal(size=(25, 2, 2))
    stiffness, precision = rng.uniform(0.1, 1, 6), roots.swapaxes(1, 2) @ roots
    design = roots @ np.array([np.kron(np.eye(2), row) for row in polynomials(25, 6)])
    rows = np.vstack([design.reshape(50, 12), np.diag(np.tile(stiffness, 2) ** 0.5)])
    wanted = np.pad((roots @ displacement[..., None]).ravel() / UNIT, (0, 12))
    found = least_squares(displacement[None], precision[None, :, [0, 0, 1], [0, 1, 1]], stiffness)
    np.testing.assert_allclose(found[0], np.linalg.lstsq(rows, wanted)[0], atol=1e-5)
