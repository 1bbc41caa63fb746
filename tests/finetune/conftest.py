import pytest

from tests.t5s import make_t5


@pytest.fixture(scope="session")
def mt5(tmp_path_factory):
    return make_t5(tmp_path_factory.mktemp("mt5"))
