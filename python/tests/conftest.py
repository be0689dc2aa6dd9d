import pytest
from support import Flaky, Postgres, required


@pytest.fixture(scope="session")
def flaky():
    """The misbehaving server, shared by all tests. Each scripts paths of its own."""
    with Flaky() as server:
        yield server


@pytest.fixture(scope="session")
def tls_flaky(tmp_path_factory):
    with Flaky(ca_file=tmp_path_factory.mktemp("tls") / "ca.pem") as server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    """The URL of the shared PostgreSQL server."""
    return required("DOGGEDLY_TEST_POSTGRES")


@pytest.fixture
def own_postgres():
    """A PostgreSQL server that the test may restart or stop."""
    with Postgres() as server:
        yield server


@pytest.fixture(autouse=True)
def no_proxy_from_the_environment(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
