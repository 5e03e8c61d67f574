import json
import os
import shutil
import subprocess

from rigs.programs import ROOT

PROJECT = """
project('probe', 'c')
found = meson.get_compiler('c').has_header('late.h', args: '-I' + meson.source_root())
message(found ? 'late.h is there' : 'late.h is missing')
"""


def test_a_build_folder_finds_what_was_installed_since_it_was_made(tmp_path):
    """As Gloo is by tests/run, after deploy/quickstart has made the folder."""
    (tmp_path / "tests/rigs").mkdir(parents=True)
    script, folder = shutil.copy(ROOT / "tests/rigs/build", tmp_path / "tests/rigs"), tmp_path / "b"
    (tmp_path / "meson.build").write_text(PROJECT)

    def output_of(*words):
        environment = os.environ | {"CC": "cc"}
        return subprocess.check_output(words, text=True, timeout=120, env=environment)

    assert "late.h is missing" in output_of(script, folder, "-Dwerror=true")
    (tmp_path / "late.h").touch()
    assert "late.h is there" in output_of(script, folder)
    options = json.loads(output_of("meson", "introspect", "--buildoptions", folder))
    assert {option["name"]: option["value"] for option in options}["werror"] is True
