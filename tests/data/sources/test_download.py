import numpy as np
import pytest

from sdm_jax.data.sources.download import Footage, numbered_images
from sdm_jax.errors import UserError
from sdm_jax.video.reading import read_video
from tests.downloads import save, texture


def test_frames_are_those_of_any_image_folder(tmp_path):
    for n in range(3, 15):
        save(tmp_path / f"{n}.png", texture(str(n), 12, 20))
    frames = list(Footage(numbered_images(tmp_path), 4.7).frames(2.0, 8))
    np.testing.assert_array_equal(frames, read_video(tmp_path, 2.0, 8, source_fps=4.7)[0])


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("cover.jpg", "no frame number of its own"),
        ("00001.png", "no frame number of its own"),
        ("20240101.jpg", "over 3600 s after"),
    ],
)
def test_a_stray_image_is_refused(tmp_path, name, said):
    for file in ("00001.jpg", name):
        save(tmp_path / file, texture(file, 8, 8))
    with pytest.raises(UserError, match=f"{name}: .*{said}"):
        Footage(numbered_images(tmp_path), 24).pick(2.0)
