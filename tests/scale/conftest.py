import jax
import pytest

from langdims_jax.cli.main import run


@pytest.fixture(scope="session", autouse=True)
def four_devices():
    if jax.device_count() != 4:
        pytest.skip("needs four devices")


@pytest.fixture
def one_copy():
    """Lifts the other tests' limit."""


@pytest.fixture(scope="session")
def on_one_device(jobs, tmp_path_factory):
    out = tmp_path_factory.mktemp("one")
    assert [run(command) for command in jobs.commands(out, "1x1").values()] == [1] + [0] * 5
    return out
