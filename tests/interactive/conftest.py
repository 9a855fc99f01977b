import pytest

from lab.layout import ALPHA, BETA, H1, POOL, TOWER
from tests.support import here_and_on


@pytest.fixture(params=here_and_on(ALPHA, BETA, H1, TOWER, POOL))
def site(request, laptop):
    return laptop if request.param == "local" else laptop.add(request.param)
