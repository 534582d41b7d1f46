import importlib.metadata
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import pytest
from packaging.requirements import Requirement

from sdm_jax.config import load_config, process

ROOT = Path(__file__).parents[2]
# The metadata of each Linux wheel on PyPI requires nvidia-cudnn and nvidia-nccl for this CUDA.
TORCH_CUDA = {"2.10.0": "12", "2.11.0": "13", "2.13.0": "13", "2.16.0": "13"}


def cuda_of(extra):
    """From the plugin that JAX's own metadata requires."""
    (wanted,) = Requirement(*extra).extras
    needs = map(Requirement, importlib.metadata.requires("jax"))
    names = " ".join(x.name for x in needs if x.marker and x.marker.evaluate(dict(extra=wanted)))
    return re.search(r"jax-cuda(\d+)-plugin", names)[1]


def test_the_cuda_and_torch_extras_bring_the_same_cuda():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    (torch,) = (x for x in map(Requirement, extras["torch"]) if x.name == "torch")
    pinned = re.search("^torch==(.*)", (ROOT / "requirements-dev.txt").read_text(), re.M)[1]
    versions = [pinned, *torch.specifier.filter(TORCH_CUDA)]
    assert {TORCH_CUDA[x] for x in versions} == {cuda_of(extras["cuda"])}
    assert cuda_of(extras["cuda12"]) == "12"


@pytest.mark.parametrize(
    ("installed", "warned"),
    [(["cudnn-cu12", "cudnn-cu13"], 1), (["nccl-cu12", "nccl-cu13"], 1), (["cudnn-cu13"], 0)],
)
def test_two_cudas_in_one_environment_are_named(tmp_path, monkeypatch, installed, warned):
    for name in installed:
        (folder := tmp_path / f"nvidia_{name.replace('-', '_')}-1.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: nvidia-{name}\nVersion: 1\n")
    config = load_config("smoke")
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    monkeypatch.setattr(process, "log", log := mock.Mock())
    process.set_up(config)
    names = tuple(f"nvidia-{x}" for x in installed)
    assert [call.args[1:] for call in log.warning.call_args_list] == [names] * warned


def test_a_program_that_imports_the_package_gets_right_sums():
    """Without the package's flag, jaxlib 0.10.2 is off by more than 1."""
    program = """if True:
        import sdm_jax, jax, numpy as np
        def products(x, split):
            q, k, _ = (y.reshape(1, 5, 12, 64) for y in split(x, 3, axis=-1))
            return (q[:, :, None] * k[:, None]).sum(axis=-1, keepdims=True)
        x = np.random.default_rng(0).normal(size=(1, 5, 2304)).astype(np.float32)
        found = jax.jit(products, static_argnums=1)(x, jax.numpy.split)
        np.testing.assert_allclose(found, products(x, np.split), atol=1e-4)
    """
    subprocess.run([sys.executable, "-c", program], env=os.environ | dict(XLA_FLAGS=""), check=True)
