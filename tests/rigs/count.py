"""Prints the totals of JUnit reports. One that is missing counts as a failure."""

import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree


def outcomes(report: Path) -> Iterator[str]:
    if not report.exists():
        yield "failed"
        return
    for case in ElementTree.parse(report).iter("testcase"):
        marks = {child.tag for child in case}
        if marks & {"failure", "error"}:
            yield "failed"
        else:
            yield "skipped" if "skipped" in marks else "passed"


if __name__ == "__main__":
    totals = Counter(outcome for name in sys.argv[1:] for outcome in outcomes(Path(name)))
    print(", ".join(f"{totals[each]} {each}" for each in ("passed", "failed", "skipped")))
    sys.exit(totals["failed"] > 0)
