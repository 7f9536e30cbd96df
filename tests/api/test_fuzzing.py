"""Whatever the parser and the loader are given, they work or raise an error of ours."""

import json
import random
import warnings

import numpy as np
import pytest
from support.scale import scaled

import tensorops as to
from tensorops.builder import plan_files
from tensorops.core import notation

TOKENS = [*"iijjkkaZ,,,,    ", "->", "->", "...", "...", *".->1_()\t\n\0é\ud800\u00a0", "head", "dim_2", "", "->i"]
VALUES = [None, True, -1, 0, 1, 3, 2**40, 10**30, 1.5, float("nan"), "", "k", "...", "\ud800", "cuda", "cuda:7", "cpu"]
VALUES += ["max", "int8", "bool", "bfloat16", "max-plus", "kernels", "no", [], [1], [0, 0], [[0, 1]], [[-1, ""]], {}]


@pytest.fixture
def dice(rng):
    return random.Random(int(rng.integers(2**32)))


def test_the_parser_accepts_what_numpy_does_with_the_same_meaning(dice):
    accepted = 0
    for _ in range(scaled(20_000, 1_000_000)):
        text = "".join(dice.choices(TOKENS, k=dice.randrange(9)))
        count = text.count(",") + 1 if dice.random() < 0.9 else dice.randrange(4)
        shapes = [tuple(dice.choices([1, 2, 2, 2, 3], k=dice.randrange(4))) for _ in range(count)]
        try:
            terms, output = notation.parse(text, shapes)
            extents = notation.extents_of(terms, shapes)
            ours = tuple(extents[mode] for mode in output)
        except to.TensorOpsError:
            ours = None
        try:
            theirs = np.shape(np.einsum(text, *map(np.zeros, shapes)))
        except (ValueError, TypeError):
            continue
        accepted += 1
        # NumPy stops reading at a NUL.
        assert ours == theirs or "\0" in text, (text, shapes)
    assert accepted > 500


def change_a_value(document, dice):
    node = document
    while True:
        key = dice.choice(list(node)) if isinstance(node, dict) else dice.randrange(len(node))
        if not (isinstance(node[key], dict | list) and node[key] and dice.random() < 0.85):
            break
        node = node[key]
    if dice.random() < 0.1:
        del node[key]
    else:
        node[key] = json.loads(json.dumps(dice.choice(VALUES)))


@pytest.mark.parametrize("half", [0, 1])
def test_a_changed_file_gives_a_working_plan_or_our_own_error(half, dice, tmp_path):
    operands, file, loaded = [np.ones(shape) for shape in ((2, 3), (3, 4), (4,))], tmp_path / "plan.json", 0
    to.plan("ik,kl,l->i", *operands, device="cpu").save(file)
    original = file.read_bytes()
    for _ in range(scaled(1500, 500_000)):
        if dice.random() < 0.25:
            start = dice.randrange(len(original))
            file.write_bytes(
                original[:start] + dice.randbytes(dice.randrange(3)) + original[start + dice.randrange(9) :]
            )
        else:
            document = json.loads(original)
            for _ in range(dice.choice([1, 1, 2, 3])):
                change_a_value(document, dice)
            file.write_text(json.dumps(document | {"checksum": plan_files.checksum(document)}))
        try:
            with warnings.catch_warnings(action="ignore"):
                plan = to.load_plan(file)
                assert np.shape(plan(*operands)) == plan.shape
            loaded += 1
        except to.TensorOpsError:
            pass
    assert loaded > 20
