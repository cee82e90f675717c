"""The code in README.md and docs/ runs, the examples run, and the manual's links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import thunder_amp

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# NeMo's examples need environments of their own, and run in its lanes.
EXAMPLES = [path for path in sorted(ROOT.glob("examples/*.py")) if not re.search("nemo|automodel", path.name)]


def code_of(page):
    """The page's Python blocks as one program. A block fenced as `python notest` needs a GPU or other processes."""
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


def run(script, directory, *arguments):
    done = subprocess.run([sys.executable, script, *arguments], cwd=directory, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, tmp_path):
    (tmp_path / "page.py").write_text(code_of(page))
    run("page.py", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_runs(example, tmp_path):
    if example.name != "finetune_gpt2.py":
        assert run(example, tmp_path)
        return
    # It exits with an error unless its losses follow eager's within 2%.
    output = run(example, tmp_path, "--steps", "3", "--length", "4")
    assert re.search(r"= (Inductor|nvFusion)\d+\(.*\n(  # .*\n)*  # .*convert_element_type", output)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, heading in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in thunder_amp.__all__ if f"`{name}" not in reference] == []
