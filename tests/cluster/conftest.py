import pytest

from tests.cluster.network import Network, why_no_namespaces


@pytest.fixture(scope="session")
def namespaces():
    if problem := why_no_namespaces():
        pytest.skip(problem)


@pytest.fixture
def network(namespaces, tmp_path):
    """Gives a function that makes this many hosts."""
    made = []

    def make(count):
        made.append(Network(tmp_path, count))
        return made[0]

    yield make
    for one in made:
        one.close()
