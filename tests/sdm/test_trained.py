import itertools
import shutil

import jax
import numpy as np
import pytest

import sdm_jax
from sdm_jax.data.store import Store
from sdm_jax.errors import UserError
from sdm_jax.main import main
from sdm_jax.video import images
from tests.helpers import flags, own_videos, write_videos


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run whose store, videos and work directory are no longer where they were."""
    folder = tmp_path_factory.mktemp("run") / "before"
    write_videos(folder / "videos", [17, 5, 5, 5])
    overrides = own_videos(folder) | {"steps": 2, "features.projection": 24, "model.joint": True}
    assert main(["--config=smoke", f"--workdir={folder / 'work'}", *flags(overrides)]) == 0
    return folder.rename(folder.with_name("after"))


@pytest.fixture(scope="module")
def model(run):
    return sdm_jax.load(run / "work")


@pytest.fixture(scope="module")
def frames(run):
    return sdm_jax.read_video(run / "videos" / "00.mkv", size=32)[0]


def test_frames_give_the_tokens_that_their_stored_features_do(run, model, frames):
    tokens = jax.jit(lambda f: model.model.apply({"params": model.params}, f[None]).tokens)
    motion = np.array(model.encode(frames))
    assert motion.shape == (2, 16, 32) and model.step == 2
    exact = tokens(model.projection(model.backbone(frames)))
    np.testing.assert_allclose(motion, np.concatenate(exact), atol=1e-4)
    codes, scales = Store.open(run / "data" / "features").table("videos").read(0)
    np.testing.assert_allclose(motion, np.concatenate(tokens(codes * scales[:, None])), atol=0.03)


@pytest.mark.parametrize("count", [1, 2, 8, 9, 15])
def test_later_frames_change_no_token(model, frames, count):
    whole = np.array(model.encode(frames))
    np.testing.assert_allclose(model.encode(frames[:count]), whole[:, : count - 1], atol=1e-6)


def test_an_array_is_picked_from_at_its_source_rate(model, frames):
    expected = model.encode(frames[::3])
    np.testing.assert_array_equal(model.encode(frames, source_fps=6), expected)
    assert len(list(model.stream(iter(frames), source_fps=6))) == len(expected.primary) == 5
    with pytest.raises(UserError, match="source_fps is 0"):
        model.encode(frames, source_fps=0)


def test_frames_of_any_size_are_resized(model, frames):
    wide = frames[:3].repeat(3, axis=2)
    np.testing.assert_array_equal(model.encode(wide), model.encode(images.resize(wide, 32)))


@pytest.mark.parametrize("spoil", [lambda x: x / 255, lambda x: x[0], lambda x: x[:0]])
def test_other_arrays_are_refused(model, frames, spoil):
    with pytest.raises(UserError, match="Give uint8 RGB"):
        model.encode(spoil(frames))


@pytest.mark.parametrize(
    ("lost", "said"),
    [
        ("run.json", "has no run.json"),
        ("backbone.safetensors", "backbone file is missing"),
        ("projection.safetensors", "projection is missing"),
        ("checkpoints", "has no checkpoint"),
        ("checkpoints/2/params", "cannot be restored"),
    ],
)
def test_a_missing_part_is_named(run, tmp_path, lost, said):
    copy = shutil.copytree(run / "work", tmp_path / "work")
    (copy / lost).rename(tmp_path / "lost")
    with pytest.raises(UserError, match=said):
        sdm_jax.load(copy)


def test_a_stream_gives_the_tokens_of_one_pass_and_reads_little_ahead(model, frames):
    source = iter(np.tile(frames, (4, 1, 1, 1)))
    rows = list(itertools.islice(model.stream(source), 3))
    np.testing.assert_array_equal(np.stack(rows, axis=1), np.array(model.encode(frames))[:, :3])
    assert len(list(source)) == 4 * 17 - 16 - 7  # Seven more frames decide on bars.


@pytest.mark.parametrize("window", [2, 4, 8, 30])
def test_each_window_is_encoded_as_a_clip_of_its_own(model, frames, window):
    clips = [model.encode(frames[t : t + window]) for t in range(0, 16, window - 1)]
    np.testing.assert_allclose(model.encode(frames, window), np.hstack(clips), atol=1e-5)


def test_videos_that_share_batches_do_not_mix_and_compile_once(model, frames):
    videos = dict(a=frames[:3], b=frames[3:4], c=frames[4:15], d=frames[15:])
    found = list(model.stream_many(videos.items()))
    assert "".join(key for key, _ in found) == "aa" + "c" * 10 + "d"
    alone = np.hstack([model.encode(video) for video in videos.values()])
    np.testing.assert_allclose(np.stack([x for _, x in found], axis=1), alone, atol=1e-5)
    assert model._advance._cache_size() == 1
