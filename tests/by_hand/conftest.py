import pytest

from tests.data.web import Files, serving


@pytest.fixture
def web():
    with serving(Files, files={}) as server:
        yield server
