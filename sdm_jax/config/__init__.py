"""Loads and checks configs, and finds the model that each one names."""

from sdm_jax.config.loading import SHIPPED, add_later_keys, check, chosen_keys, flatten, load_config

__all__ = ["SHIPPED", "add_later_keys", "check", "chosen_keys", "flatten", "load_config"]
