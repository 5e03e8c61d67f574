"""The wire format onebit in NumPy, for rows of 64 elements. Sums have the kernels' order."""

import numpy as np

BLOCK = np.dtype([("scale", "u2"), ("rotation", "u2"), ("signs", "u2", 4)])
PLACES = np.arange(64)


def negated(rows, signs):
    is_set = signs[:, PLACES % 4] >> (PLACES // 4) & 1
    return np.where(is_set, -rows, rows)


def signs_of_turn(rotations, turn):
    bits = rotations.astype("u8") * np.uint64(2) + np.uint64(turn)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return bits.view("u2").reshape(-1, 4)


def hadamard(rows):
    rows = rows / np.float32(8)
    for span in 1, 2, 4, 8, 16, 32:
        partners = rows[:, PLACES ^ span]
        rows = np.where(PLACES & span, partners - rows, rows + partners)
    return rows


def totals(rows):
    even, odd = np.add.accumulate(rows.reshape(-1, 8, 2, 4), axis=1)[:, -1].transpose(1, 0, 2)
    a, b, c, d = (even + odd).T
    return (a + b) + (c + d)


def pack(rows, draws):
    magnitudes = np.abs(rows).view("u4")
    is_kept = (magnitudes == magnitudes[:, :1] & 0xFFFF0000).all(axis=1)
    rotations = np.where(is_kept, 0, 1 + draws % 0xFFFF)
    turned = rows
    for turn in 0, 1:
        turned = hadamard(negated(turned, signs_of_turn(rotations, turn)))
    means = totals(np.abs(turned) / np.float32(64))
    scales = totals(turned * (np.float32(1 / 64) / means)[:, None] * turned)
    scales = np.where(is_kept, np.abs(rows[:, 0]), np.where(means < 2.0**-110, 0, scales))
    is_negative = np.signbit(np.where(is_kept[:, None], rows, turned)).reshape(-1, 16, 4)

    blocks = np.empty(len(rows), BLOCK)
    blocks["scale"] = (scales.view("u4") + 0x8000) >> 16
    blocks["rotation"] = rotations
    blocks["signs"] = (is_negative << np.arange(16)[:, None]).sum(axis=1)
    blocks[~np.isfinite(scales)] = 0x7FC0, 0, 0
    return blocks


def unpack(blocks):
    scales = (blocks["scale"].astype("u4") << 16).view("f4")
    turned = rows = negated(scales[:, None].repeat(64, axis=1), blocks["signs"])
    for turn in 1, 0:
        turned = negated(hadamard(turned), signs_of_turn(blocks["rotation"], turn))
    return np.where(blocks["rotation"][:, None], turned, rows)
