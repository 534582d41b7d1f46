"""When the recurrence starts afresh in a long video."""

import numbers

from sdm_jax.errors import UserError


def check_window(window: int) -> None:
    if not (isinstance(window, numbers.Integral) and (window == 0 or window >= 2)):
        raise UserError(f"The window is {window!r}. Give 2 or more frames, or 0 for no restarts.")


def restarts_at(frame: int, window: int) -> bool:
    """Whether the transition that ends at `frame` is the first of a window."""
    return (frame - 1) % (window - 1) == 0 if window else frame == 1
