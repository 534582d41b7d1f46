"""Reads prepared TensorFlow Datasets folders, and prepares our own, without TensorFlow."""

import importlib.util

from sdm_jax.errors import UserError

for _module in ("tensorflow_datasets", "array_record", "google_crc32c", "importlib_resources"):
    if importlib.util.find_spec(_module) is None:
        raise UserError(
            f"config.data.tfds: needs {_module}, which is not installed. Run "
            "`pip install '.[tfds]'` in the project's folder."
        )
