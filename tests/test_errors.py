from unittest import mock

import pytest

from sdm_jax.performance import bench_sdm


def test_any_command_names_a_full_device(monkeypatch, refusal):
    for error in (ValueError("RESOURCE_EXHAUSTED: 9 B"), RuntimeError("CUDA out of memory. 9 B")):
        monkeypatch.setattr(bench_sdm, "measure", mock.Mock(side_effect=error))
        assert f"A device is out of memory ({error}). Stop" in refusal("bench", "--config=smoke")
    monkeypatch.setattr(bench_sdm, "measure", mock.Mock(side_effect=ValueError("a bug")))
    with pytest.raises(ValueError, match="^a bug$"):
        refusal("bench", "--config=smoke")
