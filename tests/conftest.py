import atexit
import gc
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

from sdm_jax.config.process import XLA_FLAGS
from sdm_jax.main import main
from tests.startup import sitecustomize

ROOT = Path(__file__).parents[1]

_own = re.findall(r"\S+ynn_fusion_type\S+", os.getenv("XLA_FLAGS", ""))  # The package sets this.
_one_part = "--xla_cpu_parallel_codegen_split_count=1"

# Set in the environment, so that the commands that tests start get them too. Compiling takes most
# of the tests' time, so it is made cheap, and done once for all processes and later runs.
SETTINGS = dict(
    JAX_PLATFORMS="cpu",
    XLA_FLAGS=" ".join([*_own, *XLA_FLAGS["fast_compile"], _one_part]),
    JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
    # Python's stack would slow lowering, and part the cache's keys wherever scopes are in them.
    JAX_TRACEBACK_IN_LOCATIONS_LIMIT="0",
    # The compiler spends a sixth of its time in malloc, unless glibc keeps more small blocks.
    GLIBC_TUNABLES="glibc.malloc.tcache_count=4000",
    # Each worker has one core, and a library's idle threads would spin on the other's.
    OMP_NUM_THREADS="1",
    OPENBLAS_NUM_THREADS="1",
)
os.environ.update(SETTINGS)
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(ROOT / ".jax_cache"))
_paths = [str(Path(sitecustomize.__file__).parent), str(ROOT), os.getenv("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))

import filelock  # noqa: E402
import jax  # noqa: E402
import pytest  # noqa: E402

from sdm_jax.config import compile_cache  # noqa: E402
from tests import reuse  # noqa: E402

jax.config.update("jax_num_cpu_devices", 4)
compile_cache.keep()
reuse.install()


_lines = (ROOT / "tests" / "slow.txt").read_text().splitlines()
_listed = [line.split() for line in _lines if not line.startswith("#")]
SLOW = [ROOT / "tests" / name for name, *_ in _listed]
LEFT_OUT = {ROOT / "tests" / name for name, *quick in _listed if not quick}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out most of tests/slow.txt")


def pytest_ignore_collect(collection_path, config):
    return True if config.getoption("quick") and collection_path in LEFT_OUT else None


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: SLOW.index(item.path) if item.path in SLOW else len(SLOW))


def pytest_sessionfinish():
    """pytest, JAX and Python would spend many seconds on freeing memory before they exit."""
    gc.freeze()
    atexit.unregister(jax._src.api.clean_up)


def pytest_runtest_teardown():
    """A command adds its config's XLA flags to the environment, and they are in the cache's key."""
    os.environ["XLA_FLAGS"] = SETTINGS["XLA_FLAGS"]


@pytest.fixture(scope="session", autouse=True)
def _xla_has_read_its_flags():
    """XLA reads them once. Otherwise the first test's config would set them for all the others."""
    jax.jit(lambda x: x + 1)(0)


@pytest.fixture(scope="session")
def samples():
    """A folder of real files that cannot be redistributed with the project."""
    folder = Path(__file__).parents[2] / "shared" / "samples"
    if not folder.is_dir():
        pytest.skip("the real sample files are absent")
    return folder


@pytest.fixture
def smoke_run(tmp_path, tmp_path_factory):
    """A copy of a finished run of the smoke config and its data. One worker trains it, once."""

    def run_in(folder):
        work, root = folder / "work", folder / "data"
        arguments = ["--config=smoke", f"--workdir={work}", f"--config.data.root={root}"]
        return SimpleNamespace(work=work, root=root, arguments=arguments)

    base = tmp_path_factory.getbasetemp()
    original = (base.parent if os.getenv("PYTEST_XDIST_WORKER") else base) / "smoke"
    with filelock.FileLock(original.with_suffix(".lock")):
        if not (original / "work" / "checkpoints" / "12").exists():
            assert main(run_in(original).arguments) == 0
    return run_in(shutil.copytree(original, tmp_path / "smoke"))


@pytest.fixture
def refusal(capsys):
    """Runs a command that must fail as a user's mistake does, and returns its one message."""

    def run(*arguments):
        capsys.readouterr()
        assert main([str(x) for x in arguments]) == 2
        _, message = re.split("^error: ", capsys.readouterr().err, flags=re.MULTILINE)
        return message

    return run
