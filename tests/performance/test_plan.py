import pytest

from sdm_jax.config import load_config
from sdm_jax.performance import plan


def test_the_default_rate_falls_with_a_models_work():
    rates = [plan.default_rate(x) for x in (1e6, 280e9, 520e9, 30e12)]
    assert rates == [2_000, 1_000, 540, 9.3]


def stages(overrides, disk=7e9):
    config = load_config("sdm", {"data.feed": "features"} | overrides)
    return plan.stages(config, (46e9, 280e9), (2.4e6, 2.5e6), 800, 8, disk, cores=100)


@pytest.mark.parametrize(
    ("disk", "hours", "limit"), [(7e9, 12.19, "disks"), (1e11, 1.111, "devices")]
)
def test_the_papers_run_on_eight_devices(disk, hours, limit):
    found, frames = stages({}, disk), 180_512 * 10 + 2 * (193_690 * 4 + 7_000 * 69)
    assert found["render"]["hours"] == pytest.approx(200_512 * 93 / 3600 / 100)
    assert found["extract"]["hours"] == pytest.approx(frames * max(2.5e6 / disk, 2e-4) / 3600)
    assert found["train"] == dict(hours=pytest.approx(hours, rel=1e-3), limited_by=limit, bytes=0)
    assert found["probe"]["bytes"] == (20_000 * 10 + 2_048 * 7) * 2.5e6


def test_rendering_grows_with_the_pixels_and_probing_from_frames_with_the_backbone():
    usual, large = stages({})["render"], stages({"features.image_size": 448})["render"]
    assert (large["hours"], large["bytes"]) == (4 * usual["hours"], 4 * usual["bytes"])
    extra = stages({"data.feed": "frames"})["probe"]["hours"] - stages({})["probe"]["hours"]
    assert extra == pytest.approx((193_690 + 20_000 + 2_048) * 7 * 46e9 / 280e12 / 3600)


def test_streamed_scenes_are_neither_stored_nor_read():
    found = stages({"data.feed": "frames", "data.mix": "world,synthetic"}, disk=1)
    assert found.keys() == {"train", "probe"} and found["train"]["limited_by"] == "devices"
