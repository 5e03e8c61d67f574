import subprocess
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs/reference/settings.md"


def test_the_manual_lists_the_table_of_settings():
    printed = subprocess.check_output(["print-settings-manual"], timeout=60)
    assert MANUAL.read_bytes() == printed, (
        "run: build/tests/settings/print-settings-manual > docs/reference/settings.md"
    )
