"""The manual's links lead somewhere, and its examples run.

A page's `python` blocks are one program. The line before a block may be `<!-- needs a GPU -->` or
`<!-- not run: the reason -->`. The program starts in a folder that has an export in `hub`.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import torch
from markdown_it import MarkdownIt

from skinny_cli.export import export

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# What a page's examples leave to the reader, on one line.
GIVEN = {
    "CARD.md": "import os; repo_id = 'local/skinny-kernels'; os.environ['LOCAL_KERNELS'] = f'{repo_id}=hub'",
    "targets.md": "import torch, skinny_kernels; x = weight = torch.ones(8, 64, dtype=torch.bfloat16)",
}


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def program(page):
    """The examples that can run here, on the lines where the page has them; empty if there are none."""
    text = page.read_text(encoding="utf-8").splitlines()
    lines = [""] * len(text)
    for block in (token for token in tokens(page) if token.type == "fence" and token.info == "python"):
        first, mark = block.map[0] + 1, text[block.map[0] - 1].strip()
        compile("\n" * first + block.content, page, "exec")
        if not (
            mark.startswith("<!-- not run: ") or (mark == "<!-- needs a GPU -->" and not torch.cuda.is_available())
        ):
            lines[first : block.map[1] - 1] = block.content.splitlines()
    return "\n".join([GIVEN.get(page.name, ""), *lines[1:]]) if any(lines) else ""


def anchors(page):
    """As GitHub makes them from headings."""
    found = tokens(page)
    titles = (found[i + 1].content for i, token in enumerate(found) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    for token in (child for block in tokens(page) for child in block.children or ()):
        url = urlsplit(token.attrs.get("href") or token.attrs.get("src") or "")
        target = page.parent / unquote(url.path) if url.path else page
        has_anchor = url.fragment and target.suffix == ".md"
        if not url.scheme and (not target.exists() or (has_anchor and unquote(url.fragment) not in anchors(target))):
            yield url.geturl()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    assert not list(broken_links(page))


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    if not (source := program(page)):
        pytest.skip("has no Python examples that can run here")
    export(tmp_path / "hub")
    (script := tmp_path / f"{page.name}.py").write_text(source, encoding="utf-8")
    monkeypatch.delenv("SKINNY_KERNELS_STRICT")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(os.path.abspath(path) for path in sys.path))
    subprocess.run([sys.executable, script], cwd=tmp_path, check=True)


def test_faults_in_a_page_are_seen(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# A `title`\n[a](#a-title) [b](page.md#other) [c](gone.md) `[d](code.md)`\n"
        "<!-- not run: why -->\n```python\nskipped\n```\n```python\nkept\n```\n"
    )
    assert list(broken_links(page)) == ["page.md#other", "gone.md"]
    assert program(page).split() == ["kept"] and program(page).splitlines()[7] == "kept"
