"""Measures how fast the loop runs, and how long it waits for data."""

import time
from collections.abc import Generator
from typing import Any

import jax

from sdm_jax.training.tracing import DATA_WAIT


class Meter:
    """Times the steps since the last `reset`, which follows each logged row."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self.reset()

    def reset(self) -> None:
        self._start, self._steps, self._waited = time.perf_counter(), 0, 0.0

    def wait_for(self, batches: Generator[Any]) -> Any:
        """Returns the next batch, and counts the time that it took to arrive."""
        asked = time.perf_counter()
        with jax.profiler.TraceAnnotation(DATA_WAIT):
            batch = next(batches)
        self._waited += time.perf_counter() - asked
        self._steps += 1
        return batch

    def read(self) -> dict[str, float]:
        """Returns the clips per second, and the seconds per step that were spent waiting."""
        rate = self._steps * self._batch_size / (time.perf_counter() - self._start)
        return dict(clips_per_s=rate, data_wait=self._waited / self._steps)
