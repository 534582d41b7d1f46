"""Several videos at once: `encode_batch`, the Dataset and its collate function."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from tests.helpers import write_video
from tests.models import exported, in_pytorch, small_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return in_pytorch(exported(small_model(), tmp_path_factory.mktemp("export")))


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """Videos of 7, 2, 1, 5 and 7 frames."""
    path, rng = tmp_path_factory.mktemp("videos") / "a.mkv", np.random.default_rng(0)
    shapes = [(2, 40, 24, 3), (1, 32, 32, 3), (5, 20, 50, 3)]
    arrays = [rng.integers(0, 256, shape, np.uint8) for shape in shapes]
    return [write_video(path, 7, seed=0), *arrays, str(path)]


@pytest.mark.parametrize(
    ("options", "batch_size"), [({}, 8), (dict(window=3), 2), (dict(source_fps=4), 1)]
)
def test_a_batch_gives_what_each_clip_gives_alone(model, clips, options, batch_size):
    in_torch = model.encode_batch(clips, batch_size=batch_size, **options)
    in_jax = small_model().encode_batch(clips, **options)
    for clip, *found in zip(clips, in_torch, in_jax, strict=True):
        expected = np.array(small_model().encode(clip, **options))
        for motion in found:
            np.testing.assert_allclose(np.array(motion), expected, atol=1e-4, strict=True)
    assert model.encode_batch([]) == small_model().encode_batch([]) == []


def test_the_bad_clip_is_named(model, clips):
    mistakes = [
        (clips[0], "are one video"),
        (clips[1], "are one video"),
        ([clips[1], "absent.mp4"], "Clip 1: absent.mp4"),
        ([clips[1] / 255], "Clip 0: The frames are float64"),
        ([clips[1], None], "Clip 1: is None"),
    ]
    for given, said in mistakes:
        for read in (model.encode_batch, small_model().encode_batch):
            with pytest.raises(ValueError, match=said):
                read(given)
        with pytest.raises(ValueError, match=said):
            list(model.dataset(given))
    with pytest.raises(ValueError, match="5 videos and 2 labels"):
        model.dataset(clips, [0, 1])
    with pytest.raises(ValueError, match="batch_size is 0"):
        model.encode_batch(clips, batch_size=0)


def test_padding_changes_neither_tokens_nor_loss(model, clips):
    dataset = model.dataset(clips[:4], labels=[3, 1, 4, 1], max_frames=6)
    (batch,) = DataLoader(dataset, batch_size=4, collate_fn=model.collate)
    assert batch.clips.shape == (4, 6, 32, 32, 3) and batch.labels.tolist() == [3, 1, 4, 1]
    assert batch.mask.sum(dim=1).tolist() == [5, 1, 0, 4]
    out, losses = model(batch.clips), []
    for i, frames in enumerate(batch.unpadded()):
        assert torch.equal(frames, model.preprocess(clips[i])[:6])
        alone = model.encode(frames).residual
        torch.testing.assert_close(out.residual[i, batch.mask[i]], alone, atol=1e-4, rtol=0)
        losses.append(model.loss(model(frames[None])).item() if len(alone) else 0)
    assert model.loss(out, mask=batch.mask).item() == pytest.approx(np.mean(losses), rel=1e-4)
    single = model.collate([model.dataset(clips)[2]])
    assert single.clips.shape[1] == 2 and not single.mask.any() and single.labels is None
