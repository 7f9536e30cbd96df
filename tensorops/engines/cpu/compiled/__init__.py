"""Offers to run steps on the loops in native/loops/. Every choice is made here, and the loops get it as a record."""

from dataclasses import replace
from typing import NamedTuple

from .... import native
from ....core.problem import Problem
from ....core.target import Target
from ...base import Candidate, Compiled, Declined
from ..prices import seconds_of
from . import fusing, parts, types, ways
from .fusing import Fusion
from .launch import fused_launch, step_launch
from .ways import Way

# Tuning also tries boxes with this much more or less room.
_OTHER_ROOMS = {"small boxes": 0.25, "large boxes": 4.0}


class Passes(NamedTuple):
    """The way of a step, and then those of the steps that add up the parts of its sum."""

    ways: tuple[Way, ...]


def offer_of(problem: Problem, way: Way, suffix: str = "") -> Candidate:
    chosen, seconds, workspace_bytes = [way], seconds_of(way.nanoseconds), 0
    while chosen[-1].parts > 1:
        workspace_bytes += parts.nbytes(problem, chosen[-1].parts)
        problem = parts.adding(problem, chosen[-1].parts)
        chosen.append(ways.ranked(problem, way.vector_bytes)[0])
        seconds += seconds_of(chosen[-1].nanoseconds)
    return Candidate("cpu", way.name + suffix, seconds, Passes(tuple(chosen)), workspace_bytes)


def propose(problem: Problem, target: Target, search: bool) -> list[Candidate] | Declined:
    if native.cpu_loops is None:
        return Declined("the compiled loops are not built")
    if reason := types.unsupported(problem):
        return Declined(reason)
    vector_bytes = target.vector_bytes or types.widest_vector_bytes()
    if problem.stages:
        fusion = fusing.best(problem, vector_bytes)
        return fusion if isinstance(fusion, Declined) else [Candidate("cpu", "blocks", fusion.seconds, fusion)]
    found = ways.ranked(problem, vector_bytes)
    offers = [offer_of(problem, way) for way in (found if search else found[:1])]
    for name, room in _OTHER_ROOMS.items() if search else ():
        if (way := ways.ranked(problem, vector_bytes, room=room)[0]).box != found[0].box:
            offers.append(replace(offer_of(problem, way, f", {name}"), tuning_only=True))
    return offers


def compile(problem: Problem, recipe: Passes | Fusion) -> Compiled:
    if isinstance(recipe, Fusion):
        return Compiled((fused_launch(problem, recipe),))
    # A call's addresses are the inputs', the output's, and the workspace's.
    count, launches, offset = len(problem.inputs), [], 0
    sources = [(position, 0) for position in range(count)]
    for way in recipe.ways[:-1]:
        launches.append(step_launch(parts.writing(problem), way, [*sources, (count + 1, offset)], count))
        sources, offset = [(count + 1, offset)], offset + parts.nbytes(problem, way.parts)
        problem = parts.adding(problem, way.parts)
    return Compiled((*launches, step_launch(problem, recipe.ways[-1], [*sources, (count, 0)], count)), offset)
