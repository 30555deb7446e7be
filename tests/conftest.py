"""Settings shared by all tests and by the processes that they start."""

import os
import pathlib
import shutil

import pytest

ROOT = pathlib.Path(__file__).parent.parent

os.environ["NO_GCE_CHECK"] = "true"
# Compiling is most of the suite's time, and many tests compile the same programs.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(ROOT / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
os.environ.setdefault("RPB_CACHE_DIR", str(ROOT / ".jax_cache" / "features"))
# Or JAX would take most of a GPU's memory, and leave none to the processes that tests start.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# PyTorch's threads spin while they wait, which stalls tests that run side by side.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def data_file(tmp_path_factory):
    from tests import helpers

    return helpers.save_npz(
        tmp_path_factory.mktemp("data") / "blobs.npz", *helpers.blobs_with_test()
    )


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, data_file):
    """A run directory that no test may change."""
    from tests import helpers

    workdir = tmp_path_factory.mktemp("finished") / "run"
    assert (
        helpers.rpb("train", f"--workdir={workdir}", f"--dataset={data_file}", *helpers.QUICK_FLAGS)
        == 0
    )
    return workdir


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "copy")


@pytest.fixture(scope="session")
def loans():
    """Makes a table with every kind of column."""
    from tests.loans import make_loans

    return make_loans


@pytest.fixture(scope="session")
def aimed(tmp_path_factory):
    """The directory of a hold-out on that table, with both aims. No test may change it."""
    from tests.loans import train_with_aims

    return train_with_aims(tmp_path_factory.mktemp("aimed"))


@pytest.fixture
def compilations():
    """The names of the programs that JAX has compiled since the test began."""
    import jax

    names = []

    def listen(event, seconds, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)
