import shutil
import subprocess

import numpy as np
import pytest

RUNNERS = {
    "best": ["sum-filter", "best"],
    "scalar": ["sum-filter", "scalar"],
    "avx2": ["sum-filter", "avx2"],
    "avx512": ["sum-filter", "avx512"],
    "avx512-simde": ["sum-filter-simde", "avx512"],
    "neon-qemu": ["qemu-aarch64", "sum-filter-aarch64", "neon"],
    "scalar-qemu": ["qemu-aarch64", "sum-filter-aarch64", "scalar"],
}


@pytest.fixture(params=RUNNERS)
def run(request):
    """Takes cases, and yields the output of each from one instruction set."""
    *programs, name = RUNNERS[request.param]
    for program in programs:
        if program != "sum-filter" and not shutil.which(program):
            pytest.skip(f"{program} is missing; it needs the packages of `install-deps test`")

    def outputs(cases):
        done = subprocess.run(
            [*map(shutil.which, programs), name],
            input=b"".join(case.request() for case in cases),
            capture_output=True,
            timeout=300,
        )
        if done.returncode == 77:
            pytest.skip(done.stderr.decode())
        assert done.returncode == 0, done.stderr.decode()
        at = 0
        for case in cases:
            output = np.frombuffer(done.stdout, case.expected.dtype, case.expected.size, at)
            at += output.nbytes
            yield output

    return outputs
