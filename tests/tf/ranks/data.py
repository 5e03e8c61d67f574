"""A small problem, of which every rank knows all the data."""

import numpy

import gradsum.keras as hvd

STEPS, BATCH, WORDS, WIDTH = 4, 4, 11, 5


def weights(seed):
    """An embedding, a kernel and a bias."""
    random = numpy.random.default_rng(seed)
    return [random.normal(size=s).astype("float32") for s in ((WORDS, WIDTH), (WIDTH, 1), (1,))]


def joint_batches(passes=1):
    random = numpy.random.default_rng(0)
    rows = STEPS, BATCH * hvd.size() * passes
    tokens = random.integers(WORDS, size=(*rows, 3)).astype("int32")
    return list(zip(tokens, random.normal(size=(*rows, 1)).astype("float32"), strict=True))


def own_batches(passes=1):
    size = hvd.size() * passes
    parts = [hvd.rank() + i * hvd.size() for i in range(passes)]
    return [(x[i::size], y[i::size]) for x, y in joint_batches(passes) for i in parts]


def assert_close(found, wanted, tolerance=2e-5):
    for one, other in zip(found, wanted, strict=True):
        numpy.testing.assert_allclose(one, other, rtol=0, atol=tolerance)


def assert_trained_alike(found, wanted, tolerance=2e-5):
    """Within rounding of one process, and with the same bits on every rank."""
    assert_close(found, wanted, tolerance)
    assert all(abs(a - b).max() > 1e-2 for a, b in zip(found, weights(0), strict=True))
    assert len(set(hvd.allgather_object(b"".join(each.tobytes() for each in found)))) == 1
