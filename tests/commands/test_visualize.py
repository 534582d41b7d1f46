import jax
import numpy as np
import pytest

import sdm_jax
from sdm_jax.commands import visualize
from sdm_jax.evaluation import views
from sdm_jax.main import main
from sdm_jax.reporting import maps
from tests.helpers import write_video
from tests.models import small_model


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    monkeypatch.setattr(visualize, "load", lambda _: small_model())
    video = write_video(tmp_path / "a.mkv", 9, seed=0)
    return ["visualize", "--model=m", f"--out={tmp_path / 'out'}", str(video)]


@pytest.mark.parametrize(("start", "pictures"), [(0, 8), (3.5, 1)])
def test_four_figures_and_a_video_are_written(arguments, tmp_path, start, pictures):
    other = write_video(tmp_path / "b.mkv", 1, seed=1)
    assert main([*arguments, f"--start={start}", str(other)]) == 0
    assert {x.stem for x in tmp_path.glob("out/*.png")} == set(views.CAPTIONS)
    assert len(sdm_jax.read_video(tmp_path / "out" / "stages.mp4")[0]) == pictures


def test_a_clip_past_the_end_or_the_limit_is_refused(arguments, refusal):
    assert "is too short" in refusal(*arguments, "--start=4")
    assert "Give 2 to 120" in refusal(*arguments, "--frames=500")


def test_the_figures_show_the_models_own_predictions(tmp_path):
    model = small_model()
    frames = sdm_jax.read_video(write_video(tmp_path / "a.mkv", 3, seed=0), size=32)[0]
    clip = views.explain(model, frames)

    def by_hand(sdm):
        tokens, once, twice = sdm(clip.features[None])
        later = jax.tree.map(lambda x: x[:, 1:], tokens)
        second = sdm.predict(sdm.fusion(sdm.head(twice[:, :1])), later).twice
        return sdm.head(jax.numpy.concatenate([once, twice])), sdm.head(second)[0, 0]

    both, second = jax.jit(lambda x: model.model.apply({"params": x}, method=by_hand))(model.params)
    np.testing.assert_allclose([clip.once, clip.twice], both, atol=1e-4)
    rolled = views.roll_out(model, clip.features[0], clip.tokens)
    np.testing.assert_allclose(rolled, [clip.twice[0], second], atol=1e-4)
    errors = views.stage_errors(clip._replace(twice=clip.features[1:]))
    assert errors[:2].min() > 1e-4 and errors[2].max() < 1e-6


def test_the_pca_is_one_for_all_maps_and_ignores_tokens_lengths():
    rng = np.random.default_rng(0)
    tokens = rng.normal(size=(5, 16, 12)) * np.arange(1, 13)
    unit = (tokens / np.linalg.norm(tokens, axis=-1, keepdims=True)).reshape(80, 12)
    left, strengths, _ = np.linalg.svd(unit - unit.mean(0), full_matrices=False)
    found = np.concatenate(maps.principal_components(tokens[:2], 7 * tokens[2:])).reshape(80, 3)
    np.testing.assert_allclose(np.abs(found), np.abs(left * strengths)[:, :3], atol=1e-8)
