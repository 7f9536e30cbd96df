"""Offers to run steps on the loops in native/loops/. Every choice is made here, and the loops get it as a record.

docs/cpu.md explains the words, and follows a step through these modules.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from .... import native
from ....core.problem import Problem
from ....core.target import Target
from ...base import Candidate, Compiled, Declined
from ..prices import seconds_of
from . import fusing, parts, types, ways
from .fusing import Fusion
from .launch import StepLauncher, fused_launch
from .ways import Way

# Tuning also tries boxes with this much more or less room.
_OTHER_ROOMS = {"small boxes": 0.25, "large boxes": 4.0}


class Passes(NamedTuple):
    """The way of a step or of fused steps, and then those of the steps that add up the parts of its sum."""

    first: Way | Fusion
    adding: tuple[Way, ...]


def offer_of(problem: Problem, first: Way | Fusion, suffix: str = "") -> Candidate:
    seconds, count, adding, workspace_bytes = seconds_of(first.nanoseconds), first.parts, [], 0
    while count > 1:
        workspace_bytes += parts.nbytes(problem, count)
        problem = parts.adding(problem, count)
        adding.append(ways.ranked(problem, first.vector_bytes)[0])
        seconds, count = seconds + seconds_of(adding[-1].nanoseconds), adding[-1].parts
    return Candidate("cpu", first.name + suffix, seconds, Passes(first, tuple(adding)), workspace_bytes)


def propose(problem: Problem, target: Target, search: bool) -> list[Candidate] | Declined:
    if native.cpu_loops is None:
        return Declined("the compiled loops are not built")
    if reason := types.unsupported(problem):
        return Declined(reason)
    vector_bytes = target.vector_bytes or types.widest_vector_bytes()
    if problem.stages:
        fusions = fusing.fusions(problem, vector_bytes)
        return fusions if isinstance(fusions, Declined) else [offer_of(problem, fusion) for fusion in fusions]
    found = ways.ranked(problem, vector_bytes)
    offers = [offer_of(problem, way) for way in (found if search else found[:1])]
    for name, room in _OTHER_ROOMS.items() if search else ():
        if (way := ways.ranked(problem, vector_bytes, room=room)[0]).box != found[0].box:
            offers.append(replace(offer_of(problem, way, f", {name}"), tuning_only=True))
    return offers


def _problems(problem: Problem, passes: Passes) -> Iterator[tuple[Problem, Way | Fusion]]:
    for way in (passes.first, *passes.adding):
        yield problem, way
        problem = parts.adding(problem, way.parts) if way.parts > 1 else problem


def _written(problem: Problem, way: Way) -> Problem:
    return parts.writing(problem) if way.parts > 1 else problem


def launchers_of(problem: Problem, passes: Passes) -> list[StepLauncher | None]:
    """With these, `compile` quickly makes the same passes for other extents."""
    return [
        StepLauncher(_written(own, way), way) if type(way) is Way else None for own, way in _problems(problem, passes)
    ]


def compile(problem: Problem, passes: Passes, launchers: Sequence[StepLauncher | None] = ()) -> Compiled:
    # A call's addresses are the inputs', the output's, and the workspace's.
    count, launches, offset = len(problem.inputs), [], 0
    sources = [(position, 0) for position in range(count)]
    for (own, way), launcher in zip(_problems(problem, passes), launchers or launchers_of(problem, passes)):
        target = (count + 1, offset) if way.parts > 1 else (count, 0)
        if isinstance(way, Fusion):
            launches.append(fused_launch(own, way))
        elif launcher:
            launches.append(launcher.launch(_written(own, way), [*sources, target], count))
        if way.parts > 1:
            sources, offset = [target], offset + parts.nbytes(own, way.parts)
    return Compiled(tuple(launches), offset)
