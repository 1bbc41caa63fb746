import jax
import pytest

from langdims_jax.cli.main import run
from tests.helpers import ENGLISH
from tests.scale.jobs import Jobs


@pytest.fixture(scope="session", autouse=True)
def four_devices():
    if jax.device_count() != 4:
        pytest.skip("needs four devices")


@pytest.fixture
def one_copy():
    """Lifts the other tests' limit."""


@pytest.fixture(scope="session")
def jobs(tiny_folder, bert, mt5, corpus, wals, control, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    control.save(folder / "control")
    (folder / "prompts.txt").write_text("\n".join(text[:12] for text in ENGLISH), "utf-8")
    return Jobs(folder, tiny_folder, bert, mt5, corpus, wals)


@pytest.fixture(scope="session")
def on_one_device(jobs, tmp_path_factory):
    out = tmp_path_factory.mktemp("one")
    assert [run(command) for command in jobs.commands(out, "1x1").values()] == [0] * 6
    return out
