import pytest

from ranks import Processes


@pytest.fixture(scope="session")
def processes(tmp_path_factory):
    pytest.importorskip("torch")
    pool = Processes(tmp_path_factory.mktemp("ranks") / "store")
    yield pool
    pool.close()
