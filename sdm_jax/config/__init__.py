"""Loads and checks configs, and finds the model that each one names."""

from sdm_jax.config.loading import (
    SHIPPED,
    add_later_keys,
    check,
    flatten,
    load_config,
    overridden_keys,
    split_overrides,
)

__all__ = [
    "SHIPPED",
    "add_later_keys",
    "check",
    "flatten",
    "load_config",
    "overridden_keys",
    "split_overrides",
]
