import contextlib
import io
import itertools
from unittest import mock

import numpy as np
import pytest

from sdm_jax.errors import UserError, named_damage
from sdm_jax.performance import bench_sdm


def test_any_command_names_a_full_device(monkeypatch, refusal):
    for error in (ValueError("RESOURCE_EXHAUSTED: 9 B"), RuntimeError("CUDA out of memory. 9 B")):
        monkeypatch.setattr(bench_sdm, "measure", mock.Mock(side_effect=error))
        assert f"A device is out of memory ({error}). Stop" in refusal("bench", "--config=smoke")
    monkeypatch.setattr(bench_sdm, "measure", mock.Mock(side_effect=ValueError("a bug")))
    with pytest.raises(ValueError, match="^a bug$"):
        refusal("bench", "--config=smoke")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_any_wrong_bit_in_an_npz_is_named_or_harmless(save):
    save(whole := io.BytesIO(), x=np.arange(3))
    for at, bit in itertools.product(range(whole.tell()), (1, 8, 64)):
        data = bytearray(whole.getvalue())
        data[at] ^= bit
        with contextlib.suppress(UserError), named_damage(""), np.load(io.BytesIO(data)) as file:
            assert file["x"].tolist() == [0, 1, 2]
