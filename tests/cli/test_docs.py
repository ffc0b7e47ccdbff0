"""The manual is current, and its examples run.

A page's Python blocks run in order as one script, and its `litelower` lines as commands. They get
the files of `litelower demo --save .`, with the model also as model.tflite. A block that needs
more has `<!-- not run -->` on the line before it.
"""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.cli import litelower

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GENERATED = runpy.run_path(str(ROOT / "docs" / "generate.py"))["PAGES"]


def blocks(page, *languages):
    pattern = rf"(?<!<!-- not run -->\n)^```(?:{'|'.join(languages)})\n(.*?)^```"
    return re.findall(pattern, page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh", "bash")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("litelower ")]


def each_page(has_examples):
    pages = [page for page in PAGES if has_examples(page)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    litelower("demo", "--save", ".")
    shutil.copy("digits.tflite", "model.tflite")


@each_page(lambda page: blocks(page, "python"))
def test_python_examples(page, scratch):
    Path("example.py").write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    done = subprocess.run(
        [sys.executable, "example.py"], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr


@each_page(commands)
def test_command_examples(page, scratch):
    for arguments in commands(page):
        result = litelower(*arguments)
        assert result.exit_code == ("broken.tflite" in arguments), (arguments, result.stderr)


@pytest.mark.parametrize("name", GENERATED)
def test_generated_pages_are_current(name):
    # Other tests register operators and codes of their own, so a fresh process makes the page.
    script = (
        f"import runpy, sys; sys.stdout.write(runpy.run_path('generate.py')['PAGES']['{name}']())"
    )
    command = [sys.executable, "-X", "utf8", "-c", script]
    fresh = subprocess.check_output(command, cwd=ROOT / "docs", encoding="utf-8")
    assert (ROOT / "docs" / name).read_text(encoding="utf-8") == fresh, "run docs/generate.py"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@each_page(lambda page: True)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_shows_a_real_diagnostic(scratch):
    (shown,) = [block for block in blocks(PAGES[0], "text") if "error[" in block]
    assert shown in litelower("inspect", "broken.tflite").stdout
