"""finish.py FOLDER TOOLS completes the unpacked wheel in FOLDER, after auditwheel has repaired it.

TOOLS is the conda environment that the wheel was built in.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

IN_GPU_MODULES = {"libcudart_static.a", "libstdc++.a", "libgcc_eh.a"}
GNU_LICENCES = [Path("/usr/share/common-licenses", name) for name in ("GPL-3", "LGPL-2.1")]


def patchelf(*words: str | Path) -> str:
    return subprocess.check_output(["patchelf", *words], text=True)


def needs(file: Path, folder: Path) -> set[Path]:
    """The libraries in `folder` that are loaded with `file`."""
    direct = {folder / name for name in patchelf("--print-needed", file).split()}
    return {each for one in direct if one.exists() for each in (one, *needs(one, folder))}


def restore_commands(wheel: Path, data: Path) -> None:
    """auditwheel moves the commands into site-packages, behind Python scripts that cannot find them
    after `pip install --user`. They belong in bin/, where they find Python and their modules. The
    way from there to site-packages varies, so they get their own copy of the libraries."""
    carried = wheel / "gradsum.libs"
    shutil.copytree(carried, data / "data/lib/gradsum/libraries")
    for command in (wheel / "gradsum.scripts").iterdir():
        patchelf("--force-rpath", "--set-rpath", "$ORIGIN/../lib/gradsum/libraries", command)
        command.replace(data / "scripts" / command.name)
    for library in set(carried.iterdir()) - needs(wheel / "gradsum/libgradsum.so", carried):
        library.unlink()


def owners(names: set[str], tools: Path) -> dict[str, tuple[str, list[Path]]]:
    """For those of these files that it finds, their package and that package's licence files."""
    found = {}
    for record in sorted(tools.glob("conda-meta/*.json")):
        package: dict[str, Any] = json.loads(record.read_text())
        files = [tools / name for name in package["files"]]
        texts = [*Path(package["extracted_package_dir"]).glob("info/licenses/**/*")]
        texts += [file for file in files if file.is_relative_to(tools / "share/licenses")]
        for name in names & {file.name for file in files if not file.is_symlink()}:
            found[name] = f"conda-forge's {record.stem} ({package['license']})", texts
    for package_file in tools.glob("debian/*.deb"):
        texts = [tools / "debian/usr/share/doc" / package_file.name.split("_")[0] / "copyright"]
        contents = subprocess.check_output(["dpkg-deb", "--contents", package_file], text=True)
        for name in names & set(re.findall(r"^-.*/(.*)", contents, re.M)):
            found[name] = f"Debian's {package_file.stem}", texts
    return found


def licences(names: set[str], tools: Path) -> str:
    found = owners(names, tools)
    sections = ["This wheel carries the libraries below. Each package's recipe names its source.\n"]
    for name in sorted(names):
        package, files = found.get(name, ("", []))
        texts = [file.read_text(errors="replace") for file in sorted(files) if file.is_file()]
        if not texts and "GCC-exception" not in package:
            sys.exit(f"finish.py: found no licence for {name}; remove {tools}, and build again")
        sections += [f"==== {name}, from {package}\n", *texts]
    for file in GNU_LICENCES:
        sections += [f"==== {file.name}, to which some of the above refer\n", file.read_text()]
    return "\n".join(sections)


def main(wheel: Path, tools: Path) -> None:
    (data,), (information,) = wheel.glob("*.data"), wheel.glob("*.dist-info")
    # auditwheel has put a hash into each name.
    names = {re.sub(r"-[0-9a-f]{8}\.", ".", each.name) for each in wheel.glob("gradsum.libs/*")}
    for module in data.glob("data/lib/gradsum/*.so"):
        patchelf("--remove-rpath", module)  # which names the builder's CUDA
        names |= IN_GPU_MODULES
    (information / "licenses").mkdir(exist_ok=True)
    (information / "licenses/CARRIED.txt").write_text(licences(names, tools))
    restore_commands(wheel, data)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
