import numpy as np

from sdm_jax.data.batch import quantise


def test_every_channel_keeps_its_own_precision():
    rng = np.random.default_rng(0)
    features = (rng.normal(size=(3, 16, 8)) * 10.0 ** np.arange(-4, 4)).astype(np.float32)
    features[1, :, 2] = 0
    codes, scales = quantise(features)
    error = np.abs(codes * scales[:, None] - features)
    assert codes.dtype == np.int8
    assert (error <= np.abs(features).max(axis=1, keepdims=True) / 253).all()
