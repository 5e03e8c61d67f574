"""Every instruction set must give the bits that NumPy and Python's integers work out."""

import functools
import struct
from dataclasses import dataclass

import numpy as np
import pytest

pytestmark = pytest.mark.sanitize

# In the order of proto/types.h. Elements are handled as their bits.
BITS = {"f32": "u4", "f16": "u2", "bf16": "u2", "f64": "u8", "i32": "u4", "i64": "u8", "u8": "u1"}
REDUCTIONS = ["sum", "mean", "min", "max", "and", "or", "xor", "product"]
BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
INFINITY = {"f32": 0xFF << 23, "f16": 0x1F << 10, "bf16": 0xFF << 7, "f64": 0x7FF << 52}
CANONICAL_NAN = {"f32": 0x7FC00000, "f16": 0x7E00, "bf16": 0x7FC0, "f64": 0x7FF8 << 48}


def decode(bits, dtype):
    """Floating-point bits as the type in which they are summed."""
    if dtype == "bf16":
        return (bits.astype("u4") << 16).view("f4")
    return bits.view(f"f{bits.itemsize}").astype("f8" if dtype == "f64" else "f4")


def encode(values, dtype):
    if dtype == "bf16":
        spacing = np.ldexp(1.0, np.maximum(np.frexp(values)[1], -125) - 8)
        rounded = (np.rint(values / spacing) * spacing).astype("f4")
        bits = (rounded.view("u4") >> 16).astype("u2")
    else:
        bits = values.astype(BITS[dtype].replace("u", "f")).view(BITS[dtype])
    return np.where(np.isnan(values), np.array(CANONICAL_NAN[dtype], bits.dtype), bits)


def reduce_reals(inputs, dtype, reduction, divisor):
    rows = decode(inputs, dtype)
    if reduction in ("sum", "mean", "product"):
        total = functools.reduce(np.multiply if reduction == "product" else np.add, rows)
        return encode(total / rows.dtype.type(divisor) if reduction == "mean" else total, dtype)
    result = rows.min(axis=0) if reduction == "min" else rows.max(axis=0)
    signs = np.signbit(rows)
    negative = signs.any(axis=0) if reduction == "min" else signs.all(axis=0)
    return encode(np.where(negative, -np.abs(result), np.abs(result)), dtype)


def reduce_integers(inputs, dtype, reduction, divisor):
    rows = inputs.view("u1" if dtype == "u8" else f"i{inputs.itemsize}").astype(object)
    combine = {"min": np.minimum, "max": np.maximum, "product": np.multiply} | BITWISE
    result = functools.reduce(combine.get(reduction, np.add), rows)
    if reduction == "mean":
        result = result // divisor
    return (result % 256**inputs.itemsize).astype(inputs.dtype)


@dataclass
class Case:
    dtype: str
    reduction: str
    inputs: np.ndarray
    divisor: int
    misalignment: int = 0
    output_index: int = 0

    def request(self):
        kinds = list(BITS).index(self.dtype), REDUCTIONS.index(self.reduction)
        layout = *self.inputs.shape, self.misalignment, self.output_index
        return struct.pack("7I20x", *kinds, self.divisor, *layout) + self.inputs.tobytes()

    @functools.cached_property
    def expected(self):
        reduce = reduce_reals if self.dtype in INFINITY else reduce_integers
        with np.errstate(all="ignore"):
            return reduce(self.inputs, self.dtype, self.reduction, self.divisor)


def edge_values(dtype):
    sign = 1 << (8 * np.dtype(BITS[dtype]).itemsize - 1)
    magnitudes = [0, 1, 2, 3, sign - 1]
    if dtype in INFINITY:
        infinity = INFINITY[dtype]
        least_normal = infinity & -infinity
        magnitudes += [least_normal - 1, least_normal, infinity - 1, infinity, infinity + 1]
    return np.array(magnitudes + [sign | each for each in magnitudes], BITS[dtype])


def random_inputs(random, dtype, shape):
    """Each column is of one kind, so that NaNs and huge values do not swamp the others."""
    bits = np.dtype(BITS[dtype])
    anything = random.integers(0, np.iinfo(bits).max, shape, bits, endpoint=True)
    sign = bits.type(1 << (8 * bits.itemsize - 1))
    kinds = [anything, anything & sign, anything & (sign | bits.type(127))]
    kinds.append(random.choice(edge_values(dtype), shape))
    if dtype in INFINITY:
        kinds += 2 * [encode(random.standard_normal(shape), dtype)]
    return np.choose(random.integers(0, len(kinds), shape[1]), kinds)


def cases_of(random, dtype, reduction):
    edges = edge_values(dtype)
    pairs = np.array(np.meshgrid(edges, edges)).reshape(2, -1)
    yield Case(dtype, reduction, pairs, divisor=2)
    for input_count in range(1, 18):
        for count in (0, random.integers(1, 64), random.integers(400, 700)):
            yield Case(
                dtype,
                reduction,
                random_inputs(random, dtype, (input_count, count)),
                divisor=random.choice([1, input_count, 8 * input_count, 2**32 - 1]),
                misalignment=random.integers(0, 64),
                output_index=random.choice([random.integers(input_count), input_count]),
            )
    if dtype == "f32":  # many inputs are summed in several passes, a stretch at a time
        yield Case(
            dtype, reduction, random_inputs(random, dtype, (20, 17000)), divisor=20, output_index=11
        )
    if BITS[dtype] == "u2":
        every = np.arange(1 << 16, dtype="u2")
        yield Case(dtype, reduction, every[None], divisor=3)
        yield Case(dtype, reduction, np.array([every, np.roll(every, 1500)]), divisor=2)


@pytest.fixture(scope="module")
def cases():
    random = np.random.default_rng(1)
    kinds = [(dtype, reduction) for dtype in BITS for reduction in REDUCTIONS]
    kinds = [kind for kind in kinds if kind[0] not in INFINITY or kind[1] not in BITWISE]
    return [case for kind in kinds for case in cases_of(random, *kind)]


def test_results_match_the_oracle_bit_for_bit(run, cases):
    for case, output in zip(cases, run(cases), strict=True):
        wrong = np.flatnonzero(output != case.expected)
        assert wrong.size == 0, (
            f"{case.reduction} of {case.dtype} {[hex(x) for x in case.inputs[:, wrong[0]]]} with "
            f"divisor {case.divisor} is {output[wrong[0]]:#x}, not {case.expected[wrong[0]]:#x}"
        )


@pytest.mark.parametrize("value", [60000, 2**-24])
def test_f16_means_neither_overflow_nor_underflow(run, value):
    inputs = np.full((4, 333), value, "f2").view("u2")
    [output] = run([Case("f16", "mean", inputs, divisor=4)])
    assert (output.view("f2") == value).all()
