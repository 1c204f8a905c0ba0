"""The manual's examples run and print what it says, and its API page is whole."""

import html
import re
import subprocess
import sys
from pathlib import Path

import pytest

from sb3_a2c_variants import A3C, A2CVariant

ROOT = Path(__file__).parent.parent
# A text block right after an example is what it prints.
EXAMPLE = re.compile(r"^```python\n(?P<code>.*?)^```\n(?:\n```text\n(?P<output>.*?)^```)?", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
END_OF_EXAMPLE = "\f"


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def script_of(text):
    """The examples on the lines where the page has them, so that a traceback's line numbers are the page's."""
    script = ""
    for example in EXAMPLE.finditer(text):
        script += "\n" * (text.count("\n", 0, example.start("code")) - script.count("\n"))
        script += f"{example['code']}print(end={END_OF_EXAMPLE!r})\n"
    return script


@pytest.mark.parametrize("page", [each for each in PAGES if script_of(each.read_text())], ids=name_of)
def test_the_examples_run_in_order_and_print_what_the_page_shows(page, tmp_path):
    # A process of its own, as a reader has: examples start workers, register environments and pickle their classes.
    script = tmp_path / "example.py"
    script.write_text(script_of(page.read_text()))
    run = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr

    shown = [example["output"] for example in EXAMPLE.finditer(page.read_text())]
    printed = run.stdout.split(END_OF_EXAMPLE)
    assert [None if expected is None else output for expected, output in zip(shown, printed, strict=False)] == shown


def test_the_tutorial_shows_the_output_of_every_example():
    outputs = [example["output"] for example in EXAMPLE.finditer((ROOT / "docs/tutorial.md").read_text())]
    assert outputs and all(outputs)


@pytest.mark.parametrize("page", ["README.md", "CHANGELOG.md"])
def test_links_outside_the_manual_lead_somewhere(page):
    """mkdocs checks those inside it."""
    targets = re.findall(r"\]\((?!\w+:|#)([^)#\s]+)", EXAMPLE.sub("", (ROOT / page).read_text()))
    assert [target for target in targets if not (ROOT / target).exists()] == []


def test_the_api_page_describes_every_argument(tmp_path):
    pytest.importorskip("mkdocstrings")
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--quiet", "--site-dir", tmp_path], cwd=ROOT, check=True)
    page = (tmp_path / "reference/api.html").read_text()
    text = " ".join(html.unescape(re.sub(r"<[^>]+>", "", page)).split())
    described = set(re.findall(r"<b><code>(\w+)</code></b>", page.partition('id="checkpoints"')[0]))
    assert described >= A2CVariant.argument_names() | A3C.argument_names()
    docs = A3C.settings_class.declared("doc")
    assert [name for name, doc in docs.items() if doc.replace("``", "") not in text] == []
