"""`scalpel site`: executed notebooks as plain web pages, which need no script and no network."""

import html
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import nbformat
from latex2mathml.converter import convert
from markdown_it import MarkdownIt
from mdit_py_plugins.dollarmath import dollarmath_plugin
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from ..base.errors import InputError
from ..base.files import write_text
from ..base.folders import results_folder

TITLE = "PrivacyScalpel's notebooks"
_INTRODUCTION = """
Language models memorise e-mail addresses. [PrivacyScalpel](https://arxiv.org/abs/2503.11232)
finds the layer that represents them, trains a sparse autoencoder there, and edits its latents while
the model generates. These notebooks are an independent reimplementation, with their outputs from
one run. Read them in order, or go straight to the question that interests you.
"""
_STYLE = """
body { font: 17px/1.55 system-ui, sans-serif; color: #1c1c1c; background: white;
       max-width: 58rem; margin: auto; padding: 1rem; }
nav { display: flex; justify-content: space-between; gap: 1rem; margin: 1rem 0; }
pre { font-size: 14px; padding: 0.7rem; background: #f5f5f5; overflow-x: auto; }
.output, .math.block { overflow-x: auto; margin: 0.7rem 0; }
.output > pre.text { background: none; border-left: 3px solid #ccc; }
img { max-width: 100%; }
table { border-collapse: collapse; font-size: 15px; display: block; overflow-x: auto; }
th, td { padding: 0.25rem 0.6rem; border-bottom: 1px solid #ddd; text-align: left; }
.output table { font-size: 13px; }
"""


class Page(NamedTuple):
    file: str
    title: str
    question: str
    body: str


def build_site(results: Path | None, out: Path | None) -> None:
    results = results_folder("demo", results)
    pages = [_page(path) for path in sorted((results / "notebooks").glob("*.ipynb"))]
    if not pages:
        raise InputError(f"{results} has no notebooks/ with executed notebooks. Run them first.")
    out = out.expanduser() if out else results / "site"
    items = "".join(f"<li>{_link(page)}: {html.escape(page.question)}</li>" for page in pages)
    body = f"<h1>{TITLE}</h1>{_markdown(_INTRODUCTION)}<ul>{items}</ul>"
    index = Page("index.html", "Contents", "", body)
    try:
        write_text(out / index.file, _document(TITLE, index.body))
        for number, page in enumerate(pages):
            links = [*pages[max(0, number - 1) : number], index, *pages[number + 1 : number + 2]]
            nav = f"<nav>{''.join(map(_link, links))}</nav>"
            write_text(out / page.file, _document(page.title, nav + page.body + nav))
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}.") from None
    print(f"Open {out / index.file}")


def _page(path: Path) -> Page:
    try:
        cells = nbformat.reads(path.read_text(encoding="utf-8-sig"), 4).cells
    except (OSError, ValueError, AttributeError, nbformat.ValidationError):
        raise InputError(f"{path} is not a readable notebook. Run it again.") from None
    opening = [line for cell in cells[:1] for line in cell.source.splitlines()]
    title = next((line[2:] for line in opening if line.startswith("# ")), path.stem)
    question = next((line.strip("*") for line in opening if line.startswith("**")), "")
    body = "\n".join(part for cell in cells for part in _cell(cell))
    return Page(f"{path.stem}.html", title, question, body)


def _cell(cell: Any) -> Iterator[str]:
    if cell.cell_type == "markdown":
        yield _markdown(cell.source, with_html=True)
    elif cell.cell_type == "code" and "setup" not in cell.metadata.get("tags", []):
        yield f"<pre><code>{_coloured(cell.source, 'python')}</code></pre>"
        yield from (f'<div class="output">{_output(output)}</div>' for output in cell.outputs)


def _output(output: Any) -> str:
    data = output.get("data", {})
    if "image/png" in data:
        return f'<img src="data:image/png;base64,{html.escape(data["image/png"])}" alt="figure">'
    if "text/html" in data:
        # Long column names may break, or a wide table hides its last columns.
        return re.sub(r"<th>\w+</th>", lambda m: m[0].replace("_", "_<wbr>"), data["text/html"])
    if "text/markdown" in data:  # computed, so it can hold a user's text
        return _markdown(data["text/markdown"])
    text = data.get("text/plain") or output.get("text") or output.get("evalue", "")
    return f'<pre class="text">{html.escape(text)}</pre>'


def _markdown(text: str, with_html: bool = False) -> str:
    reader = MarkdownIt("commonmark", {"html": with_html, "highlight": _coloured}).enable("table")
    reader.use(dollarmath_plugin, renderer=_equation)
    return str(reader.render(text))


def _equation(latex: str, options: dict[str, Any]) -> str:
    mathml = str(convert(latex, display="block" if options["display_mode"] else "inline"))
    # A norm's bars would otherwise grow to the height of the whole line.
    return mathml.replace("<mo>&#x02016;", '<mo stretchy="false">&#x02016;')


def _coloured(code: str, language: str, attributes: str = "") -> str:
    lexer = get_lexer_by_name("python" if language == "python" else "text")
    return str(highlight(code, lexer, HtmlFormatter(nowrap=True)))


def _link(page: Page) -> str:
    return f'<a href="{quote(page.file)}">{html.escape(page.title)}</a>'


def _document(title: str, body: str) -> str:
    style = _STYLE + "\n".join(HtmlFormatter().get_token_style_defs("pre"))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{html.escape(title)}</title><style>{style}</style></head>\n"
        f"<body>{body}</body></html>\n"
    )
