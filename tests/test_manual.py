"""The code in README.md and docs/ and the examples run and print what they show, and the links lead somewhere.

A page's `python` blocks are one program, and its `text` blocks are parts of that program's output. A block fenced as
`python notest` needs a GPU, a download or other processes, and one fenced as `text notest` differs between machines.
An example shows its output at the end of its docstring. In shown output, `...` stands for anything.
"""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import thunder_amp
from thunder_amp._jit.options import OUR_OPTIONS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# NeMo's examples need environments of their own, and run in its lanes.
EXAMPLES = [path for path in sorted(ROOT.glob("examples/*.py")) if not re.search("nemo|automodel", path.name)]

# The manual's traces leave out the imports and the comments that quote a source line.
LEFT_OUT = re.compile(r"^(import \w+| *# \S+\.py:\d+:.*)$", re.MULTILINE)
# Measured values depend on the CPU, and line numbers on the release of torch.
MEASURED = re.compile(r"\d+\.\d+(e[+-]\d+)?|(?<=\.py:)\d+")
# What an example counts depends on the release of transformers too.
ANY_NUMBER = re.compile(r"\b\d+(\.\d+)?(e[+-]\d+)?")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def run(script, directory, *arguments):
    """Its output. Nothing may run eagerly, unless the script catches the warning that says so."""
    environment = {**os.environ, "COLUMNS": "200", "PYTHONIOENCODING": "utf-8"}
    command = [sys.executable, script, *arguments]
    done = subprocess.run(command, cwd=directory, env=environment, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    assert not re.search("FallbackWarning|UnguardedValueWarning|CompilationLimitWarning", done.stderr), done.stderr
    return done.stdout


def is_part_of(output, shown, varying=MEASURED):
    def words(text):
        return " ".join(varying.sub("N", LEFT_OUT.sub("", text)).split())

    parts = [re.escape(words(part)) for part in shown.split("...")]
    return re.search(".*?".join(parts), words(output)) is not None


def test_shown_output_is_compared_word_for_word():
    output = "import torch\n  # /a/b.py:12: code\nt0 = cast(x)\nt1 = mm(t0)\n2 casts, error 1.5e-03\n"
    assert is_part_of(output, "t0 = cast(x)\nt1 = mm(t0)")
    assert is_part_of(output, "t0 = cast(x)\n...\n2 casts, error 2.5e-03")
    assert not is_part_of(output, "t0 = cast(x)\n2 casts")
    assert not is_part_of(output, "3 casts")


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_code_on_a_page_prints_what_the_page_shows(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    output = run("page.py", tmp_path)
    for shown in blocks(page, "text"):
        assert is_part_of(output, shown), f"{page.name} shows\n{shown}\nbut its code prints\n{output}"


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_prints_what_it_shows(example, tmp_path):
    # The fine-tuning exits with an error unless its losses follow eager's within 2%.
    is_training = example.name == "finetune_gpt2.py"
    output = run(example, tmp_path, *(["--steps", "3", "--length", "4"] if is_training else []))
    _, shown = ast.get_docstring(ast.parse(example.read_text(encoding="utf-8"))).split("It prints:\n")
    assert is_part_of(output, shown, ANY_NUMBER), f"{example.name} shows\n{shown}\nbut it prints\n{output}"
    if is_training:
        assert re.search(r"= (Inductor|nvFusion)\d+\(.*\n(  # .*\n)*  # .*convert_element_type", output)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    def prose(path):
        return re.sub(r"(?s)```.*?```", "", path.read_text(encoding="utf-8"))

    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_readme_leads_to_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in readme] == []


def test_the_architecture_names_every_package_and_no_file_that_is_gone():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    named = set(re.findall(r"`([\w/]+(?:\.py|/))`", page))
    files = [
        f"/{path.relative_to(ROOT).as_posix()}"
        for top in ("thunder_amp", "tests")
        for path in (ROOT / top).rglob("*.py")
    ]
    assert [name for name in named if not any(f"/{name}" in file for file in files)] == []
    parts = {re.match(r"/thunder_amp/([^/]+/?)", file)[1] for file in files if file.startswith("/thunder_amp/")}
    assert parts - named == set()


def test_the_reference_has_every_public_name_and_option():
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in (*thunder_amp.__all__, *OUR_OPTIONS) if f"`{name}" not in reference] == []
