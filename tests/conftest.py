import dataclasses
import gc
import json
import os

import jax
import numpy as np
import pytest

import langdims_jax as ld
from langdims_jax.cli.main import run
from langdims_jax.hardware import step_sizes
from langdims_jax.runtime import kv_cache, replicas
from langdims_jax.runtime.scheduler import Scheduler
from langdims_jax.steering import methods
from tests import few_shapes
from tests.helpers import Oracle, make_checkpoint
from tests.scale.jobs import jobs  # noqa: F401
from tests.studies import bert, corpus, wals  # noqa: F401
from tests.t5s import make_t5

jax.config.update("jax_num_cpu_devices", 4)
# Compiling takes most of the tests' time. The processes that they start inherit this.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
)
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers fill the cores already
# Without bytecode, each process that a test starts would compile JAX's source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
gc.set_threshold(100_000)  # with PyTorch and JAX loaded, each collection is slow


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """The workers of one run share it, so that each program is compiled once."""
    own = tmp_path_factory.getbasetemp()
    root = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    os.environ["LANGDIMS_CACHE"] = str(root / "cache")


@pytest.fixture(autouse=True)
def one_copy(monkeypatch):
    """Every copy of a model compiles anew, so only the tests of scale share prompts out."""
    monkeypatch.setattr(replicas, "_FEWEST_ROWS", 10**6)


@pytest.fixture(autouse=True)
def no_method_stays_registered():
    yield
    methods.REGISTERED.clear()
    methods.get_method.cache_clear()


@pytest.fixture(scope="session", autouse=True)
def dirty_cache():
    """A CPU's cache starts with whatever its memory held, so reading too far must show."""
    clear = kv_cache._clear_scratch

    def soil(context, stored):
        np.asarray(stored)[:4096].view(np.uint8)[:] = 255  # NaN
        clear(context, stored)

    kv_cache._clear_scratch = soil


@pytest.fixture
def use_sizes(monkeypatch):
    """Gives the models that are loaded next the step sizes of some backend, with changes."""

    def use(backend=None, **changes):
        sizes = few_shapes.REAL.get(backend) or step_sizes.step_sizes_for(jax.numpy.float32)
        for name in ("CPU", "ACCELERATOR"):
            monkeypatch.setattr(step_sizes, name, dataclasses.replace(sizes, **changes))

    return use


@pytest.fixture
def limit_cache(monkeypatch):
    """Leaves a model room for so many tokens, and returns the list of seats that get pre-empted."""

    def limit(model, slots):
        runner, preempted, preempt = model.runner, [], Scheduler._preempt
        room = slots * sum(runner.slot_bytes)
        monkeypatch.setattr(runner, "_room", lambda: room)
        monkeypatch.setattr(Scheduler, "_preempt", lambda *x: preempted.append(preempt(*x)))
        return preempted

    return limit


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    return ld.load_model(tiny_folder, dtype="float32", mesh=1)


@pytest.fixture(scope="session")
def mt5(tmp_path_factory):
    return make_t5(tmp_path_factory.mktemp("mt5"))


@pytest.fixture(scope="session")
def oracle(tiny_folder):
    return Oracle(tiny_folder)


@pytest.fixture(scope="session")
def control(tiny):
    return ld.find_control(tiny, "sample", ["fr", "ja"], ld.Recipe(layer=2, alpha=1.5, k=16))


@pytest.fixture
def cli(capsys):
    """Runs a command that must finish, and returns its JSON result."""

    def succeed(*arguments):
        capsys.readouterr()
        status = run([*arguments, "--json"])
        captured = capsys.readouterr()
        assert status != 2, captured.err
        result = json.loads(captured.out)
        assert status == bool(result.get("failed"))  # no control works on a random model
        return result

    return succeed


@pytest.fixture
def refused(capsys):
    """Runs a command that must exit with 2, and returns its one message."""

    def fail(*arguments):
        capsys.readouterr()
        assert run(arguments) == 2
        captured = capsys.readouterr()
        assert not captured.out
        return captured.err.strip().splitlines()[-1]

    return fail
