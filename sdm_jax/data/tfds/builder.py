"""Prepares the ray-cast clips as a TFDS dataset, with MOVi's names and conventions."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image

from sdm_jax.files import named_errors
from sdm_jax.labels import Label
from sdm_jax.scenes.folders import Clips
from sdm_jax.scenes.kubric.output import camera_to_kubric
from sdm_jax.scenes.synthetic import recipe


def export(splits: Sequence[Clips], data_dir: Path) -> Path:
    """Writes rendered clips as a TFDS dataset. A dataset that is already there is kept.

    Args:
        splits: The clips of each split. A split with no clips is left out.
        data_dir: The TFDS data directory to write under.

    Returns:
        The dataset's own folder, under `data_dir`.
    """
    with named_errors(data_dir, "config.data.tfds.export"):
        builder = SdmSynthetic([clips for clips in splits if clips.count], data_dir)
        download = tfds.download.DownloadConfig(try_download_gcs=False)
        builder.download_and_prepare(download_config=download)
    return Path(builder.data_dir)


class SdmSynthetic(tfds.core.GeneratorBasedBuilder):
    """Ray-cast clips with their true camera and object motion."""

    # The major version is that of these features, and the minor version is that of the scenes.
    VERSION = tfds.core.Version(f"1.{recipe.VERSION}.0")

    def __init__(self, splits: Sequence[Clips], data_dir: Path) -> None:
        self.splits = splits
        counts = (f"{clips.split}{clips.count}" for clips in splits)
        config = tfds.core.BuilderConfig("_".join([splits[0].folder.parent.name, *counts]))
        super().__init__(data_dir=data_dir, config=config, file_format="array_record")

    def _info(self) -> tfds.core.DatasetInfo:
        frames, size, features = self.splits[0].frames, self.splits[0].size, tfds.features

        def pictures(channels: int) -> tfds.features.Sequence:
            return features.Sequence(features.Image(shape=(size, size, channels)), length=frames)

        track = dict(
            positions=features.Tensor(shape=(frames, 3), dtype=np.float32),
            quaternions=features.Tensor(shape=(frames, 4), dtype=np.float32),
        )
        layout = dict(
            video=pictures(3),
            segmentations=pictures(1),
            depth=features.Tensor(shape=(frames, size, size), dtype=np.float16, encoding="bytes"),
            camera=dict(track, field_of_view=np.float32),
            instances=features.Sequence(track),
            label=features.ClassLabel(names=[label.name.lower() for label in Label]),
            metadata=dict(video_name=features.Text(), frame_rate=np.float32),
        )
        return tfds.core.DatasetInfo(
            builder=self, description=self.__doc__, features=features.FeaturesDict(layout)
        )

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Any]:
        return {clips.split: self._generate_examples(clips) for clips in self.splits}

    def _generate_examples(self, clips: Clips) -> Iterator[tuple[int, dict[str, Any]]]:
        for index in range(clips.count):
            clip = clips.read(index)
            # The object never rotates, so its own axes may as well be the world's.
            quaternions = np.tile([1.0, 0.0, 0.0, 0.0], (clips.frames, 1))
            body = _as_float32(dict(positions=clip.object_positions, quaternions=quaternions))
            example = dict(
                video=[_png(frame) for frame in clip.frames],
                segmentations=[_png(mask.astype(np.uint8)) for mask in clip.mask],
                depth=clip.depth.astype(np.float16),
                camera=dict(
                    _as_float32(camera_to_kubric(clip.camera_to_world)),
                    field_of_view=2 * np.arctan(0.5 / recipe.FOCAL_LENGTH),
                ),
                instances=[] if clip.label == Label.STATIC_SCENE else [body],
                label=int(clip.label),
                metadata=dict(video_name=f"{index:07d}", frame_rate=clips.fps),
            )
            yield index, example


def _as_float32(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: array.astype(np.float32) for name, array in arrays.items()}


def _png(pixels: np.ndarray) -> io.BytesIO:
    """Encodes an image as PNG. Given the array itself, TFDS would encode it with TensorFlow."""
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "png")
    file.seek(0)
    return file
