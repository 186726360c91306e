"""The manual's code runs, its links lead somewhere, and what is generated in it is up to date."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import write_ops_reference

import fourfold as ff
from fourfold.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Its program is meant to fail, and test_checker.py compares the error with the page's.
WITH_CODE = [page for page in PAGES if "```python" in page.read_text("utf-8") and page.stem != "debugging"]
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """As a reader's working folder, whose modules are forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    before = set(sys.modules)
    with ff.device("interpreter"):
        yield tmp_path
    for name in sys.modules.keys() - before:
        if any(tmp_path.glob(name.partition(".")[0] + "*")):
            del sys.modules[name]


def run_command(line):
    with pytest.raises(SystemExit) as stopped:
        main(shlex.split(line)[1:])
    assert not stopped.value.code


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.stem)
def test_the_code_runs(page, folder):
    """A block that starts with `# NAME.py` is also added to that file. Shader text must be from an export."""
    names = {"__name__": "__main__"}
    for number, (language, code) in enumerate(_BLOCK.findall(page.read_text("utf-8"))):
        if language == "python":
            if named := re.match(r"# (\w+\.py)\n", code):
                with open(named[1], "a", encoding="utf-8") as file:
                    file.write(code)
            (path := folder / f"_block{number}.py").write_text(code, "utf-8")
            exec(compile(code, path, "exec"), names)
        elif language == "sh" and code.startswith("fourfold compile"):
            run_command(code)
        elif language in ("cuda", "wgsl"):
            (shader,) = folder.glob(f"*/{language}/*")
            assert code in shader.read_text("utf-8")


def anchors(page):
    titles = re.findall(r"^#+ (.*)", _BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    prose = re.sub(r"`[^`]*`", "", _BLOCK.sub("", page.read_text("utf-8")))
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        yield (page.parent / file).resolve() if file else page, anchor


def test_links_lead_somewhere():
    broken = [
        (page.name, target.name, anchor)
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_every_page_is_listed():
    listed = {target for page in (PAGES[0], ROOT / "docs" / "ops.md") for target, _ in links(page)}
    assert set(PAGES[1:]) - listed == set()


def test_the_reference_is_up_to_date():
    is_current = write_ops_reference.PAGE.read_text("utf-8") == write_ops_reference.text()
    assert is_current, "run scripts/write_ops_reference.py"
