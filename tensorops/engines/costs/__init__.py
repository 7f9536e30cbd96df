"""The form of the cost model. benchmarks/fit_costs.py fits its weights."""

from collections.abc import Mapping

from .weights import WEIGHTS

# Seconds by "resource.cause". Causes add up within a resource; resources overlap, but for "serial".
Terms = dict[str, float]
SHARPNESS = 2.0


def combine(terms: Terms, weights: Mapping[str, float]) -> float:
    busy: dict[str, float] = {}
    for name, seconds in terms.items():
        resource = name[: name.index(".")]
        busy[resource] = busy.get(resource, 0.0) + seconds * weights.get(name, 1.0)
    # The overlap is not perfect: near a tie, the time exceeds each resource's.
    return busy.pop("serial", 0.0) + sum(seconds**SHARPNESS for seconds in busy.values()) ** (1 / SHARPNESS)


def predict(family: str, terms: Terms) -> float:
    return combine(terms, WEIGHTS.get(family, {}))
