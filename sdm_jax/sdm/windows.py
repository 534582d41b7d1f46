"""Decides where the recurrence restarts in a long video."""

import numbers

from sdm_jax.errors import UserError


def check_window(window: int) -> None:
    """Raises UserError unless the window is 0 or a whole number of 2 or more frames."""
    if not (isinstance(window, numbers.Integral) and (window == 0 or window >= 2)):
        raise UserError(f"The window is {window!r}. Give 2 or more frames, or 0 for no restarts.")


def restarts_at(frame: int, window: int) -> bool:
    """Returns whether the transition that ends at `frame` is the first of a window."""
    return (frame - 1) % (window - 1) == 0 if window else frame == 1
