from types import SimpleNamespace

import numpy as np

from sdm_jax.sdm.trained import Motion
from sdm_jax.tagging import shots
from sdm_jax.video.bars import pictures_of
from tests.helpers import write_frames
from tests.video.test_bars import PAN, captioned
from tests.video.test_cuts import two_shots


def read(video, size):
    """Returns the frames that a model is given, and whether each transition changed anything."""
    seen = []

    def transitions(items):
        for key, frame, _ in items:
            seen.append(frame)
            yield key, Motion(*[np.array([(frame != seen[-2:][0]).any()])] * 2), None

    features, options = SimpleNamespace(fps=2, image_size=size), SimpleNamespace(matching=True)
    config = SimpleNamespace(features=features, model=options)
    model = SimpleNamespace(config=config, transitions=transitions)
    (found,) = shots.read_videos(model, [shots.Video(video)])
    return seen, found.arrays["primary"].ravel().tolist()


def test_a_held_frame_has_all_its_tokens_without_the_models_work(tmp_path):
    frames = two_shots(4, 0, step=0.01)
    video = write_frames(tmp_path / "a.mkv", [frames[0]] * 40 + frames + frames[-1:] * 30, 2)
    seen, changed = read(video, 32)
    assert len(seen) == 2 * 16 + 4
    assert changed == [0] * 40 + [1] * 3 + [0] * 30


def test_the_commands_hide_captions_as_encode_does(tmp_path):
    frames = captioned(PAN[:3, :, :120])
    seen, _ = read(write_frames(tmp_path / "a.mkv", frames, 2), 120)
    np.testing.assert_array_equal(seen, list(pictures_of(frames, 120)))
    assert (seen[-1] != frames[-1]).any()
