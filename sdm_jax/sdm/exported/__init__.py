"""The format of an export, and how JAX reads one. `sdm_jax.export` writes them."""
