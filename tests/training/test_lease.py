from pathlib import Path

import pytest
from gcsfs.retry import HttpError

from sdm_jax.errors import UserError
from sdm_jax.training import lease
from tests.helpers import wait_until


def test_a_live_holder_is_respected_and_a_dead_one_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.3)
    path = tmp_path / "lock"
    path.write_bytes(b"left by a killed run")
    with lease.lease(path):
        with pytest.raises(BlockingIOError), lease.lease(path):
            pass
        assert path.exists()
    assert not path.exists()


@pytest.mark.parametrize("method", ["read_bytes", "write_bytes", "unlink"])
def test_a_lease_outlives_a_failed_request(tmp_path, monkeypatch, method):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.02)
    path, real, failures = tmp_path / "lock", getattr(Path, method), [503]

    def failing(*arguments, **options):
        if failures:
            raise HttpError(dict(code=failures.pop(), message="Service Unavailable"))
        return real(*arguments, **options)

    with lease.lease(path):
        monkeypatch.setattr(Path, method, failing)
        wait_until(lambda: method == "unlink" or not failures, seconds=30)
        seen = set()
        wait_until(lambda: seen.add(path.read_text("latin-1")) or len(seen) > 3, seconds=30)
    assert not failures


@pytest.mark.parametrize("other", [b"another run", None])
def test_a_lease_that_was_taken_over_is_neither_renewed_nor_deleted(tmp_path, monkeypatch, other):
    """With None, the other run has ended since."""
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.02)
    path = tmp_path / "lock"
    with pytest.raises(UserError, match="lost its lease"), lease.lease(path):
        lease.confirm(tmp_path)
        (holder,) = lease._holders
        with holder._mutex:  # The holder is paused between two renewals.
            path.write_bytes(other) if other else path.unlink()
        wait_until(lambda: holder.lost, seconds=30)
    assert [x.read_bytes() for x in tmp_path.iterdir()] == [other] * bool(other)
