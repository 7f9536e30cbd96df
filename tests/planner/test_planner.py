"""What the planner decides for a GPU, which needs none."""

import math
from dataclasses import replace

import pytest
from support.programs import H100, request_of

import tensorops as to
from tensorops.core.options import Options
from tensorops.planner.planning import find_paths, plan_program


def program_for(subscripts, extents, dtype="float32", refusals=None, calls=10**6, target=H100, **options):
    terms = subscripts.split("->")[0].split(",")
    request = request_of(subscripts, [to.TensorDescriptor(t, [extents[m] for m in t], dtype) for t in terms])
    return plan_program(
        replace(request, calls=calls), target, Options(**options), find_paths(request, "auto"), refusals or {}
    )


def engines(program):
    return [task.candidate.engine for task in program.tasks]


def test_a_large_product_goes_to_a_library_and_a_long_batch_of_tiny_ones_to_our_kernels():
    assert engines(program_for("ik,kj->ij", dict.fromkeys("ijk", 5000), "float16")) in (["cublas"], ["cutensor"])
    assert engines(program_for("nik,nkj->nij", {"n": 10**6, "i": 2, "j": 5, "k": 3})) == ["kernels"]


def test_small_intermediates_of_a_long_batch_stay_on_the_chip():
    program = program_for("nab,nbc,ncd,nd->na", {"n": 10**6, "a": 3, "b": 4, "c": 3, "d": 5})
    assert len(program.tasks) == 1 and program.workspace_bytes == 0
    assert program.tasks[0].problem.flops == 2 * 10**6 * (3 * 5 + 4 * 3 + 3 * 4)


def test_odd_16_bit_matrices_are_padded_for_the_matrix_units():
    program = program_for(
        "ik,kj->ij", {"i": 4001, "j": 3003, "k": 2501}, "float16", target=replace(H100, architecture=80)
    )
    (product,) = (task.candidate.config.product for task in program.tasks if task.candidate.engine == "cublas")
    assert math.gcd(8, product.m, product.n, product.a.leading, product.b.leading, product.c_leading) == 8


def test_copies_of_16_bit_matrices_have_rows_of_whole_lines_where_that_adds_little():
    for extent, padded in ((500, 512), (403, 408)):
        program = program_for("kic,kjc->ijc", dict.fromkeys("ijk", extent) | {"c": 96}, "bfloat16", engine="cublas")
        assert sorted(program.tasks[2].problem.extents) == sorted([96, extent, padded, padded])


def test_two_large_products_share_a_kernel():
    program = program_for("nrs,rk,sl->nkl", {"n": 5000, "r": 120, "s": 136, "k": 120, "l": 144}, "bfloat16")
    assert len(program.tasks) == 1 and program.workspace_bytes < program.tasks[0].problem.bytes_moved / 100


def test_a_product_of_a_few_microseconds_fills_the_gpu_in_one_launch():
    (task,) = program_for("ik,kj->ij", {"i": 320, "j": 384, "k": 288}, "float64", engine="kernels").tasks
    assert task.candidate.workspace_bytes == 0 and task.candidate.config.blocks > 0.75 * H100.processors


def test_a_problem_met_once_compiles_nothing_of_its_own():
    once, often = (
        program_for("nchw->nhwc", {"n": 50, "c": 3, "h": 200, "w": 200}, "uint8", calls=n) for n in (1, 10**6)
    )
    assert once.tasks[0].candidate.name == "general" and often.seconds < once.seconds / 2


def test_the_gpu_is_planned_for_without_the_libraries():
    program = program_for("ik,kj->ij", dict.fromkeys("ijk", 2000), refusals={"cublas": "absent", "cutensor": "absent"})
    assert engines(program) == ["kernels"] and ("cutensor", "absent") in program.tasks[0].passed_over


def test_live_temporaries_never_share_the_arena():
    subscripts = "abi,bcj,cdk,del,efm,fan->ijklmn"
    program = program_for(subscripts, dict.fromkeys("abcdef", 70) | dict.fromkeys("ijklmn", 6), engine="cublas")
    touched = [(*task.reads, *task.outputs, own) for task, own in zip(program.tasks, program.scratch)]
    uses = {buffer: [n for n, buffers in enumerate(touched) if buffer in buffers] for buffer in program.offsets}
    for buffer, start in program.offsets.items():
        assert start % 256 == 0 and start + buffer.nbytes <= program.arena_bytes
        for other, other_start in program.offsets.items():
            are_both_live = other is not buffer and uses[buffer][0] <= uses[other][0] <= uses[buffer][-1]
            assert not are_both_live or start + buffer.nbytes <= other_start or other_start + other.nbytes <= start
    assert program.arena_bytes < sum(buffer.nbytes for buffer in program.offsets)


def test_a_tight_memory_limit_gives_up_copies_before_it_is_refused():
    arguments = "ik,kj->ij", {"i": 4001, "j": 3003, "k": 2501}, "float16"
    assert program_for(*arguments, memory_limit=0).workspace_bytes == 0 < program_for(*arguments).workspace_bytes
    with pytest.raises(MemoryError, match="memory_limit is 1"):
        program_for("ab,bc,cd->ad", dict.fromkeys("abcd", 9000), memory_limit=2**20)
