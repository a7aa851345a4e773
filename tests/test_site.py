import re
from urllib.parse import unquote

import nbformat
import pytest
from conftest import ROOT
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from scalpel_utils._internal.command.cli import main


def test_the_published_site_is_whole_and_needs_no_network(tmp_path):
    assert main(["site", "--out", str(tmp_path)]) == 0
    pages = {path.name: path.read_text(encoding="utf-8") for path in tmp_path.iterdir()}
    for source in (ROOT / "results" / "demo" / "notebooks").glob("*.ipynb"):
        page, cells = pages[f"{source.stem}.html"], nbformat.read(source, 4).cells
        prose = "".join(cell.source for cell in cells if cell.cell_type == "markdown")
        assert f'href="{source.stem}.html"' in pages["index.html"]
        assert page.count('display="block"') == prose.count("$$") // 2
        assert page.count("<img") == source.read_text(encoding="utf-8").count('"image/png"')
        assert "SCALPEL_REPOSITORY" not in page, "a reader has nothing to install"
        assert not re.search(r">\\[a-zA-Z]+</m", page), "LaTeX that was not understood"
    for page in pages.values():
        assert not re.search(r'<script|<link|src="(?!data:)', page)
        assert set(map(unquote, re.findall(r'href="(?!https:)([^"]*)', page))) <= pages.keys()


def test_printed_text_stays_text(tmp_path):
    text = "<script>alert(1)</script>"
    outputs = [new_output("stream", text=text), new_output("display_data", {"text/markdown": text})]
    cells = [new_markdown_cell("# A & B"), new_code_cell(repr(text), outputs=outputs)]
    (tmp_path / "notebooks").mkdir()
    nbformat.write(new_notebook(cells=cells), tmp_path / "notebooks" / "my #1.ipynb")
    assert main(["site", str(tmp_path)]) == 0
    page = (tmp_path / "site" / "my #1.html").read_text()
    assert (page.count("&lt;script&gt;"), page.count("<script")) == (3, 0)
    assert 'href="my%20%231.html">A &amp; B' in (tmp_path / "site" / "index.html").read_text()


@pytest.mark.parametrize("content", [None, "", '{"cells": [', "[]", '{"nbformat": 4}'])
def test_missing_or_damaged_notebooks_get_one_line(tmp_path, capsys, content):
    (tmp_path / "notebooks").mkdir()
    if content is not None:
        (tmp_path / "notebooks" / "00.ipynb").write_text(content)
    assert main(["site", str(tmp_path)]) == 2
    assert capsys.readouterr().err.count("\n") == 1
    assert not (tmp_path / "site").exists()
