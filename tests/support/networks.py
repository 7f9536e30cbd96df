"""Networks whose intermediates dwarf their operands."""

import cotengra

from support.problems import Case


def lattice(rng, side, bond):
    """A square one, with positive values."""
    inputs, _, shapes, _ = cotengra.utils.lattice_equation([side, side], d_min=bond, d_max=bond)
    return Case(",".join(map("".join, inputs)) + "->", [rng.uniform(0.1, 1, shape) for shape in shapes])


def sliced_tree(case, largest):
    shapes = [operand.shape for operand in case.operands]
    return cotengra.einsum_tree(case.subscripts, *shapes, optimize="greedy").slice(target_size=largest, seed=0)
