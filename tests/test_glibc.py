"""The wheel runs on glibc 2.28, so no program may call what came later. tests/bare-wheel shows that
for real. This quick check reads each function's age from the versions that this glibc has of it."""

import functools
import re
import subprocess

from rigs.programs import BUILD, COMMAND_FOLDERS

OLDEST_MINOR = 28
# Newer headers choose these for calls that older ones also have.
CHOSEN_BY_HEADERS = re.compile(r"__\w+|[fl]?stat(at)?(64)?")


def output_of(*words):
    return subprocess.check_output(words, text=True, timeout=60)


@functools.cache
def added_since_the_floor():
    names, old = set(), set()
    for library in "libc.so.6", "libm.so.6":
        path = output_of("cc", f"-print-file-name={library}").strip()
        symbols = output_of("nm", "--dynamic", "--defined-only", path)
        for name, minor in re.findall(r" (\w+)@+GLIBC_2\.(\d+)", symbols):
            (old if int(minor) <= OLDEST_MINOR else names).add(name)
    return {name for name in names - old if not CHOSEN_BY_HEADERS.fullmatch(name)}


def too_new(file):
    calls = re.findall(r" (\w+)@GLIBC_", output_of("nm", "--dynamic", "--undefined-only", file))
    return added_since_the_floor() & set(calls)


def test_no_program_calls_a_function_that_the_oldest_glibc_lacks():
    files = [BUILD / "worker/lib/libgradsum.so", *BUILD.glob("worker/cuda/*.so")]
    files += [each for folder in COMMAND_FOLDERS for each in (BUILD / folder).glob("gradsum*")]
    assert {file.name: calls for file in files if file.is_file() and (calls := too_new(file))} == {}


def test_such_a_call_is_found(tmp_path):
    (tmp_path / "a.c").write_text("#include <unistd.h>\nint main(void) { return !gettid(); }")
    output_of("cc", "-D_GNU_SOURCE", tmp_path / "a.c", "-o", tmp_path / "a.out")
    assert too_new(tmp_path / "a.out") == {"gettid"}
