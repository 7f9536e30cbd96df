"""A step in log-sum-exp as an ordinary product of exponentials, which runs on the quickest engine there is."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ..core.problem import Problem
from ..engines import engines_on
from ..engines.base import Candidate
from ..engines.passes import shifting
from ..program.steps import Reference, Task
from .routes import Refusals, Route, Router
from .tensors import Tensor, temporary

# With fewer rows, columns or terms, the passes around the product take about as many exponentials as they save.
_LEAST_SIDE = 4
# One thread of a GPU redoes each lost element, so a longer sum needs as many elements as terms to keep it busy.
_SHORT_SUM = 1024
# A term of logaddexp takes a GPU as long as this many multiply-adds, which the engines' models leave out.
_MULTIPLY_ADDS_FOR_A_TERM = 60


class Shifter:
    def __init__(self, router: Router, refusals: Refusals) -> None:
        request, target, options = router.request, router.target, router.options._replace(precision="full")
        self._router = router
        self._maxima = Router(replace(request, reduce="max"), target, options, refusals)
        self._products = Router(replace(request, reduce="add", combine="mul"), target, options, refusals)

    @staticmethod
    def applies(router: Router, refusals: Refusals) -> bool:
        request = router.request
        has_passes = any(e.runs_passes and e.name not in refusals for e in engines_on(router.target.is_gpu))
        is_free = has_passes and not router.options.engine and not request.repeats
        return request.reduce == "logaddexp" and router.arithmetic in shifting.TYPES and is_free

    def unpriced_seconds(self, route: Route) -> float:
        """What a route that does without the product takes beyond its estimate."""
        problem, target = route.tasks[route.main].problem, self._router.target
        if not target.is_gpu or problem.reduce != "logaddexp":
            return 0.0
        return problem.flops / 2 * _MULTIPLY_ADDS_FOR_A_TERM / target.lanes(problem.dtype) / target.clocks_per_second

    def routes(self, inputs: Sequence[Tensor], output: Tensor) -> list[Route]:
        if len(inputs) != 2:
            return []
        router, (a, b) = self._router, inputs
        extents, shared = router.request.extents, a.strides.keys() & b.strides.keys()
        summed = [mode for mode in a.modes if mode not in output.strides]
        batch = [mode for mode in output.modes if mode in shared]
        owns = [[mode for mode in output.modes if mode in x.strides and mode not in shared] for x in inputs]
        terms, *sides = (math.prod(extents[mode] for mode in modes) for modes in (summed, *owns))
        is_too_long = router.target.is_gpu and terms > max(_SHORT_SUM, output.size(extents))
        if min(terms, *sides) < _LEAST_SIDE or is_too_long:
            return []

        def dense(modes: Sequence[int]) -> Tensor:
            return temporary(extents, modes, router.arithmetic)

        before, peaks, factors = [], [], []
        for tensor, own in zip(inputs, owns):
            peaks.append(dense(own + batch))
            factors.append(dense((summed + own if tensor.modes[0] in summed else own + summed) + batch))
            tensors = tensor, peaks[-1], factors[-1]
            before.append(self._maxima.copy(tensor, peaks[-1]))
            before.append(
                _task(shifting.exponentials(router.problem(tensors[:-1], tensors[-1]), router.target), tensors)
            )
        product = dense((owns[0] + owns[1] if output.modes[0] in owns[0] else owns[1] + owns[0]) + batch)
        read = a, b, product, *peaks
        after = _task(shifting.logarithms(router.problem(read, output), router.target), (*read, output))
        direct = (route for route in self._products.routes(factors, product) if route.form == "direct")
        return [Route("shifted", (*before, *route.tasks, after), len(before)) for route in direct]


def _task(offer: tuple[Problem, Candidate], tensors: Sequence[Tensor]) -> Task:
    return Task(*offer, tuple(Reference(tensor.buffer) for tensor in tensors), offer[1].name)
