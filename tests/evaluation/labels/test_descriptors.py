import numpy as np
import pytest

from sdm_jax.evaluation.labels.descriptors import by_backbone, by_tokens
from sdm_jax.video.reading import read_video
from tests.helpers import write_video
from tests.models import small_model


def test_descriptors_are_the_means_of_what_the_model_and_its_backbone_give(tmp_path):
    model, path = small_model(), write_video(tmp_path / "a.mkv", 10, seed=0)
    ((_, ours),), ((_, frozen),) = by_tokens(model, [path], None), by_backbone(model, [path], None)
    expected = [f(x).mean(0) for x in model.encode(path) for f in (np.positive, np.abs)]
    assert ours["both"] == pytest.approx(np.concatenate(expected), abs=1e-5)

    frames, _ = read_video(path, size=model.config.features.image_size)
    width = len(frozen["mean_diff"]) // 2
    means = model.backbone(frames).mean(axis=1)[:, -width:]
    change = np.r_[(means[-1] - means[0]) / 9, np.abs(np.diff(means, axis=0)).mean(0)]
    assert width == model.backbone.vit.width
    assert frozen["mean_diff"] == pytest.approx(change, abs=1e-5)
