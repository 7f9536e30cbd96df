"""Each row of the table of needs, on described machines."""

import pickle
import re
import tomllib
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support.programs import H100, request_of

import tensorops as to
from tensorops.arrays import HOST
from tensorops.builder import placement
from tensorops.core import needs
from tensorops.core.errors import LibraryError
from tensorops.core.options import Options
from tensorops.core.target import Library
from tensorops.cuda import device, graphs, libraries, memory
from tensorops.planner.planning import find_paths, plan_program
from tensorops.runtime.linking import compile_offers, offers_of

info = import_module("tensorops.cli.info")
CUDA_13 = {
    "bindings": Library("bindings", (13, 0), 13),
    "nvrtc": Library("nvrtc", (13, 0), 13, (75, 80, 86, 89, 90, 100, 120)),
    "cublas": Library("cublas", (13, 1, 0), 13),
    "cutensor": Library("cutensor", (2, 8, 0), 13),
}
COMPLETE = replace(H100, driver=(13, 0), libraries=tuple(CUDA_13.values()))
CUDA_12 = replace(H100, driver=(12, 2))


def having(name, *fields):
    return replace(COMPLETE, libraries=(Library(name, *fields),))


LACKING = [
    ("gpu", replace(COMPLETE, driver=(11, 8)), "driver for CUDA 12.0 or later, and this one is for 11.8"),
    ("gpu", replace(COMPLETE, driver=(12, 4)), "cuda-bindings 13.0 is for CUDA 13, .* for 12.4; .* cu12 extra"),
    ("gpu", having("bindings"), "cuda-bindings was not found; install tensorops with its cu13 extra"),
    ("gpu", having("bindings", (12, 6), 12), "too old"),
    ("own memory", replace(COMPLETE, has_memory_pools=False), "memory pools"),
    ("kernels", replace(CUDA_12, architecture=61), "sm_70 or later, and this one is sm_61"),
    ("kernels", replace(COMPLETE, architecture=70), "dropped sm_70; .* cu12 extra"),
    ("kernels", replace(COMPLETE, architecture=130), "NVRTC 13.0 does not know sm_130; upgrade NVRTC"),
    ("kernels", replace(COMPLETE, driver=(12, 9)), "NVRTC 13.0 is for CUDA 13"),
    ("kernels", having("nvrtc", (12, 3), 12), "NVRTC 12.3 is too old, since 12.4 or later is needed"),
    ("tiled kernels", replace(COMPLETE, architecture=75), "sm_80"),
    ("warpgroups", replace(COMPLETE, architecture=89), "sm_90"),
    ("warpgroups", replace(COMPLETE, architecture=100), "sm_90"),
    ("overlap in graphs", CUDA_12, "CUDA 12.3"),
    ("overlap in graphs", replace(COMPLETE, architecture=89), "sm_90"),
    ("cublas", having("cublas"), "cuBLAS was not found"),
    ("cublas", having("cublas", (11, 11, 3), 11), "too old"),
    ("int8 in cublas", replace(CUDA_12, architecture=60), "sm_61"),
    ("cutensor", replace(CUDA_12, architecture=70), "sm_75"),
    ("cutensor", having("cutensor", (2, 7, 0), 13), "cuTENSOR 2.7.0 is too old, since 2.8"),
    ("bfloat16 in libraries", replace(COMPLETE, architecture=75), "sm_80"),
]


def test_a_complete_machine_has_every_feature_and_every_row_is_tried():
    assert [needs.unmet(feature, COMPLETE) for feature in needs.NEEDS] == [None] * len(needs.NEEDS)
    assert {feature for feature, _, _ in LACKING} == set(needs.NEEDS)
    assert pickle.loads(pickle.dumps(COMPLETE)) == COMPLETE


@pytest.mark.parametrize(("feature", "target", "reason"), LACKING)
def test_what_is_lacking_is_named(feature, target, reason):
    assert re.search(reason, needs.unmet(feature, target))


def program_for(target, dtype="float32", subscripts="ik,kj->ij", extent=512, result=None, **options):
    terms = subscripts.split("->")[0].split(",")
    request = request_of(subscripts, [to.TensorDescriptor(t, [extent] * len(t), dtype) for t in terms], dtype=result)
    return plan_program(request, target, Options(**options), find_paths(request, "auto"), {})


@pytest.mark.parametrize(
    ("engine", "target"),
    [
        ("cutensor", replace(CUDA_12, architecture=70)),
        ("cutensor", having("cutensor", (2, 7, 0), 13)),
        ("cublas", having("cublas")),
        ("kernels", replace(COMPLETE, architecture=130)),
    ],
)
def test_an_engine_declines_with_the_reason_and_the_others_do_the_work(engine, target):
    reason = needs.unmet(engine, target)
    with pytest.raises(ValueError, match=re.escape(reason)):
        program_for(target, engine=engine)
    assert (engine, reason) in program_for(target).tasks[-1].passed_over
    chain = program_for(target, subscripts="ab,bc,cd,de->ae", extent=4)
    assert engine not in {task.candidate.engine for task in chain.tasks}


@pytest.mark.parametrize(
    ("architecture", "dtype", "result"), [(75, "bfloat16", None), (75, "bfloat16", "float32"), (60, "int8", "float32")]
)
def test_libraries_get_no_type_that_the_card_lacks(architecture, dtype, result):
    def types_in_libraries(architecture):
        program = program_for(
            replace(CUDA_12, architecture=architecture), dtype, "ik,jk->ij", 512, result, engine="cublas"
        )
        tasks = [task for task in program.tasks if task.candidate.engine != "kernels"]
        return {tensor.dtype for task in tasks for tensor in task.problem.tensors}

    assert dtype in types_in_libraries(80)
    if architecture >= needs.NEEDS["kernels"].architecture:
        assert types_in_libraries(architecture) == {"float32"}
    else:  # Only our kernels could widen the operands.
        with pytest.raises(ValueError, match="sm_"):
            types_in_libraries(architecture)


def test_an_old_card_gets_the_general_kernel():
    names = [program_for(replace(H100, architecture=n), "int32").tasks[0].candidate.name for n in (75, 80)]
    assert names[0].startswith("general") and names[1].startswith("tile")


class Card(SimpleNamespace):
    """Stands for a Device."""

    index, total_bytes = 0, 2**34
    __hash__ = object.__hash__

    def free_bytes(self):
        return self.total_bytes


@pytest.fixture
def machine(monkeypatch):
    """Describes the one GPU that tensorops finds. An exception stands for a GPU that cannot be opened."""

    def describe(target, **installed):
        def get_device(index):
            if isinstance(target, Exception):
                raise target
            return Card(target=target)

        monkeypatch.setattr(libraries, "found", (CUDA_13 | installed).get)
        for name, stand_in in {
            "device_count": lambda: 1,
            "current_index": lambda: 0,
            "is_started": lambda: True,
        }.items():
            monkeypatch.setattr(placement, name, stand_in)
        monkeypatch.setattr(placement, "get_device", get_device)
        monkeypatch.setattr(info, "get_device", get_device)
        monkeypatch.setattr(info, "survey", lambda: (1, ""))
        monkeypatch.setattr(info, "driver_only", lambda: replace(COMPLETE, architecture=0))
        to.cache_clear()

    yield describe
    to.cache_clear()


MODERN = replace(H100, driver=(13, 0))
UNFIT = [
    (replace(MODERN, architecture=130), {}, "does not know sm_130"),
    (replace(MODERN, has_memory_pools=False), {}, "memory pools"),
    (MODERN, {"nvrtc": Library("nvrtc")}, "NVRTC was not found; install tensorops with its cu13 extra"),
    (MODERN, {"nvrtc": Library("nvrtc", (12, 1), 12)}, "NVRTC 12.1 is too old"),
    (LibraryError("the CUDA driver", "CUDA_ERROR_DEVICE_UNAVAILABLE"), {}, "CUDA_ERROR_DEVICE_UNAVAILABLE"),
]


@pytest.mark.parametrize(("target", "installed", "reason"), UNFIT)
def test_host_arrays_stay_off_an_unfit_gpu_and_info_says_why(target, installed, reason, machine):
    machine(MODERN)
    assert placement.willing_gpu() == 0
    machine(target, **installed)
    assert placement.willing_gpu() == HOST
    a = np.ones((1500, 1500), "float32")
    plan = to.plan("ik,kj->ij", a, a)
    assert plan.device == "cpu" and (plan(a, a) == 1500).all()
    assert to.plan("ij->ji", to.TensorDescriptor("ij", (3, 4), "float32")).device == "cpu"
    assert sum(reason in line for line in info.info()) == 1


def test_a_library_is_judged_when_it_is_first_loaded(machine):
    machine(MODERN, cublas=Library("cublas", (11, 11, 3), 11))
    (answer,) = compile_offers(offers_of(program_for(MODERN, engine="cublas")), Card(target=MODERN), None).values()
    assert answer.always and "cuBLAS 11.11.3 is too old" in answer.reason


def test_a_gpu_without_pools_refuses_our_own_memory_only():
    card = Card(target=replace(MODERN, has_memory_pools=False), enter=lambda: False)
    assert memory.cached_bytes(card) == 0
    with pytest.raises(RuntimeError, match="memory pools"):
        memory.Allocation(8, card, 0)


def test_the_cu13_extra_on_a_cuda_12_driver_is_recognised(monkeypatch):
    monkeypatch.setattr(device, "driver_only", lambda: replace(COMPLETE, architecture=0, driver=(12, 6)))
    count, reason = device.survey.__wrapped__()
    assert count == 0 and "cu12 extra" in reason


def test_plain_edges_use_the_function_that_every_cuda_12_driver_has(monkeypatch):
    calls = []
    api = SimpleNamespace(
        cuGraphAddDependencies=lambda *arguments: calls.append(arguments) or (0,), cuGraphAddDependencies_v2=pytest.fail
    )
    monkeypatch.setattr(graphs, "driver", lambda: api)
    graphs._connect("graph", ["a"], ["b"], overlaps=False)
    assert calls == [("graph", ["a"], ["b"], 1)]


@pytest.mark.parametrize("extra", ["cu12", "cu13"])
def test_the_extras_install_nothing_that_the_table_refuses(extra):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for need in (need for need in needs.NEEDS.values() if need.library):
        (line,) = (line for line in project["optional-dependencies"][extra] if need.library in line)
        assert tuple(map(int, re.search(r"[>=]=(\d+(\.\d+)*)", line)[1].split("."))) >= need.version
