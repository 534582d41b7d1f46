import dataclasses
from fractions import Fraction

import jax
import numpy as np
import pytest
from PIL import Image

from sdm_jax.data import mix, pipeline
from sdm_jax.labels import Label
from sdm_jax.scenes.synthetic.raycast import StreamedSynthetic, render_clip
from sdm_jax.scenes.synthetic.recipe import label_of
from sdm_jax.scenes.world import clips as world
from sdm_jax.scenes.world import raycast, sensor
from sdm_jax.scenes.world.clips import StreamedWorld
from sdm_jax.scr4tch import synthetic as scr4tch_scenes
from sdm_jax.training import sharding
from tests.helpers import own_videos, prepared, write_videos

SHAPE = dict(length=3, size=32, fps=2.0, seed=0, validation_clips=8)
SYNTHETIC, WORLD = StreamedSynthetic(**SHAPE), StreamedWorld(**SHAPE)


@pytest.fixture(autouse=True)
def _few_textures_and_no_noise(monkeypatch):
    monkeypatch.setattr(raycast, "GENERATED", 4)
    world._textures.cache_clear()
    draw = sensor.draw_sensor  # The two sensors draw other noise, and JPEG would magnify that.
    monkeypatch.setattr(sensor, "draw_sensor", lambda *x: draw(*x)._replace(noise=0, quality=100))


def rendered(source, split, indices, times=(0, 1, 2)):
    scenes = [source.draw(split, i, np.array(times)) for i in indices]
    return np.asarray(source.render(split, scenes, jax.devices()[0]), int)


def test_a_ray_cast_scene_is_the_stored_one():
    stored = [render_clip("validation", i, 3, 32, 2.0).frames for i in (0, 3)]
    assert np.abs(rendered(SYNTHETIC, "validation", (0, 3)) - stored).max() <= 1


def test_a_natural_scene_is_the_stored_one_but_for_its_noise():
    stored = np.array([world.render_clip("validation", i, 3, 32).frames for i in (1, 3)])
    found = rendered(WORLD, "validation", (1, 3))
    assert np.abs(found - stored).mean() < 0.3 * np.abs(found[:, ::-1] - stored).mean()


def test_scr4tchs_scenes_are_its_stored_ones_at_the_chosen_times():
    shape, times = SHAPE | dict(length=5), [0, 2, 4]
    found = rendered(scr4tch_scenes.StreamedScenes(**shape), "train", (0, 1), times)
    stored = [scr4tch_scenes.render_clip("train", i, 5, 32).frames[times] for i in (0, 1)]
    assert np.abs(found - stored).max() <= 1
    found = rendered(scr4tch_scenes.StreamedNatural(**shape), "train", (1, 3), times)
    stored = np.array([scr4tch_scenes.render_natural("train", i, 5, 32).frames for i in (1, 3)])
    assert np.abs(found - stored[:, times]).mean() < 0.3 * np.abs(found - stored[:, 4::-2]).mean()


def test_photographs_give_half_of_the_textures(tmp_path):
    Image.new("RGB", (40, 30), (255, 0, 0)).save(tmp_path / "red.png")
    source = dataclasses.replace(WORLD, photos=(tmp_path / "red.png",), photos_digest="red")
    red = (source.textures("train").reshape(-1, raycast.TEXELS) == 0xFF0000FF).all(axis=1)
    used = [source.draw("train", i, np.arange(3))[2].texture for i in range(20)]
    assert 0.35 < red[np.array(used)].mean() < 0.65 and source.digest != WORLD.digest


def test_no_scene_comes_twice_or_in_another_seed_and_each_has_its_slots_label():
    def scenes(seed):
        source = dataclasses.replace(SYNTHETIC, seed=seed)
        streams = mix.make_streams({source: Fraction(1)}, (1, 2, 3), 3)
        sampler = mix.Sampler(streams, 5, 3, seed)
        steps = [*range(20), *range(2**31 - 20, 2**31)]
        windows = [sampler.window(step, slot) for step in steps for slot in range(5)]
        windows += [x for s in streams for x in mix.held_out_windows(s, 3, 100) if not seed]
        assert all(label_of(*source.locate(x.video)) == x.stream.label for x in windows)
        return [source.locate(x.video) for x in windows]

    found = scenes(0) + scenes(1) + scenes(2**32 - 1)
    assert len(set(found)) == len(found) == 3 * 200 + 8
    assert sorted(i for split, i in found if split == "validation") == list(range(8))


@pytest.mark.parametrize("in_processes", [False, True])
def test_scenes_and_stored_clips_share_a_batch_on_any_devices(tmp_path, monkeypatch, in_processes):
    write_videos(tmp_path / "videos", [5, 6, 7])
    table = prepared(own_videos(tmp_path) | {"data.feed": "frames"})[1].table("videos")
    shares = {SYNTHETIC: Fraction(1, 2), table: Fraction(1, 2)}
    sampler = mix.Sampler(mix.make_streams(shares, (2, 1, 1), 3), 4, 3, seed=0)
    monkeypatch.setattr(pipeline, "is_cpu", lambda device: not in_processes)
    monkeypatch.setattr(pipeline, "MANY_CLIPS", 8)
    mesh = sharding.make_mesh(1, 4, among=jax.devices()[: 1 + in_processes])
    steps = range(7, 9)
    batches = pipeline.stream_batches(sampler.window, steps, (4, 3), sharding.by_clip(mesh), 1)
    for step, batch in zip(steps, batches, strict=True):
        for slot, (frames, label) in enumerate(zip(*jax.device_get(batch), strict=True)):
            stream, video, start, _ = sampler.window(step, slot)
            if stream.table is table:
                expected = table.read(video)[0][start : start + 3]
            else:
                expected = render_clip(*SYNTHETIC.locate(video), 3, 32, 2.0).frames
            assert np.abs(frames - expected.astype(int)).max() <= 1 and label == stream.label
    assert set(sampler.labels) == set(Label)
