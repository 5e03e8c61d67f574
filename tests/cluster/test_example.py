import re
import subprocess

from launch.launchers import run
from rigs.programs import ROOT


def test_the_manuals_c_program_builds_and_averages(build, tmp_path):
    source = re.search(r"```c\n(.*?)```", (ROOT / "docs/reference/c-api.md").read_text(), re.S)[1]
    library = build / "worker/lib"
    flags = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror", f"-I{ROOT}/worker/include"]
    linking = [f"-L{library}", f"-Wl,-rpath,{library}", "-lgradsum"]
    program = str(tmp_path / "example")
    subprocess.run(
        ["cc", *flags, "-xc", "-", "-o", program, *linking], input=source, text=True, check=True
    )

    done = run("gradsum", "run", "--workers", "2", "--servers", "1", "--", program)
    assert sorted(done.stdout.splitlines()) == ["rank 0 has 0.5", "rank 1 has 0.5"], done.stderr
