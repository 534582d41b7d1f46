"""Reads the dtype and the device that a user asks for, in each of their usual spellings."""

from typing import Any

import torch

from sdm_jax.errors import UserError, first_line

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def chosen_dtype(dtype: torch.dtype | str | None) -> torch.dtype:
    """Returns a floating-point dtype, given it or its name. None and "auto" mean float32."""
    if dtype in (None, "auto"):
        return torch.float32
    found = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if found not in DTYPES:
        raise UserError(f"dtype is {dtype!r}. Give one of {', '.join(map(str, DTYPES))}.")
    return found


def chosen_device(device: Any) -> torch.device:
    """Returns a device that works, given it, its name, its index or a `device_map` of one device.

    None means the CPU, and "auto" means the accelerator if there is one.
    """
    if isinstance(device, dict):
        if len(set(device.values())) != 1:
            raise UserError(f"device_map is {device}. The model is not split, so give one device.")
        device = next(iter(device.values()))
    if device == "auto":
        device = torch.accelerator.current_accelerator(check_available=True)
    try:
        return torch.empty(0, device="cpu" if device is None else device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:  # It varies by backend.
        raise UserError(
            f"The device {device!r} cannot be used ({first_line(error)}). Give one that this "
            'machine has, or "auto".'
        ) from error
