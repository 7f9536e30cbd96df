import pytest
from support.blocks import ENGINES, use_engine

import tensorops as to


@pytest.fixture(autouse=True)
def forgets_its_engine():
    yield
    to.cache_clear()


@pytest.fixture(params=ENGINES)
def on_engine(request, monkeypatch):
    """The options that send a contraction of host arrays to each engine in turn."""
    return use_engine(request.param, monkeypatch)
