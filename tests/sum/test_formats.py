"""The wire formats, on every instruction set, against NumPy."""

import functools
import struct
from dataclasses import dataclass

import numpy as np
import pytest

from sum import onebit
from sum.test_kernels import decode, encode, random_inputs

pytestmark = pytest.mark.sanitize

WIRES = ["f32", "bf16", "f16", "int8", "onebit", "int4"]  # in the order of proto/wire.h
BLOCK = np.dtype([("scale", "u2"), ("levels", "i1", (16, 4))])
INT4_BLOCK = np.dtype([("scale", "u2"), ("levels", "u4", (2, 4))])
NIBBLES = 4 * np.arange(8, dtype="u4")[:, None]
SPECIALS = {127: np.inf, -127: -np.inf, -128: np.nan}


def scramble(bits):
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


def draws(seed, offset, blocks):
    each = [scramble((scramble(seed) + offset + 64 * i) % 2**64) % 2**32 for i in range(blocks)]
    return np.array(each, "u4")


def noise(seed, offset, blocks):
    bits = (draws(seed, offset, blocks)[:, None] + np.arange(64, dtype="u4")) * np.uint32(
        0x9E3779B1
    )
    return (bits ^ bits >> 15) * np.uint32(0x85EBCA6B) >> 9


def pack_int4(rows, random_bits):
    largest = np.abs(rows).max(axis=1)
    scales = ((largest / np.float32(7)).view("u4") >> 16) + 1
    levels = ((rows / (scales << 16).view("f4")[:, None] * 2**23).astype("i8") + random_bits) >> 23
    blocks = np.empty(len(rows), INT4_BLOCK)
    blocks["scale"] = scales
    blocks["levels"] = ((levels.reshape(-1, 2, 8, 4) & 15) << NIBBLES).sum(axis=2)
    blocks[largest < 2.0**-110] = 0, 0
    blocks[~np.isfinite(largest)] = 0x7FC0, 0
    return blocks


def pack(values, wire, seed=0, offset=0):
    if wire not in ("int8", "onebit", "int4"):
        return encode(values, wire)
    rows = np.pad(values, (0, -len(values) % 64)).reshape(-1, 64)
    if wire == "onebit":
        return onebit.pack(rows, draws(seed, offset, len(rows)))
    if wire == "int4":
        return pack_int4(rows, noise(seed, offset, len(rows)))
    finite = np.where(np.isfinite(rows), rows, 0)
    scales = decode(np.arange(0x7F80, dtype="u2"), "bf16")
    chosen = np.searchsorted(scales.astype("f8") * 126, np.abs(finite).max(axis=1))
    quotients = finite / np.where(chosen, scales[chosen], 1)[:, None]
    levels = ((quotients * 2**23).astype("i8") + noise(seed, offset, len(rows))) >> 23
    for level, value in SPECIALS.items():
        levels[np.isnan(rows) if np.isnan(value) else rows == value] = level
    blocks = np.empty(len(rows), BLOCK)
    blocks["scale"] = chosen | ~np.isfinite(rows).all(axis=1) << 15
    blocks["levels"] = levels.reshape(-1, 4, 16).transpose(0, 2, 1)
    return blocks


def unpack(packed, wire):
    if wire == "int4":
        levels = (packed["levels"][:, :, None] << 28 - NIBBLES).view("i4") >> 28
        return (
            levels.reshape(-1, 64).astype("f4") * decode(packed["scale"], "bf16")[:, None]
        ).ravel()
    if wire == "onebit":
        return onebit.unpack(packed).ravel()
    if wire != "int8":
        return decode(packed, wire)
    levels = packed["levels"].transpose(0, 2, 1).reshape(-1, 64)
    values = levels * decode(packed["scale"] & 0x7FFF, "bf16")[:, None]
    for level, value in SPECIALS.items():
        values[levels == level] = value
    return values.ravel()


@dataclass
class Case:
    inputs: list[np.ndarray]
    count: int
    source: str
    target: str
    divisor: int = 1
    seed: int = 0
    offset: int = 0
    misalignment: int = 0

    def request(self):
        kinds = 0, int(self.divisor > 1), self.divisor
        layout = len(self.inputs), self.count, self.misalignment, len(self.inputs)
        wires = WIRES.index(self.source), WIRES.index(self.target)
        header = struct.pack("<7I2H2Q", *kinds, *layout, *wires, self.seed, self.offset)
        return header + b"".join(each.tobytes() for each in self.inputs)

    @functools.cached_property
    def expected(self):
        with np.errstate(all="ignore"):
            rows = [unpack(each, self.source)[: self.count] for each in self.inputs]
            mean = functools.reduce(np.add, rows) / np.float32(self.divisor)
            return pack(mean, self.target, self.seed, self.offset)


def random_values(random, count):
    """Each block is of one kind: any bits, zeros, or normal numbers of any one size."""
    blocks = count // 64 + 1
    sized = np.ldexp(random.standard_normal((blocks, 64)), random.integers(-152, 128, (blocks, 1)))
    anything = random_inputs(random, "f32", (1, sized.size)).view("f4").reshape(sized.shape)
    with np.errstate(all="ignore"):
        kinds = [anything, 0 * anything, sized.astype("f4"), np.frexp(sized)[0].astype("f4")]
        kinds[1][np.isnan(kinds[1])] = 0
    return np.choose(random.integers(0, len(kinds), (blocks, 1)), kinds).ravel()[:count]


@pytest.fixture(scope="module")
def cases():
    random = np.random.default_rng(2)

    def case(source, target, input_count, count):
        values = [random_values(random, count) for _ in range(input_count)]
        with np.errstate(all="ignore"):
            inputs = [each.view("u4") if source == "f32" else pack(each, source) for each in values]
        keys = map(int, random.integers(0, [2**63, 2**56, 64]))
        return Case(inputs, count, source, target, random.choice([1, input_count]), *keys)

    return [
        case(source, target, input_count, count)
        for wire in WIRES[1:]
        for source, target, input_count in [("f32", wire, 1), (wire, "f32", 1), (wire, wire, 5)]
        for count in (0, 1, 63, 64, 65, 30011)
    ]


def test_results_match_the_oracle_bit_for_bit(run, cases):
    for case, output in zip(cases, run(cases), strict=True):
        wrong = np.flatnonzero(output != case.expected)
        assert wrong.size == 0, f"{case.source} to {case.target}, {wrong[0]} of {case.count}"


def test_int8_is_unbiased_and_its_errors_are_unrelated(run):
    trials = 4000
    values = np.random.default_rng(3).standard_normal(64).astype("f4") ** 3
    values[5] = 0
    repeated = np.tile(values, trials).view("u4")
    outputs = run([Case([repeated], repeated.size, "f32", "int8", seed=seed) for seed in (0, 1)])
    one, other = (unpack(each, "int8").reshape(trials, 64) - values for each in outputs)

    step = np.abs(values).max() / 125
    assert np.abs(one).max() < step and not one[:, 5].any()
    assert np.abs(one.mean(axis=0)).max() < 4 * step / 2 / trials**0.5
    # Between elements of a block, and between two seeds.
    varying = np.hstack([one, other])[:, np.tile(one.std(axis=0) > step / 5, 2)]
    assert np.abs(np.triu(np.corrcoef(varying.T), 1)).max() < 6 / trials**0.5


def test_onebit_keeps_signs_exactly_and_rounds_the_rest_nearly_without_bias(run):
    trials, random = 2000, np.random.default_rng(4)
    signs = random.choice([-1.5, 1.5], 64).astype("f4")
    values = np.zeros(64, "f4")
    values[:2] = 1, 0.5  # the hardest kind of block
    inputs = [each.view("u4") for each in (signs, np.tile(values, trials))]
    outputs = run([Case([each], each.size, "f32", "onebit") for each in inputs])
    kept, rounded = (unpack(each, "onebit") for each in outputs)

    assert kept.tolist() == signs.tolist()
    errors = rounded.reshape(trials, 64) - values
    assert np.abs(errors.mean(axis=0)).max() < 0.015
    assert np.linalg.norm(errors, axis=1).mean() / np.linalg.norm(values) < 0.8


def test_int4_is_unbiased_and_keeps_zeros(run):
    trials = 2000
    values = np.random.default_rng(5).standard_normal(64).astype("f4") ** 3
    values[5] = 0
    repeated = np.tile(values, trials).view("u4")
    (output,) = run([Case([repeated], repeated.size, "f32", "int4")])
    errors, step = unpack(output, "int4").reshape(trials, 64) - values, np.abs(values).max() / 6.9
    assert np.abs(errors).max() < step and not errors[:, 5].any()
    assert np.abs(errors.mean(axis=0)).max() < 4 * step / 2 / trials**0.5
