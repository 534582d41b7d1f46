"""Python runs this at the start of every process that a test starts. conftest.py imports it too.

It imports nothing heavy, because some tests check which libraries a program loads.
"""

import contextlib
import gc
import importlib.machinery
import os
import sys
import threading

CACHE_MODULE = "jax._src.lru_cache"


def put_atomically(cache, key, value):
    """Writes an entry of the compile cache whole or not at all.

    JAX writes in place and never repairs an entry. Another worker could read half of one, and a
    process that is killed or has a limit on file size would leave half of one for good.
    """
    partial = cache.path / f"{os.getpid()}-{threading.get_ident()}.partial"
    with contextlib.suppress(OSError):
        try:
            partial.write_bytes(value)
            partial.replace(cache.path / f"{key}-cache")
        finally:
            partial.unlink(missing_ok=True)


class AtomicCacheLoader(importlib.machinery.SourceFileLoader):
    """Gives JAX's cache `put_atomically` when JAX is imported."""

    @classmethod
    def find_spec(cls, name, path, target=None):
        if name != CACHE_MODULE:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec:
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module):
        super().exec_module(module)
        module.LRUCache.put = put_atomically


sys.meta_path.insert(0, AtomicCacheLoader)
# Importing and tracing make millions of objects that live on, which Python would scan many times.
gc.set_threshold(50_000, 20, 100)
