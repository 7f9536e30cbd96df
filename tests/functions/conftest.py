import pytest
from support.functions import ON_CPU, ON_GPU, make_library


@pytest.fixture(params=ON_CPU + ON_GPU)
def library(request):
    with make_library(request.param) as made:
        yield made
