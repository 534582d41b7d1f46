"""Turns a device's lack of memory into one message with advice."""

import contextlib
from collections.abc import Iterator

from sdm_jax.errors import UserError, gist

ANY_COMMAND = "Stop other programs that use it, or choose a smaller batch, model or image size."


@contextlib.contextmanager
def named_exhaustion(advice: str = ANY_COMMAND) -> Iterator[None]:
    """JAX reports it as a RuntimeError or, from a compiled call, as a plain ValueError."""
    try:
        yield
    except UserError:  # One may quote TensorStore, which has the same status for a full disk.
        raise
    except (RuntimeError, ValueError) as error:
        if not any(x in str(error) for x in ("RESOURCE_EXHAUSTED", "CUDA out of memory")):
            raise
        raise UserError(f"A device is out of memory ({gist(error)}). {advice}") from error
