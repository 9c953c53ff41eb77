"""`python doc_blocks.py PAGE` runs a page's code blocks in order, in the working directory.

CONTRIBUTING.md explains the titles and comments that steer it.
"""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from markdown_it import MarkdownIt

_COMMENT = re.compile(r"<!-- test: (skip, \S.*|check|add \S.*?) -->")
_TRAINING = re.compile(r"(\bdistrl )(?:train|learner)( [^#&\n]*)")


@dataclass
class Block:
    line: int
    language: str
    code: str
    file_name: str | None
    comment: str

    @property
    def is_skipped(self):
        return self.comment.startswith("skip")

    def script(self):
        code = self.code.replace("\\\n", " ")
        if self.comment == "check":
            return _TRAINING.sub(r"\1check\2", code)
        if self.comment.startswith("add "):
            return _TRAINING.sub(lambda found: f"{found[0]} {self.comment.removeprefix('add ')} ", code)
        return code


def blocks(page):
    tokens = MarkdownIt().parse(page.read_text("utf-8"))
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type != "fence":
            continue
        comment = ""
        if before and before.content.startswith("<!-- test"):
            found = _COMMENT.fullmatch(before.content.strip())
            assert found, f"{page}:{token.map[0]}: unknown comment {before.content}"
            comment = found[1]
        title = re.search(r'title="(.+?)"', token.info)
        language = token.info.partition(" ")[0]
        if title or language in ("sh", "python"):
            yield Block(token.map[0] + 1, language, token.content, title and title[1], comment)


def run(page):
    # One namespace and no file, as in a notebook.
    notebook = sys.modules["__main__"] = ModuleType("__main__")
    sys.path[0] = ""
    for block in blocks(page):
        if block.is_skipped:
            continue
        print(f"--- {page.name}, line {block.line}", flush=True)
        if block.file_name:
            Path(block.file_name).write_text(block.code, "utf-8")
        elif block.language == "python":
            exec(compile(block.code, f"<{page.name}:{block.line}>", "exec"), vars(notebook))
        else:
            subprocess.run(["bash", "-euo", "pipefail", "-c", block.script()], check=True)


if __name__ == "__main__":
    run(Path(sys.argv[1]))
