"""Programs written against the first release still import what they use.

api.json lists that release's modules. For those that users call, it also lists each public class,
method and function, with the names of its fields or parameters.
"""

import importlib
import inspect
import json
import operator
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

from sdm_jax import _released

API = json.loads(Path(__file__).with_name("api.json").read_text())


@pytest.mark.parametrize("path", API)
def test_a_released_module_imports_with_its_names_and_parameters(path):
    if path == "sdm_jax.data.kubric.worker":  # a script for Blender's own Python
        assert importlib.util.find_spec(path)
        return
    module = importlib.import_module(path)
    for name, parameters in API[path].items():
        found = operator.attrgetter(name)(module)
        if parameters:
            now = inspect.signature(found).parameters
            assert [x for x in now if x in parameters] == parameters, name


def test_every_old_name_is_its_successor():
    for old, new in _released.MOVED.items():
        if not old.endswith("*"):
            assert pkgutil.resolve_name(f"sdm_jax.{old}") is pkgutil.resolve_name(f"sdm_jax.{new}")


def test_each_form_of_import_works_in_a_new_process_and_a_typo_does_not():
    program = """
import sdm_jax.model.rope
from sdm_jax import labels
from sdm_jax.errors import gist
from sdm_jax.model import matmul
print(sdm_jax.model.rope.__name__, matmul.__name__, labels.Label(0).name, sdm_jax.windows.__name__)
import sdm_jax.model.ropes
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (
        run.stdout == "sdm_jax.layers.rope sdm_jax.layers.matmul STATIC_SCENE sdm_jax.sdm.windows\n"
    )
    assert "No module named 'sdm_jax.model.ropes'" in run.stderr
