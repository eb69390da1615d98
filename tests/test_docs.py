"""The manual's examples run, and its links and the source's references to it lead somewhere.

A page's Python blocks are one program. A block that starts with `# Sketch` is left out.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import envserver

ROOT = Path(__file__).parents[1]
PAGES = sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))
PAGES += ["README.md", "CHANGELOG.md"]

# These pages need more than a plain run, and have a test of their own.
RUN_ELSEWHERE = {
    "docs/guides/own-env.md": "tests/toolchain/test_tutorial.py",
    "docs/guides/trainers.md": "tests/adapters/test_trainers_page.py",
}
MARKS = {"docs/guides/gpu.md": pytest.mark.gpu}


def program(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return "\n".join(block for block in blocks if not block.startswith("# Sketch"))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=MARKS.get(page, ()))
        for page in PAGES
        if program(page) and page not in RUN_ELSEWHERE
    ],
)
def test_the_examples_run_as_written(page, tmp_path):
    if page in MARKS and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("no CUDA device")
    assert not re.search(r"\bray\b", program(page)), "Ray starts only in test_ray.py's namespaces"
    (tmp_path / "example.py").write_text(program(page))
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stderr.decode()) == (0, "")


def test_a_page_that_is_run_elsewhere_is_named_by_its_test():
    assert all(page in (ROOT / test).read_text() for page, test in RUN_ELSEWHERE.items())


def test_every_link_has_its_file_and_its_heading():
    assert not [
        f"{page}: {target}#{anchor}"
        for page in PAGES
        for target, anchor in links(ROOT / page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in links(ROOT / "README.md")}
    assert [page for page in PAGES if (ROOT / page).resolve() not in linked] == ["README.md"]


def test_every_page_that_the_source_names_exists():
    folders = ["benchmarks", "docker", "envserver", "examples", "native", "tests"]
    files = [*ROOT.glob("*"), *(file for name in folders for file in (ROOT / name).rglob("*"))]
    named = {
        (str(file.relative_to(ROOT)), path)
        for file in files
        if file.is_file() and file.suffix not in (".pyc", ".so")
        for path in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text(errors="ignore"))
    }
    assert len(named) > 10
    assert not [(file, path) for file, path in named if not (ROOT / path).exists()]


def test_the_changelog_begins_with_this_version():
    heading = re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    assert heading == envserver.__version__
    assert f'\nversion = "{heading}"\n' in (ROOT / "pyproject.toml").read_text()
