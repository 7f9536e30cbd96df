"""load_plan: a saved plan, made ready on this machine."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..arrays import HOST, NUMPY, ArrayInfo, read_one
from ..builder import plan_files, saved
from ..builder.compiler import Compiler
from ..builder.options import checked, engine_fits, wanted_device
from ..builder.placement import described
from ..calls.binding import planned_binding
from ..core.errors import OptionError, PlanFileError, ShapeError
from ..core.options import Options
from ..cuda.device import device_count, is_missing_gpu
from . import blocks, views
from .constants import PlanWithConstants
from .grouped_plans import saved_grouping, with_saved_groups
from .plans import Plan


def load_plan(path: str | os.PathLike[str], *, device: str | None = None, constants: Sequence[Any] = ()) -> Plan:
    """Open what `Plan.save` wrote. `device` replaces the saved one; `constants` are those arrays again, in order.

    On another card or with other libraries the plan keeps its path, chooses the rest anew, and warns.
    """
    document = plan_files.read(path)
    if document["kind"] == "blocks":
        return blocks.module("plans").of_document(document, path, device, constants)
    if document["kind"] == "indexed":
        from .indexed import plans

        if len(constants):
            raise OptionError(f"{path} has no constants")
        return plans.restored(document, path, device)
    if document["kind"] == "function":
        from .functions.files import load_function

        return load_function(document, path, device, constants)
    stored = saved.of_document(document, path)
    positions = stored.constants
    arrays = list(constants) if isinstance(constants, list | tuple) else [constants]
    if len(arrays) != len(positions):
        raise OptionError(
            f"{path} has constants at positions {list(positions)}, but constants= lists {len(arrays)} array(s)"
        )
    if stored.groups:
        inputs = saved_grouping(stored).inputs
        arrays = [views.split(array, inputs[n], f"operand {n}") for n, array in zip(positions, arrays)]
    return with_saved_groups(restored(stored, path, device, arrays, [read_one(array)[2] for array in arrays]), stored)


def placed_options(options: Options, device: str | None) -> tuple[Options, list[str]]:
    """Give a saved plan's options for this machine, and a note if its GPU is missing."""
    if device is not None:
        keeps_engine = engine_fits(options.engine, str(device))
        return checked(options._replace(device=device, engine=options.engine if keeps_engine else None), 0), []
    if is_missing_gpu(wanted_device(options)):
        engine = options.engine if device_count() else None
        return options._replace(device="auto", engine=engine), ["asks for a GPU that is not here"]
    return options, []


def restored(
    stored: saved.Saved,
    path: str | os.PathLike[str],
    device: str | None,
    arrays: Sequence[Any],
    places: Sequence[ArrayInfo],
    are_folded: bool = False,
) -> Plan:
    """`arrays` have the constants' values, and `places` their kind and device. `path` names the source in messages."""
    definition, environment, choices, positions = (
        stored.definition,
        stored.environment,
        stored.choices,
        stored.constants,
    )
    was_tuned = definition.options.tune
    options, notes = placed_options(definition.options._replace(tune=False), device)
    tensors: list[Any] = [*definition.specification.inputs, definition.specification.output]
    for position, place in zip(positions, places):
        tensors[position] = place
    *inputs, out = described(tensors, options)
    if not positions and stored.operands_on_host:
        *inputs, out = (ArrayInfo(NUMPY, tensor._layout(), HOST) for tensor in tensors)
    is_fresh = definition.specification.any_order or definition.specification.strip_exponent
    definition, example_out = replace(definition, options=options), None if is_fresh else out
    definition.specification.check_inputs([array.layout for array in inputs])
    try:
        if positions:
            held, earlier = dict(zip(positions, arrays)), (choices, environment, stored.slices)
            plan: Plan = PlanWithConstants(definition, inputs, example_out, held, earlier, are_folded)
        else:
            compiler = Compiler(definition)
            compiler.restore(choices, environment, stored.slices)
            plan = Plan(compiler, planned_binding(compiler, inputs, example_out))
    except (OptionError, ShapeError) as error:
        raise PlanFileError(f"{path} is damaged: {error}") from None

    if plan._environment != environment:
        notes.append(
            f"was made on {', '.join(f'{k} {v}'.removeprefix('device ') for k, v in environment.items()):.200}"
        )
    elif choices.routes and plan._program.choices.routes != choices.routes:
        notes.append("holds choices that this release does not offer")
    if notes:
        plan._note = f"{path} {' and '.join(notes)}; its path is kept, and the rest is replanned for {plan.device}"
        warnings.warn(plan._note, stacklevel=3)
    else:
        plan._compiler.was_tuned = was_tuned
    return plan
