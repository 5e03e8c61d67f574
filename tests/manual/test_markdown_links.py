"""The relative links of the project's Markdown files, with anchors as GitHub makes them."""

import re
from collections import Counter

from rigs.programs import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("tests/**/README.md")]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    names = Counter(re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings)
    return {f"{name}-{n}" if n else name for name, count in names.items() for n in range(count)}


def links(page):
    """Each relative link as it is written, with the file and the anchor that it names."""
    for link in re.findall(r"\]\((?!\w+:)([^)]*)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield link, (page.parent / path).resolve() if path else page, anchor


def broken_links(page):
    return [
        link
        for link, file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


def test_every_link_and_anchor_resolves():
    assert not [f"{page}: {link}" for page in PAGES for link in broken_links(page)]


def test_the_readme_links_to_every_page_of_the_manual():
    listed = {file for _, file, _ in links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/**/*.md")) - listed == set()


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `b`: c's\n```\n# comment\n```\n"
        "[1](#a-b-cs) [2](page.md#comment) [3](gone.md) [4](https://example.org)\n"
    )
    assert broken_links(page) == ["page.md#comment", "gone.md"]
