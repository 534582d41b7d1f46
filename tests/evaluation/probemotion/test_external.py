import numpy as np
import pytest

from sdm_jax.errors import UserError
from sdm_jax.evaluation.probemotion.descriptors import ClipKey, list_clips, read_external

CLIPS = [ClipKey("s", "a b", 3), ClipKey("s", "é", 6)]
IDS = ["s/a b@3", "s/é@6"]


def test_a_clips_times_end_at_its_last_frame():
    assert list_clips(CLIPS, 3, 2.0)[1] == dict(id=IDS[1], source="s", video="é", times=[2, 2.5, 3])


@pytest.mark.parametrize(
    ("arrays", "said"),
    [
        (dict(ids=IDS[:1], descriptors=[[1]]), "no finite descriptor for 1 clips, such as s/é@6"),
        (dict(ids=IDS, descriptors=[[np.nan], [1]]), "such as s/a b@3"),
        (dict(ids=IDS, descriptors=[1, 2]), r"has descriptors \(2,\) for 2 ids"),
        (dict(ids=IDS), "cannot be read"),
        (dict(ids=np.array(IDS, object), descriptors=[[1], [2]]), "cannot be read"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(tmp_path, arrays, said):
    (tmp_path / "model").mkdir()
    np.savez(tmp_path / "model" / "task.npz", **arrays)
    with pytest.raises(UserError, match=f"task.npz: .*{said}"):
        list(read_external(tmp_path, "task", CLIPS))
