"""Drawing a problem from its seed and number."""

import math
import random
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from support.problems import FLOATS, INTEGERS, scattered

FRONTS = ["contract"] * 10 + ["plan"] * 3 + ["einsum"] * 3 + ["tensordot", "matmul", "transpose", "gemm"]
SEMIRINGS = ("max-plus", "min-plus", "max-product", "log-sum-exp", "or-and")
WIDER = {"float16": "float32", "bfloat16": "float32", "float32": "float64", "float64": "complex128"}
WIDER |= {"complex64": "complex128", "bool": "int8", "int8": "int32", "uint8": "float32", "int32": "float64"}
NARROWER = {"float32": "float16", "float64": "float32", "complex128": "complex64", "int64": "int16"}
ORDINARY = "sum-product"


@dataclass
class Problem:
    front: str
    terms: list
    output: str
    dice: random.Random
    rng: np.random.Generator
    in_torch: bool = False
    derivative: str | None = None  # "reverse" or "forward"
    operands: list = field(default_factory=list)
    out: np.ndarray | None = None
    dtype: str = ""  # that the operands are cast to
    options: dict = field(default_factory=dict)
    alpha: complex = 1
    beta: complex = 0
    traits: set = field(default_factory=set)

    @property
    def semiring(self):
        return self.options.get("semiring", ORDINARY)

    def happens(self, chance, trait=None):
        happens = self.dice.random() < chance
        if happens and trait:
            self.traits.add(trait)
        return happens

    def __repr__(self):
        arrays = [f"{x.dtype}{list(x.shape)}" for x in self.operands]
        out = "" if self.out is None else f" out={self.out.dtype}"
        return (
            f"{self.front} {','.join(self.terms)}->{self.output} {' '.join(arrays)}{out} {self.options} "
            f"alpha={self.alpha} beta={self.beta} torch={self.in_torch} {self.derivative} {sorted(self.traits)}"
        )


def kind_of(dtype):
    return "f" if np.dtype(dtype).name == "bfloat16" else np.dtype(dtype).kind


def _subscripts(dice, front):
    if front == "transpose":
        term = "abcde"[: dice.randrange(6)]
        return [term], "".join(dice.sample(term, len(term)))
    if front == "gemm":
        return [dice.choice(["ik", "ki"]), dice.choice(["kj", "jk"])], "ij"
    if front == "matmul":
        rows, columns = dice.choice(["i", "i", ""]), dice.choice(["j", "j", ""])
        stacks = ["ab"[dice.randrange(3) :] if own else "" for own in (rows, columns)]
        return [stacks[0] + rows + "k", stacks[1] + "k" + columns], max(stacks, key=len) + rows + columns
    if front == "tensordot":
        summed = "kl"[: dice.randrange(3)]
        terms = [own[: dice.randrange(3)] + summed for own in ("ab", "cd")]
        terms = ["".join(dice.sample(term, len(term))) for term in terms]
        return terms, "".join(mode for mode in "".join(terms) if mode not in summed)
    modes = "abcdef"[: dice.randint(1, 6)]
    terms = [
        "".join((dice.choices if dice.random() < 0.12 else dice.sample)(modes, k=min(len(modes), rank)))
        for rank in dice.choices([0, 1, 1, 2, 2, 2, 3, 3, 4], k=dice.choice([1, 1, 2, 2, 2, 2, 2, 3, 3, 4, 5]))
    ]
    used = sorted(set("".join(terms)))
    return terms, "".join(mode for mode in dice.sample(used, len(used)) if dice.random() < 0.5)


def _extents(problem):
    dice, modes = problem.dice, sorted(set("".join(problem.terms)))
    extents = {mode: dice.choice([1, 2, 2, 3, 3, 4, 5]) for mode in modes}
    free = [mode for mode in modes if all(term.count(mode) < 2 for term in problem.terms)]
    summed = [mode for mode in free if mode not in problem.output]
    if summed and problem.happens(0.07, "long"):
        extents = {mode: min(extent, 3 if len(modes) < 4 else 2) for mode, extent in extents.items()}
        terms = 2 ** dice.uniform(10, max(11, 17.5 - math.log2(math.prod(extents.values()))))
        long = dice.sample(summed, min(len(summed), dice.choice([1, 1, 2])))
        extents |= dict.fromkeys(long, round(terms ** (1 / len(long))))
    elif free and problem.happens(0.06, "large"):
        for mode in dice.choices(free, k=14):
            if math.prod(extents.values()) < 20_000:
                extents[mode] = 2 * extents[mode] + dice.randrange(2)
    elif modes and problem.happens(0.03, "empty"):
        extents[dice.choice(modes)] = 0
    return extents


def values(problem, shape, dtype):
    """Floats are at most 2 in magnitude."""
    rng, kind = problem.rng, kind_of(dtype)
    if kind == "b":
        return np.asarray(rng.random(shape) < 0.4)
    if kind in "iu":
        top = 3 if kind_of(problem.dtype) in "fc" else 100
        return np.asarray(
            rng.integers(0 if kind == "u" or problem.semiring == "max-product" else -top, top, shape), dtype
        )
    # The rounding errors of equal terms all have one sign.
    parts = rng.uniform(-1.4, 1.4, (2, *([1] * len(shape) if "equal" in problem.traits else shape)))
    parts = np.abs(parts) if problem.semiring == "max-product" else parts
    return np.broadcast_to(parts[0] + 1j * parts[1] if kind == "c" else parts[0], shape).astype(dtype, order="C")


def _plant_specials(problem, array):
    specials = {
        ORDINARY: [np.inf, np.inf, -np.inf, np.nan, 0.0, -0.0],
        "min-plus": [np.inf, np.inf, np.nan],
        "max-product": [0.0, 0.0, np.nan],
    }.get(problem.semiring, [-np.inf, -np.inf, np.nan])
    if kind_of(array.dtype) in "fc" and array.size:
        for _ in range(problem.dice.randrange(3)):
            part = array.imag if array.dtype.kind == "c" and problem.happens(0.5) else array.real
            part.flat[problem.dice.randrange(array.size)] = problem.dice.choice(specials)


def _rescale(problem, volume):
    """One operand goes to an end of the range, but not so far that some order of the sums would overflow."""
    position = problem.dice.randrange(len(problem.operands))
    array = problem.operands[position]
    if kind_of(array.dtype) not in "fc":
        return
    limits = min(map(ml_dtypes.finfo, (array.dtype, np.dtype(problem.dtype))), key=lambda own: own.maxexp)
    if problem.happens(0.5, "tiny"):
        power = limits.minexp - problem.dice.randrange(limits.nmant)
    elif problem.dtype == "float16" and problem.options.get("precision") != "fp16" and not problem.derivative:
        power = 14  # Its sums are taken in float32, so only the result may overflow.
        problem.traits.add("huge")
    else:
        power = max(0, limits.maxexp - 6 - 2 * len(problem.operands) - volume.bit_length())
        problem.traits.add("huge")
    wide = array.astype(complex if array.dtype.kind == "c" else float)
    problem.operands[position] = np.asarray(wide * 2.0**power).astype(array.dtype)


def _types(problem, takes_options):
    """Each operand's. The problem's own follows from them as in NumPy, unless an option names it."""
    dice, count = problem.dice, len(problem.terms)
    if takes_options and not problem.derivative and problem.happens(0.15):
        problem.options["semiring"] = semiring = dice.choice(SEMIRINGS)
        choices = [*FLOATS[:4], "float32", "float64", *["int64"] * (semiring != "log-sum-exp")]
        problem.dtype = "bool" if semiring == "or-and" else dice.choice(choices)
        return [problem.dtype] * count
    is_exact = not problem.derivative and problem.happens(0.12)
    dtype = problem.dtype = dice.choice(INTEGERS if is_exact else (*FLOATS, "float32", "float64"))
    types, takes_dtype = [dtype] * count, problem.front not in ("tensordot", "transpose")
    if count > 1 and dtype in WIDER and problem.happens(0.15, "mixed"):
        types[dice.randrange(count)] = problem.dtype = WIDER[dtype]
    elif takes_dtype and dtype in WIDER and problem.happens(0.1, "widened"):
        problem.options["dtype"] = problem.dtype = WIDER[dtype]
    elif takes_dtype and problem.front != "gemm" and dtype in NARROWER and problem.happens(0.1, "narrowed"):
        problem.dtype = NARROWER[dtype]
        problem.options |= {"dtype": problem.dtype, "casting": dice.choice(["same_kind", "unsafe"])}
    return types


def _options(problem, volume):
    dice, count, options = problem.dice, len(problem.terms), problem.options
    path = [tuple(dice.sample(range(left), 2)) for left in range(count, 1, -1)] or [(0,)]
    # A limit sends a call of contract to the planner, and a low one makes it slice.
    low = max(dice.choice([1024, 1536]), volume * np.dtype(problem.dtype).itemsize // dice.choice([1, 4, 16]))
    for name, chance, choices in (
        ("optimize", 0.3, [False, "greedy", "optimal", "hq", path, path]),
        ("memory_limit", 0.25, ["1TiB", low, low]),
        ("precision", 0.08, ["tf32", "bf16", "fp16"]),
        ("device", 0.1, ["cpu"]),
        ("engine", 0.05, ["cpu"]),
        ("tune", 0.003, [True]),
        ("order", 0.3, ["F", "any"]),
        (
            "conj",
            0.5 if kind_of(problem.dtype) == "c" else 0.03,
            [tuple(n for n in range(count) if problem.happens(0.5))],
        ),
    ):
        if problem.happens(chance):
            options[name] = dice.choice(choices)


def _scalar(problem):
    kind = kind_of(problem.dtype)
    return problem.dice.choice(
        {"b": [0, 1], "f": [0, -1, 2, 0.3, 2**-6], "c": [0, -1, 0.3, 1 - 0.7j]}.get(kind, [0, 2, 3])
    )


def _out(problem, shape, scales):
    dtype, first = problem.dtype, problem.operands[0]
    if first.shape == shape and first.dtype == dtype and problem.happens(0.4, "in place"):
        problem.out = first
    else:
        is_wider = problem.semiring == ORDINARY and dtype in WIDER and problem.happens(0.15, "wider out")
        problem.out = values(problem, shape, WIDER[dtype] if is_wider else dtype)
        if is_wider and "dtype" not in problem.options and problem.front != "matmul":
            problem.dtype = WIDER[dtype]
    if scales and problem.happens(0.6):
        problem.beta = problem.dice.choice([1, _scalar(problem)])
    if problem.out is not first:
        if not problem.beta and kind_of(problem.out.dtype) in "fc":
            problem.out[...] = np.nan
        elif "specials" in problem.traits:
            _plant_specials(problem, problem.out)
        problem.out = _laid_out(problem, problem.out)


def _laid_out(problem, array):
    if not problem.in_torch and array.dtype.name != "bfloat16" and problem.happens(0.02, "swapped"):
        return array.astype(array.dtype.newbyteorder())
    if problem.happens(0.3, "strided"):
        return scattered(problem.rng, array, negative=not problem.in_torch)
    return array.copy("F" if problem.happens(0.2) else "C")


@np.errstate(all="ignore")
def draw(seed, number):
    dice = random.Random(f"{seed} {number}")
    front = dice.choice(FRONTS)
    problem = Problem(front, *_subscripts(dice, front), dice, np.random.default_rng([seed, number]))
    problem.in_torch, takes_options = problem.happens(0.5), front in ("contract", "plan")
    if problem.in_torch and problem.happens(0.55):
        problem.derivative = dice.choice(["reverse", "reverse", "forward"])
    extents, types = _extents(problem), _types(problem, takes_options)
    problem.happens(0.6 if "long" in problem.traits else 0.02, "equal")
    may_broadcast = {"matmul": "ab", "tensordot": "", "gemm": ""}.get(front, "abcdef")
    for term, dtype in zip(problem.terms, types):
        ones = [mode for mode in dict.fromkeys(term) if mode in may_broadcast and problem.happens(0.05)]
        problem.operands.append(values(problem, [1 if mode in ones else extents[mode] for mode in term], dtype))
    volume = math.prod(max(1, extent) for extent in extents.values())
    if takes_options:
        _options(problem, volume)
    elif front in ("einsum", "matmul", "gemm") and problem.happens(0.3):
        problem.options["order"] = dice.choice("CF")
    if problem.semiring == ORDINARY and problem.happens(0.15):
        _rescale(problem, volume)
    if problem.happens(0.3, "specials"):
        for array in problem.operands:
            _plant_specials(problem, array)
    problem.operands = [_laid_out(problem, array) for array in problem.operands]

    scales = (takes_options or front == "gemm") and problem.semiring == ORDINARY
    if scales and problem.happens(0.35):
        problem.alpha = _scalar(problem)
    if front not in ("tensordot", "transpose") and not problem.derivative and problem.happens(0.4):
        sizes = list(zip("".join(problem.terms), (n for x in problem.operands for n in x.shape)))
        shape = tuple(np.broadcast_shapes(*((n,) for m, n in sizes if m == mode))[0] for mode in problem.output)
        _out(problem, shape, scales)
    return problem
