"""An executed notebook as HTML."""

import html
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import nbformat
from bs4 import BeautifulSoup
from latex2mathml.converter import convert
from markdown_it import MarkdownIt
from mdit_py_plugins.anchors.index import slugify, unique_slug
from mdit_py_plugins.dollarmath import dollarmath_plugin
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from scalpel_utils.errors import InputError
from scalpel_utils.folders import NOTEBOOKS

ALT_TEXT = tomllib.loads(Path(__file__).with_name("alt_text.toml").read_text(encoding="utf-8"))
CODE_STYLE = "\n".join(HtmlFormatter().get_token_style_defs("pre"))
_ONLY_FOR_RUNNING = ("setup", "parameters", "injected-parameters")
_WHERE_TO_DO_IT = 'Do this at the end of <a href="{}" download>the notebook</a>, after its cells.'
_IN_PLACE_OF_A_WIDGET = (
    "In [the explorer](explorer.html), pick a person, a defence and a strength, and find where the "
    "address gives way. Here is one prompt at each strength. A domain that could be real is masked."
)


class Page(NamedTuple):
    name: str
    download: str  # the name of its notebook's file
    notebook: str
    title: str
    question: str
    sections: dict[str, str]  # by anchor
    body: str
    first_figure: str


def read_page(path: Path, prefix: str = "", has_explorer: bool = False) -> Page:
    """Its exercises and its download are today's, since an older run's cells may no longer run."""
    runnable = NOTEBOOKS / path.name if (NOTEBOOKS / path.name).is_file() else path
    cells = [cell for cell in _cells(path) if not _has_tag(cell, "exercise")]
    for cell in (cell for cell in _cells(runnable) if _has_tag(cell, "exercise")):
        heading, _, task = cell.source.partition("\n")
        cell.source = f"{heading}\n\n{_WHERE_TO_DO_IT.format(quote(path.name))}\n{task}"
        cells.append(cell)
    for i in (i + 1 for i, cell in enumerate(cells) if "## Findings" in cell.source):
        while [cell.cell_type for cell in cells[i : i + 2]] == ["code", "code"]:
            first = cells.pop(i)  # all of their code is folded, below the findings
            cells[i].source = f"{first.source}\n\n{cells[i].source}"
            cells[i].outputs[:0] = first.outputs
    opening = [line for cell in cells[:1] for line in cell.source.splitlines()]
    title = next((line[2:] for line in opening if line.startswith("# ")), path.stem)
    question = next((line.strip("*") for line in opening if line.startswith("**")), "")
    for cell in cells:
        if has_explorer and _has_tag(cell, "live"):
            cell.source = _IN_PLACE_OF_A_WIDGET
    body = BeautifulSoup("\n".join(part for cell in cells for part in _cell(cell)), "html.parser")
    sections, taken = {}, set[str]()
    for heading in body.find_all(["h2", "h3"], recursive=False):
        heading["id"] = anchor = unique_slug(slugify(heading.text), taken)
        if heading.name == "h2":
            sections[anchor] = heading.text
        (link := body.new_tag("a", href=f"#{anchor}")).extend(heading)
        heading.append(link)
    for table in body.select(".output table"):
        _fit(table)
    text, figure = runnable.read_text(encoding="utf-8-sig"), str(body.select_one("figure") or "")
    return Page(prefix + path.stem, path.name, text, title, question, sections, str(body), figure)


def glossary() -> str:
    return _markdown((NOTEBOOKS / "glossary.md").read_text(encoding="utf-8"))


def _cells(path: Path) -> list[Any]:
    try:
        return list(nbformat.reads(path.read_text(encoding="utf-8-sig"), 4).cells)
    except (OSError, ValueError, AttributeError, nbformat.ValidationError):
        raise InputError(f"{path} is not a readable notebook. Run it again.") from None


def _has_tag(cell: Any, *tags: str) -> bool:
    return bool({*tags} & {*cell.metadata.get("tags", [])})


def _cell(cell: Any) -> Iterator[str]:
    if cell.cell_type == "markdown":
        yield _markdown(cell.source, with_html=True)
    elif cell.cell_type == "code" and not _has_tag(cell, *_ONLY_FOR_RUNNING):
        is_folded = cell.metadata.get("jupyter", {}).get("source_hidden")
        is_finding = re.search(r"^findings\(", cell.source, re.MULTILINE)
        summary = "Imports" if is_folded else "How these were computed" if is_finding else "Code"
        code = (
            f'<details class="code"{" open" * (summary == "Code")}><summary>{summary}</summary>'
            f"<pre><code>{_coloured(cell.source, 'python')}</code></pre></details>"
        )
        figures = iter(re.findall(r'save_figure\(\s*"(\w+)"', cell.source) or [cell.get("id", "")])
        tables = re.findall(r'save_table\("(\w+)"', cell.source)
        shown = [
            f'<div id="table-{name}"></div>' for name in tables
        ]  # for links that skip the code
        shown += [f'<div class="output">{_output(each, figures)}</div>' for each in cell.outputs]
        yield from [*shown, code] if is_finding else [code, *shown]


def _output(output: Any, figures: Iterator[str]) -> str:
    data = output.get("data", {})
    if "image/png" in data:
        alt = html.escape(ALT_TEXT.get(next(figures, ""), "The figure that the code above draws."))
        image = f'<img src="data:image/png;base64,{html.escape(data["image/png"])}" alt="{alt}">'
        return f'<figure><label><input type="checkbox"> Enlarge{image}</label></figure>'
    if "text/html" in data:  # long names may break, or a wide table hides its last columns
        return re.sub(r"<t[hd]>\w+</", lambda m: m[0].replace("_", "_<wbr>"), data["text/html"])
    if "text/markdown" in data:  # computed, so it can hold a user's text
        return _markdown(data["text/markdown"])
    text = data.get("text/plain") or output.get("text") or output.get("evalue", "")
    return f'<pre class="text">{html.escape(text)}</pre>'


def _fit(table: Any) -> None:
    """Mark a table that is too wide for a screen. There, each row is a card of labelled cells."""
    headings = table.select("thead th")
    rows = [row("td") for row in table.select("tbody tr")]
    pixels = 0
    for heading, *cells in zip(headings, *rows, strict=False):
        words = re.split(r"\s|(?<=_)", " ".join(x.text for x in [heading, *cells]))
        pixels += 8 * max(map(len, words)) + 10
        for cell in cells:
            cell["data-label"] = heading.text
    if pixels > 330:
        table["class"] = "wider-than-a-page" if pixels > 960 else "wider-than-a-phone"


def _markdown(text: str, with_html: bool = False) -> str:
    reader = MarkdownIt("commonmark", {"html": with_html, "highlight": _coloured}).enable("table")
    reader.use(dollarmath_plugin, renderer=_equation)
    return str(reader.render(text))


def _equation(latex: str, options: dict[str, Any]) -> str:
    """Browsers break no line inside MathML, so a displayed equation is given in pieces."""
    if options["display_mode"]:
        groups = (_pieces(each, r"\\quad|\n(?=\+)") for each in _pieces(latex, r"(?:\\qquad\s*)+"))
        parts = ("".join(convert(piece, display="block") for piece in each) for each in groups)
        mathml = "".join(f"<div>{part}</div>" for part in parts)
    else:
        mathml = str(convert(latex))
    # A norm's bars would otherwise grow to the height of the whole line.
    return mathml.replace("<mo>&#x02016;", '<mo stretchy="false">&#x02016;')


def _pieces(latex: str, gap: str) -> list[str]:
    """It stays whole if a gap lies inside a group."""
    pieces = [piece for piece in re.split(gap, latex) if piece.strip()]
    pairs = (("{", "}"), (r"\begin", r"\end"), (r"\left", r"\right"))
    return pieces if all(x.count(a) == x.count(b) for x in pieces for a, b in pairs) else [latex]


def _coloured(code: str, language: str, attributes: str = "") -> str:
    lexer = get_lexer_by_name("python" if language == "python" else "text")
    coloured = highlight(code, lexer, HtmlFormatter(nowrap=True))
    # Plain names and punctuation have no colour, and their tags would be most of the page.
    return re.sub(r'<span class="[np]">([^<]*)</span>', r"\1", coloured)
