import jax
import numpy as np
import pytest

from sdm_jax.layers import rope


@pytest.mark.parametrize("platform", ["cpu", "default"])
@pytest.mark.parametrize("patches", [1, 6])
def test_each_devices_form_multiplies_by_a_complex_phase(monkeypatch, platform, patches):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda x, **forms: forms[platform](x))
    rng = np.random.default_rng(0)
    x, angles = rng.standard_normal((2, 6, 3, 8), np.float32), rng.uniform(-4, 4, (patches, 4))

    def turned(angles):
        z = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * angles[:, None])
        return np.concatenate([z.real, z.imag], axis=-1)

    found, pull = jax.vjp(lambda x: rope.rotate(x, angles), x)
    np.testing.assert_allclose([found, *pull(x)], [turned(angles), turned(-angles)], atol=1e-5)
