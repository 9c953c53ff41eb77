"""The manual's shell and Python blocks, run as a reader would run them."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import doc_blocks
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
RUNNABLE = [page for page in PAGES if not all(block.is_skipped for block in doc_blocks.blocks(page))]
RUNNABLE.remove(ROOT / "docs/how-to/tuning.md")  # test_tuning_page.py runs it, and checks what it stores


def run_page(page, commands, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.delenv("PYTHONPATH")  # a reader has none of the tests' environments
    return commands.python(doc_blocks.__file__, page)


@pytest.mark.slow
@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.stem)
def test_a_page_runs_from_top_to_bottom(page, commands, monkeypatch):
    shutil.copytree(ROOT / "examples", "examples")
    process = run_page(page, commands, monkeypatch)
    assert process.wait(600) == 0, process.out + process.err
    print(process.out, process.err)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_blocks_that_cannot_run_here_have_sound_syntax(page):
    for block in doc_blocks.blocks(page):
        if block.is_skipped and block.language == "python":
            ast.parse(block.code)
        elif block.is_skipped and block.language == "sh":
            subprocess.run(["bash", "-n"], input=block.code, text=True, check=True)


@pytest.mark.parametrize(
    ("last_block", "status"),
    [
        ("```sh\ngrep 7 seven.py\n```", 0),
        ("```sh\nfalse\ntrue\n```", 1),
        ("```python\nassert number == 7\n```", 0),
        ("```python\nassert number == 8\n```", 1),
        ("<!-- test: skip, it fails -->\n```sh\nfalse\n```", 0),
        ("<!-- test: skip -->\n```sh\ntrue\n```", 1),
    ],
)
def test_a_page_fails_with_any_block_that_fails(last_block, status, tmp_path, commands, monkeypatch):
    page = tmp_path / "page.md"
    start = '```python title="seven.py"\nnumber = 7\n```\n```python\nfrom seven import number\n```\n'
    page.write_text(start + last_block)
    run_page(page, commands, monkeypatch).ends_with(status)
