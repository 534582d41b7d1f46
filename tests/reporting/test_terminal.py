import threading

from sdm_jax.reporting import terminal
from tests.helpers import wait_until


def test_a_stage_repeats_its_name_until_it_ends(monkeypatch):
    said, threads = [], set(threading.enumerate())
    monkeypatch.setattr(terminal, "EVERY", 0.001)
    monkeypatch.setattr(terminal.log, "info", lambda text, *values: said.append(text % values))
    with terminal.stage("Compiling"):
        wait_until(lambda: len(said) > 2)
    assert said[0] == "Compiling" and said[2].endswith("s so far)")
    assert set(threading.enumerate()) <= threads
