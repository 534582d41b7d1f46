import socket
import sys

import numpy as np
import pytest
import tensorflow_datasets as tfds

from sdm_jax.config import load_config
from sdm_jax.data.sources import registry
from sdm_jax.data.tfds.reading import Dataset
from sdm_jax.main import main
from tests.helpers import flags


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The dataset's folder, the clips that it was made from, and any attempts to connect."""
    root, attempts = tmp_path_factory.mktemp("export"), []
    overrides = {"data.root": str(root), "data.tfds.export": str(root / "tfds")}
    overrides |= {"data.synthetic.clips": 4, "data.synthetic.validation_clips": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", lambda *call, **_: attempts.append(call))
        patch.setattr(socket.socket, "connect", lambda *call: attempts.append(call))
        assert main(["render", "--config=smoke", *flags(overrides)]) == 0
        (source,) = registry.training_sources(load_config("smoke", overrides))
        yield (
            root / "tfds/sdm_synthetic/32px_4frames_2fps_train4_validation1/1.1.0",
            source,
            attempts,
        )


def test_tfds_reads_it_back_offline_and_without_tensorflow(exported):
    folder, source, attempts = exported
    examples = list(tfds.builder_from_directory(folder).as_data_source(split="train"))
    assert len(examples) == 4
    for example in examples:
        clip = source.splits[0].read(int(example["metadata"]["video_name"]))
        np.testing.assert_array_equal(example["video"], clip.frames)
        np.testing.assert_array_equal(np.array(example["segmentations"])[..., 0], clip.mask)
        np.testing.assert_array_equal(example["depth"], clip.depth)
        assert example["label"] == clip.label
    assert not attempts
    assert "tensorflow" not in sys.modules


def test_as_a_source_it_is_the_clips_that_it_was_made_from(exported):
    folder, source, _ = exported
    config = load_config("smoke", {"data.mix": "tfds", "data.tfds.folder": str(folder)})
    found = sorted(registry.training_sources(config)[0].videos(), key=lambda video: video.name)
    for ours, read in zip(source.videos(), found, strict=True):
        assert (read.name, read.label, read.held_out) == (ours.name, ours.label, ours.held_out)
        np.testing.assert_array_equal(list(read.frames(2.0, 32)), list(ours.frames(2.0, 32)))


def test_poses_come_back_in_opencv_axes(exported):
    folder, source, _ = exported
    dataset = Dataset.open(folder)
    (shard,) = (shard for shard in dataset.shards if shard.split == "train")
    for read in dataset.records(shard):
        example = dataset.parse(read(), "here")
        clip, motion = source.splits[0].read(int(example.name)), example.motion
        np.testing.assert_allclose(motion.camera_to_world, clip.camera_to_world, atol=1e-5)
        positions = [clip.object_positions] if clip.mask.any() else np.empty((0, 4, 3))
        np.testing.assert_allclose(motion.object_positions, positions, atol=1e-5)


def test_one_process_exports(tmp_path, refusal):
    options = flags({"data.root": tmp_path, "data.tfds.export": tmp_path})
    assert "without --workers" in refusal("render", "--config=smoke", "--workers=2", *options)
