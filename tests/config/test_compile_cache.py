import errno
import os
from unittest import mock

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from sdm_jax.commands import training, videos
from sdm_jax.config import compile_cache
from sdm_jax.main import main

OPTIONS = ("jax_compilation_cache_dir", "jax_persistent_cache_enable_xla_caches")


@pytest.fixture(autouse=True)
def _as_in_a_new_process(tmp_path, monkeypatch):
    before = {name: getattr(jax.config, name) for name in OPTIONS}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    jax.config.update("jax_compilation_cache_dir", None)
    compilation_cache.reset_cache()
    yield
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def compiled(scope="old"):
    def double(x):
        with jax.named_scope(scope):
            return 2 * x

    return jax.jit(double).lower(1.0).compile()


def test_a_command_without_a_config_keeps_its_programs_in_the_users_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(videos, "tag", lambda **_: compiled() and 0)
    assert main(["tag", "a.mp4", "--out=tags"]) == 0
    assert [x.name[:10] for x in (tmp_path / "sdm_jax").iterdir()] == ["jit_double"]


@pytest.mark.parametrize("given", ["", "/my/cache"])
def test_jaxs_own_setting_is_honoured(tmp_path, given):
    jax.config.update("jax_compilation_cache_dir", given)
    compile_cache.keep()
    assert jax.config.jax_compilation_cache_dir == given and not list(tmp_path.iterdir())


def test_there_is_no_cache_if_the_folder_cannot_be_made(tmp_path):
    (tmp_path / "sdm_jax").touch()
    compile_cache.keep()
    assert jax.config.jax_compilation_cache_dir is None


def test_the_users_folder_keeps_only_the_entries_used_last(tmp_path, monkeypatch):
    monkeypatch.setattr(compile_cache, "MAX_BYTES", 25)
    (folder := tmp_path / "sdm_jax").mkdir()
    for used, name in enumerate(["mine.txt", "b-cache", "killed.partial", "c-cache", "a-cache"]):
        (folder / name).write_bytes(bytes(10))
        os.utime(folder / name, (used, 0))
    compile_cache.keep()
    assert {x.name for x in folder.iterdir()} == {"mine.txt", "a-cache", "c-cache"}


def test_several_hosts_share_a_cache_in_the_work_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "train", lambda **_: 0)
    assert main(["train", "--config=smoke", f"--workdir={tmp_path}/run", "--cluster"]) == 0
    assert jax.config.jax_compilation_cache_dir == f"{tmp_path}/run/compiled"


def test_a_failed_write_leaves_nothing_and_a_damaged_entry_is_replaced(tmp_path):
    compile_cache.keep(tmp_path)
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "")):
        compiled()
    assert not list(tmp_path.iterdir())
    compiled()
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:50])
    with pytest.warns(UserWarning, match="Error reading"):
        assert float(compiled()(3.0)) == 6
    assert list(tmp_path.iterdir()) == [entry] and entry.stat().st_size > 50


def test_a_program_that_is_profiled_has_no_stale_scopes():
    compile_cache.keep()
    assert "/old/" in compiled("old").as_text() and "/old/" in compiled("new").as_text()
    with compile_cache.current_scopes(True):
        assert "/new/" in compiled("new").as_text()
    assert "/old/" in compiled("newer").as_text()
