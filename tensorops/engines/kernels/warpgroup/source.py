"""A config, which is a tile's layout with its slots, splits and blocks, and its text in CUDA C++."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ....core import dtypes
from ....core.lazy import cached_property
from ....core.problem import Access, Problem
from ....core.units import ceil_div, round_up
from ..common import printing
from ..common.printing import C_TYPES, constants, header
from ..common.spec import OUTPUT, WORKSPACE, KernelSpec
from .layout import MAP_BYTES, TileLayout
from .moves import MAP_AXES, Loader, Move
from .product import Method, pairs_pieces, steps, volume

_BODIES = ("hopper", "walking", "loading", "multiplying", "storing", "onward")
_ROLES, _COUNTS = ("batch", "own", "term"), ("MATRICES", "OWN_TILES", "STEPS")
# How many rows of tiles run together.
BAND = 12


@dataclass(frozen=True)
class Config:
    layout: TileLayout
    slots: int
    splits: int
    blocks: int
    variant: int  # tells apart the orders in which the indices count through their modes

    @property
    def name(self) -> str:
        layout = self.layout
        left, right, onward = layout.left, layout.right, layout.onward
        then = f", then {onward.own} {onward.way.name.lower()}" if onward else ""
        return (
            f"warpgroups on {layout.product.method.word}, {layout.groups} of {64 * layout.row_blocks}x{right.own}x"
            f"{left.terms}, {left.way.name.lower()} by {right.way.name.lower()}{then}, order {self.variant}"
            + f", {self.splits} splits"
            * (self.splits > 1)
        )

    def packed_slots(self, move: Move) -> int:
        return math.prod(move.counts) if move.way == Loader.PACKED else 0

    @cached_property
    def workspace_offsets(self) -> tuple[int, ...]:
        """The offsets of each operand's part, of the splits' sums, and of the workspace's end."""
        layout, problem = self.layout, self.layout.problem
        parts = (
            round_up(self.packed_slots(m) * layout.tile_bytes(m) + bool(m.axes) * self.blocks * MAP_BYTES, 256)
            for m in layout.loads
        )
        sums = (self.splits > 1) * self.splits * problem.volume(problem.kept) * dtypes.ITEMSIZE[problem.dtype]
        return tuple(itertools.accumulate([0, *parts, sums]))

    def workspace_bytes(self, problem: Problem) -> int:
        return self.workspace_offsets[-1]

    def specs(self, problem: Problem) -> list[KernelSpec]:
        return _specs(self)


def _specs(config: Config) -> list[KernelSpec]:
    layout, problem = config.layout, config.layout.problem
    packed = sum(map(config.packed_slots, layout.loads))
    sums = problem.volume(problem.kept) * (config.splits > 1)
    source = _source(config, f"#define PACKS {int(packed > 0)}\n#define ADDS_SPLITS {int(sums > 0)}\n")
    grids = {
        "pack": (packed, 128, 0),
        "product": (config.blocks, 128 * (1 + layout.groups), layout.shared_bytes(config.slots)),
        "add_splits": (ceil_div(sums, 128), 128, 0),
    }
    tensors = (*range(len(problem.inputs)), OUTPUT, WORKSPACE)
    return [KernelSpec(name, source, *grid, tensors) for name, grid in grids.items() if grid[0]]


def has_batch_first(move: Move) -> bool:
    return any(digit.mode in move.tensors[0].modes[:1] for digit in move.indices.batch)


def _instruction(form: str, columns: int, factor: str) -> str:
    """The macros of hopper.cuh. An asm statement needs its operands spelled out."""
    count, kind = columns // 2, "f16" if factor == "float16" else "bf16"
    macros = {
        "WGMMA": f'"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind}"',
        "SUM_NAMES": '"' + ",".join(f"%{n}" for n in range(count)) + '"',
        "SUM_OPERANDS(x)": ", ".join(f'"+f"(x[{n // 4}][{n % 4}])' for n in range(count)),
        **{f"AFTER_{n}": f'"%{count + n}"' for n in range(7)},
    }
    return "".join(f"#define {form}_{name} {text}\n" for name, text in macros.items())


def _tensor(name: str, position: int, tensor: Access, move: Move) -> str:
    pointer = f"{'const ' * (name != 'Output')}Type*"
    flags = constants("static constexpr bool", CONJUGATED=tensor.conj, IS_CONSTANT=move.is_constant(tensor))
    return printing.struct(
        name,
        [
            f"using Type = {C_TYPES[tensor.dtype]};",
            flags,
            constants("static constexpr unsigned", SPAN=move.span(tensor)),
            f"static INLINE {pointer} start(const Arguments& x) {{ return ({pointer})x.tensors[{position}]; }}",
            *(printing.offset_function(r, steps(tensor, order), "Index") for r, order in zip(_ROLES, move.indices)),
        ],
    )


def _shape(move: Move, first: str, others: Sequence[str], **sizes: int) -> list[str]:
    own, terms = map(volume, move.indices[1:])
    sizes |= {"OWN": move.own, "TERMS": move.terms, "ALL_OWN": own, "ALL_TERMS": terms}
    return [
        f"using First = {first}; using Tensors = List<{', '.join(others)}>;",
        constants("static constexpr bool", TERMS_FIRST=move.terms_first, BATCH_FIRST=has_batch_first(move)),
        constants("static constexpr unsigned", THREADS=move.threads, RUN=move.run, ACROSS=move.across, **sizes),
    ]


def _overhangs(move: Move, own: int, terms: int) -> str:
    flags = {"OWN_OVERHANGS": volume(move.indices.own) % own, "TERMS_OVERHANG": volume(move.indices.terms) % terms}
    return constants("static constexpr bool", **{name: bool(rest) for name, rest in flags.items()})


def _map(move: Move) -> list[str]:
    if not move.axes:
        return []
    unused = MAP_AXES - len(move.axes)
    extents = {role: [e for e, _ in steps(move.tensors[0], order)] for role, order in zip(_ROLES, move.indices)}
    digits = [printing.digit(axis.role, extents[axis.role], axis.position) for axis in move.axes] + ["0"] * unused
    fields = [(axis.extent, axis.box, 2 * axis.stride) for axis in move.axes] + [(1, 1, 16)] * unused
    lists = ", ".join("{" + ", ".join(map(str, column)) + "}" for column in zip(*fields))
    return [
        f"static constexpr Map MAP = {{{lists}, {move.strip}}};",
        "static INLINE void coordinates(unsigned batch, unsigned own, unsigned term, unsigned (&at)[5]) {",
        "    " + " ".join(f"at[{n}] = {digit};" for n, digit in enumerate(digits)),
        "}",
    ]


def _operand(name: str, config: Config, move: Move, inputs: Sequence[int], workspace_offset: int) -> str:
    layout, names = config.layout, [f"Input{n}" for n in inputs]
    nbytes = layout.tile_bytes(move)
    sizes = {"SWIZZLE": move.swizzle, "PITCH": layout.pitch(move), "PIECE_BYTES": nbytes // layout.pieces}
    sizes["OCTET_BYTES"] = layout.octet_bytes(move)
    lines = [
        *_shape(move, names[0], names, BYTES=nbytes, **sizes, **dict(zip(_COUNTS, move.counts))),
        _overhangs(move, move.own, move.terms),
        f"static constexpr Loader LOADER = {move.loader.name};",
        constants("static constexpr bool", HAS_MAP=bool(move.axes)),
        constants("static constexpr unsigned long long", WORKSPACE_OFFSET=workspace_offset),
        *_map(move),
    ]
    return "".join(_tensor(*args, move) for args in zip(names, inputs, move.tensors)) + printing.struct(name, lines)


def _mending(layout: TileLayout) -> str:
    """A chunk has its operand's tensors and extents, and a tile of its own."""
    chunks = []
    for side, move, pitch in zip(("Left", "Right"), layout.chunks, layout.chunk_pitches):
        sizes = {"OWN": move.own, "TERMS": move.terms, "RUN": move.run, "ACROSS": move.across, "PITCH": pitch}
        chunks.append(printing.struct(f"{side}Chunk : {side}", [constants("static constexpr unsigned", **sizes)]))
    return "".join([*chunks, header("warpgroup/mending")])


def _result(config: Config) -> str:
    layout, move = config.layout, config.layout.result
    names = ["Output", *(f"Input{n}" for n in layout.product.factors)]
    lines = [
        f"using Staged = {C_TYPES[layout.staged_type]};",
        *_shape(move, names[0], names[1:], PITCH=layout.strip_pitch, BYTES=layout.strip_bytes),
        _overhangs(move, layout.left.own, layout.loads[-1].own),
        constants("static constexpr unsigned long long", WORKSPACE_OFFSET=config.workspace_offsets[-2]),
    ]
    positions = len(layout.problem.inputs), *layout.product.factors
    tensors = "".join(_tensor(*args, move) for args in zip(names, positions, move.tensors))
    return tensors + printing.struct("Result", lines)


def _source(config: Config, switches: str) -> str:
    layout, problem, product = config.layout, config.layout.problem, config.layout.product
    left, right, parts = layout.left, layout.right, layout.parts
    sides, columns = (*product.sides, *filter(None, [product.onward])), layout.loads[-1].own * parts
    operands = zip(("Left", "Right", "Onward"), layout.loads, sides, config.workspace_offsets)
    factor = left.tensors[0].dtype if product.method == Method.AS_HALVES else "bfloat16"
    strips = config.slots * layout.slot_bytes
    drafts = strips + layout.groups * layout.strip_bytes
    assert layout.registers is not None
    # A tile that overhangs works out addresses past the tensor's end, though it does not use them.
    is_wide = printing.needs_wide_indices(problem, [2 * extent for extent in problem.extents])
    return "".join(
        [
            printing.prelude(problem, is_wide),
            f"enum Method {{ {', '.join(method.name for method in Method)} }};\n",
            f"enum Loader {{ {', '.join(loader.name for loader in Loader)} }};\n",
            f"constexpr Method METHOD = {product.method.name};\n",
            f"constexpr Scaling SCALING = Scaling({int(problem.scaling)});\n",
            f"using Real = {'double' if dtypes.part_size(problem.dtype) == 8 else 'float'};\n",
            f"using Factor = {C_TYPES[factor]};\n",
            constants(INPUTS=len(problem.inputs), PARTS=parts, PIECES=layout.pieces, SPLITS=config.splits, BAND=BAND),
            constants(GROUPS=layout.groups, ROW_BLOCKS=layout.row_blocks, BATCH=layout.counts[0]),
            constants(FIRST_COLUMNS=right.own * parts, COLUMNS=columns, DEPTH=left.terms * parts),
            constants(SLOTS=config.slots, SLOT_BYTES=layout.slot_bytes, RIGHT_OFFSET=layout.right_offset),
            constants(STRIPS_OFFSET=strips, DRAFTS_OFFSET=drafts, GATES_OFFSET=drafts + len(sides) * MAP_BYTES),
            constants(LOADING_REGISTERS=layout.registers[0], MULTIPLYING_REGISTERS=layout.registers[1]),
            constants(
                "constexpr bool",
                BATCH_FIRST=any(has_batch_first(m) and m.way != Loader.PACKED for m in (*layout.loads, layout.result)),
                HAS_ONWARD=bool(layout.onward),
                IS_SYMMETRIC=pairs_pieces(problem, product),
            ),
            switches,
            _instruction("SHARED", right.own * parts, factor),
            _instruction("HELD", columns, factor),
            header("warpgroup/arguments"),
            *(_operand(name, config, move, side.inputs, offset) for name, move, side, offset in operands),
            "" if layout.onward else "using Onward = Right;\n",
            _result(config),
            *(header(f"warpgroup/{name}") for name in _BODIES),
            _mending(layout) if product.method == Method.AS_PIECES else "",
            header("warpgroup/warpgroup"),
        ]
    )
