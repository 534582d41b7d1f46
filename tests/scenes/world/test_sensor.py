import jax
import numpy as np
import pytest

from sdm_jax.scenes.world import raycast, sensor

PLAIN = sensor.Sensor(np.ones(1), defocus=0.3, noise=0, shutter=0, quality=97, grey=False)


@pytest.mark.parametrize(
    "flaw",
    [
        dict(gains=np.array([1.3])),
        dict(defocus=1.0),
        dict(shutter=0.25),
        dict(quality=45),
        dict(grey=True),
    ],
    ids=lambda flaw: next(iter(flaw)),
)
def test_each_flaw_is_that_of_pillow_and_scipy(monkeypatch, flaw):
    texture = raycast.dead_leaves(0, 1)[: raycast.SIDE**2, None].view(np.uint8)
    frame, slips = texture.reshape(raycast.SIDE, -1, 4)[:200:4, :200:4, :3], np.array([[30, 9]])

    def on_the_host(settings):
        monkeypatch.setattr(sensor, "draw_sensor", lambda *_: settings)
        return sensor.degrade(np.random.default_rng(0), frame[None], slips)[0].astype(int)

    settings = PLAIN._replace(**flaw)
    flaws = sensor.flaws_of(settings, slips, np.random.default_rng(0))
    found = jax.jit(sensor.degrade_on_device)(jax.tree.map(lambda x: x[0], flaws), frame)
    expected = on_the_host(settings)
    assert np.abs(found - expected).mean() < 0.5 * np.abs(on_the_host(PLAIN) - expected).mean()


def test_the_noise_has_its_size_and_differs_between_frames():
    settings = PLAIN._replace(gains=np.ones(2), noise=5, quality=100)
    flaws = sensor.flaws_of(settings, np.zeros((2, 2)), np.random.default_rng(0))
    grey = np.full((50, 50, 3), 100, np.uint8)
    degrade = jax.jit(sensor.degrade_on_device)
    a, b = (np.float32(degrade(jax.tree.map(lambda x, t=t: x[t], flaws), grey)) for t in range(2))
    assert (a.std(), (a - b).std()) == pytest.approx((5, 5 * 2**0.5), rel=0.07)
