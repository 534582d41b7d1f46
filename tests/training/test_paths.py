import pytest

from sdm_jax.errors import UserError
from sdm_jax.files import as_path
from sdm_jax.training.checkpoints import Checkpoints, check_for_checkpoints


@pytest.mark.parametrize("config", ["smoke", "scr4tch_smoke"])
@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("a\\b", "a backslash"),
        ("a**b/run", '"**"'),
        ("logs:", 'a name that ends in "gs:"'),
        ("a.__lock", 'a name that ends in ".__lock"'),
        ("caf\udce9", "bytes that are not UTF-8"),
    ],
)
def test_a_misread_path_is_refused_before_any_work(tmp_path, refusal, config, name, said):
    options = [f"--config={config}", f"--config.data.root={tmp_path}", "--workdir", tmp_path / name]
    assert f": has {said}, and Orbax cannot" in refusal(*options)
    assert not list(tmp_path.iterdir())


def test_the_current_folder_and_links_count_also_for_reading(tmp_path, refusal, monkeypatch):
    (odd := tmp_path / "a\\b").mkdir()
    (tmp_path / "link").symlink_to(odd)
    with pytest.raises(UserError, match="has a backslash"):
        Checkpoints(tmp_path / "link")
    monkeypatch.chdir(odd)
    assert "has a backslash" in refusal("--config=smoke")
    assert not list(odd.iterdir())


@pytest.mark.parametrize(
    "path",
    ["/hf/run", *(f"gs://bucket/{x}" for x in ["a#1", "a?", "a*", "a[1]", "a\tb", "a/../b"])],
)
def test_a_path_that_would_be_read_as_another_url_is_refused(path):
    with pytest.raises(UserError, match="Orbax cannot"):
        check_for_checkpoints(as_path(path))
