"""The commands explain, verify, bench and tune. Each gives a report for programs and a text for people."""

import ast
import math
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from ..api import contraction, verification
from ..api.drawing import new_axes
from ..api.plans import Plan
from ..builder.options import checked, wanted_device
from ..core.errors import OptionError, TensorOpsError
from ..core.notation import shortened
from ..core.options import Options
from ..core.units import format_seconds
from ..cuda.device import device_count
from . import peers
from .cases import Case
from .timing import steady_seconds

Report = dict[str, Any]
# This is loose because the other libraries may sum in 16 bits. It only keeps a wrong result from being timed.
_PEER_TOLERANCE = 0.05


def _optimize(text: str) -> Any:
    """The value of --optimize: False or a path in Python's syntax, or else the name of a search."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text


def _options(given: Namespace, case: Case) -> dict[str, Any]:
    options = {name: getattr(given, name) for name in ("device", "engine", "precision", "memory_limit")}
    options["optimize"] = _optimize(given.optimize) if given.optimize else case.path
    options["sizes"] = case.sizes
    return {name: value for name, value in options.items() if value is not None}


def _on_best_device(options: dict[str, Any]) -> dict[str, Any]:
    """Choose the GPU if there is one, as the other commands do. Small host arrays would otherwise never reach it."""
    is_open = wanted_device(checked(Options(device=options.get("device"), engine=options.get("engine")), 0)) == "auto"
    return options | {"device": "cuda"} if is_open and device_count() else options


def _described(plan: Plan) -> Report:
    names = ("subscripts", "device", "shape", "path", "workspace_size", "flops", "bytes_moved")
    return {
        **{name: getattr(plan, name) for name in names},
        "dtype": plan.dtype.name,
        "steps": list(map(asdict, plan.steps)),
    }


def _save_figure(ax: Any, file: str) -> None:
    try:
        ax.figure.savefig(file, dpi=150)
    except ValueError as error:
        raise OptionError(f"cannot draw to {file}: {error}") from None


def _explain(case: Case, given: Namespace) -> tuple[Report, str]:
    plan = contraction.plan(case.subscripts, *case.written, **_options(given, case))
    if given.plot:
        _save_figure(plan.plot(), given.plot)
    return _described(plan), plan.explain()


def _verify(case: Case, given: Namespace) -> tuple[Report, str]:
    found = verification.verify(
        case.subscripts, *case.merged(case.operands()), **_on_best_device(_options(given, case))
    )
    report = {
        "ok": found.ok,
        "error": found.error if math.isfinite(found.error) else None,
        "tolerance": found.tolerance,
    }
    return report, f"{'ok' if found.ok else 'WRONG'}: error {found.error:.1e}, tolerance {found.tolerance:.1e}"


def _tune(case: Case, given: Namespace) -> tuple[Report, str]:
    plans = [
        contraction.plan(case.subscripts, *case.written, **_options(given, case), tune=tune) for tune in (False, True)
    ]
    if given.save:
        plans[1].save(given.save)
    job = peers.job_of(case, plans[0].device)
    before, after = (steady_seconds(partial(plan, *case.merged(job.operands)), job.device) for plan in plans)
    text = f"{plans[1].explain()}\nmeasured {format_seconds(after)}, against {format_seconds(before)} untuned"
    return {**_described(plans[1]), "seconds": after, "untuned_seconds": before}, text


def _bench(case: Case, given: Namespace) -> tuple[Report, str]:
    plan = contraction.plan(case.subscripts, *case.written, **_options(given, case))
    job = peers.job_of(case, plan.device, plan.path)
    call = partial(plan, *case.merged(job.operands))
    ours = steady_seconds(call, job.device)
    outcome = peers.compare(job, peers.installed(job.device), call(), _PEER_TOLERANCE)
    seconds, failed = {"tensorops": ours, **outcome.seconds}, outcome.failed
    floor = peers.Ceilings.nominal(job.device, plan.dtype.name).floor_seconds(case, plan.dtype, plan.flops)
    lines = [f"on {plan.device}, with a floor of {format_seconds(floor)}"]
    lines += [f"  {name:11}{format_seconds(time):>10}{time / ours:8.2f}x" for name, time in seconds.items()]
    lines += [f"  {name:11}failed: {why}" for name, why in failed.items()]
    return {"device": plan.device, "floor_seconds": floor, "seconds": seconds, "failed": failed}, "\n".join(lines)


def _draw_times(reports: Sequence[Report], ax: Any) -> None:
    names = list(dict.fromkeys(name for report in reports for name in report["seconds"]))
    for name, marker in zip(names, "osD^vP"):
        times = [report["seconds"].get(name, math.nan) for report in reports]
        ax.scatter(times, range(len(reports)), marker=marker, label=name, zorder=2 + (name == "tensorops"))
    ax.scatter(
        [report["floor_seconds"] for report in reports], range(len(reports)), 200, "black", marker="|", label="floor"
    )
    ax.set_yticks(range(len(reports)), [shortened(report["name"], 40) for report in reports], parse_math=False)
    ax.set(xscale="log", xlabel="seconds a call", ylim=(len(reports) - 0.5, -0.5))
    ax.grid(axis="y", color="0.9")
    ax.figure.legend(loc="outside upper center", ncols=len(names) + 1, frameon=False)


def run(given: Namespace, cases: Sequence[Case]) -> list[Report]:
    """Run the command on each case. A case that is refused does not stop the others."""
    command = {"explain": _explain, "verify": _verify, "bench": _bench, "tune": _tune}[given.command]
    for name, option in (("explain", "plot"), ("tune", "save")):
        if given.command == name and getattr(given, option) and len(cases) > 1:
            raise OptionError(f"--{option} takes one case, and there are {len(cases)}; choose with --only")
    ax = new_axes(8, 1.6 + 0.25 * len(cases)) if given.command == "bench" and given.plot else None
    reports = []
    for case in cases:
        try:
            report, text = command(case, given)
        except TensorOpsError as error:
            report, text = {"refused": str(error)}, ""
            print(f"tensorops: {shortened(case.name)}: {error}", file=sys.stderr)
        reports.append({"name": case.name, **report})
        if text and not given.json:
            print(text if text.startswith(case.name) else f"{shortened(case.name)}: {text}", flush=True)
    if ax and (timed := [report for report in reports if "seconds" in report]):
        _draw_times(timed, ax)
        _save_figure(ax, given.plot)
    return reports
