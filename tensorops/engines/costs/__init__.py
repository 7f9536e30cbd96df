"""The form of the cost model. benchmarks/fit_costs.py fits its weights."""

from collections.abc import Mapping
from functools import cache

from .weights import WEIGHTS

# Each term is some seconds, named "resource.cause". The causes of one resource add up.
# The resources work at the same time, except for "serial", whose seconds are added to the rest.
Terms = dict[str, float]
SHARPNESS = 2.0


@cache
def _resource_of(name: str) -> str:
    return name.partition(".")[0]


def combine(terms: Terms, weights: Mapping[str, float]) -> float:
    busy: dict[str, float] = {}
    for name, seconds in terms.items():
        resource = _resource_of(name)
        busy[resource] = busy.get(resource, 0.0) + seconds * weights.get(name, 1.0)
    # Take a norm and not the maximum, because resources that are about equally busy do not overlap perfectly.
    return busy.pop("serial", 0.0) + sum(seconds**SHARPNESS for seconds in busy.values()) ** (1 / SHARPNESS)


def predict(family: str, terms: Terms) -> float:
    return combine(terms, WEIGHTS.get(family, {}))
