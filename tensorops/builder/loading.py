"""load_plan: a saved plan, made ready on this machine."""

import os
import warnings
from dataclasses import replace

from ..arrays import HOST, NUMPY, Placed
from ..cuda.device import device_count, gpu_index
from ..errors import OptionError, PlanFileError, ShapeError
from . import saved
from .placement import described
from .plans import Plan
from .preference import engine_fits
from .variants import Variant
from .workshop import Workshop


def load_plan(path: str | os.PathLike[str], *, device: str | None = None) -> Plan:
    """Open what `Plan.save` wrote. `device` replaces the saved one.

    On another card or with other libraries the plan keeps its path, chooses the rest anew, and warns.
    """
    blueprint, operands_on_host, environment, choices = saved.read(path)
    preference, notes = replace(blueprint.preference, tune=False), []
    if device is not None:
        keeps_engine = engine_fits(preference.engine, str(device))
        preference = replace(preference, device=device, engine=preference.engine if keeps_engine else None)
    wanted = str(preference.device)
    needs_gpu = wanted.startswith("cuda") or preference.engine not in (None, "cpu")
    if device is None and needs_gpu and (gpu_index(wanted) if ":" in wanted else 0) >= device_count():
        preference = replace(preference, device="auto", engine=preference.engine if device_count() else None)
        notes.append("asks for a GPU that is not here")

    tensors = [*blueprint.specification.inputs, blueprint.specification.output]
    *inputs, out = (
        [Placed(NUMPY, t._layout(), HOST) for t in tensors] if operands_on_host else described(tensors, preference)
    )
    workshop = Workshop(replace(blueprint, preference=preference))
    workshop.restore(choices, environment)
    try:
        plan = Plan(workshop, Variant(workshop, inputs, None if blueprint.specification.any_order else out))
    except (OptionError, ShapeError) as error:
        raise PlanFileError(f"{path} is damaged: {error}") from None

    if plan._environment != environment:
        notes.append(
            f"was made on {', '.join(f'{k} {v}'.removeprefix('device ') for k, v in environment.items()):.200}"
        )
    elif plan._program.choices.routes != choices.routes:
        notes.append("holds choices that this release does not offer")
    if notes:
        plan._note = f"{path} {' and '.join(notes)}; its path is kept, and the rest is replanned for {plan.device}"
        warnings.warn(plan._note, stacklevel=2)
    else:
        workshop.was_tuned = blueprint.preference.tune
    return plan
