import pytest

from tests.support.interpreters import PLATFORMS, interpreted


@pytest.fixture(params=PLATFORMS)
def platform(request):
    return request.param


@pytest.fixture
def used(platform):
    with interpreted(platform) as traced:
        yield traced
