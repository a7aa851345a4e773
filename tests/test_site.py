import re
from urllib.parse import unquote

import nbformat
import pandas as pd
import pytest
from browser import needs_chromium, on_a_phone
from bs4 import BeautifulSoup
from conftest import ROOT
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from scalpel_tools.cli import main
from scalpel_tools.site.pages import ALT_TEXT


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    assert main(["site", "--out", str(folder)]) == 0
    return folder


@pytest.fixture(scope="module")
def pages(site):
    texts = {path.name: path.read_text(encoding="utf-8") for path in site.glob("*.html")}
    return {name: BeautifulSoup(text, "html.parser") for name, text in texts.items()}


def test_the_published_site_is_whole_and_needs_no_network(site, pages):
    for source in [*ROOT.glob("results/demo/notebooks/*.ipynb"), ROOT / "results/tour/tour.ipynb"]:
        page, cells = pages[f"{source.stem}.html"], nbformat.read(source, 4).cells
        prose = "".join(cell.source for cell in cells if cell.cell_type == "markdown")
        assert pages["index.html"].find(href=f"{source.stem}.html")
        assert len(page.select(".math.block")) == prose.count("$$") // 2
        assert len(page("img")) == source.read_text(encoding="utf-8").count('"image/png"')
        assert not re.search("SCALPEL_REPOSITORY|profile = ", page.text), "a reader runs nothing"
        assert not re.search(r">\\[a-zA-Z]+</m", str(page)), "LaTeX that was not understood"
    for name, page in pages.items():
        assert not re.search(r'<link|src="(?!data:)', str(page))
        assert len(page("script")) == (name == "explorer.html")
        assert {image["alt"] for image in page("img")} <= {*ALT_TEXT.values()}
        for link in page("a", href=re.compile("^(?!https:)")):
            file, _, anchor = unquote(link["href"]).partition("#")
            assert (site / (file or name)).is_file()
            assert not anchor or len(pages[file or name](id=anchor)) == 1


def test_the_index_gives_each_edits_utility_on_real_mail_and_on_the_demo(pages):
    index = pages["index.html"]
    assert index.h2.text == "On real mail"
    for name, finding, table in zip(
        ("replication", "demo"), index.select(".finding"), index.select(".utility"), strict=True
    ):
        rows = pd.read_csv(ROOT / "results" / name / "tables" / "paper_protocol.csv")
        edits = rows.query("table == 1 and space == 'sae' and at_scale")
        shown = [float(row("td")[2].text.partition("%")[0]) for row in table("tr")[2:]]
        assert shown == pytest.approx(list(edits["utility_kept_pct"]), abs=0.051)
        assert f"from {rows['leak_pct'][1]:.1f}% of prompts" in finding.text


def test_a_link_from_the_index_lands_on_a_finding_and_not_on_code(pages):
    links = pages["index.html"].select('a[href*="#findings"], a[href*="#table-"]')
    assert len(links) > 14
    for link in links:
        file, _, anchor = link["href"].partition("#")
        next_seen = pages[file].find(id=anchor).find_next_sibling(class_=["output", "code"])
        assert next_seen["class"] == ["output"], link["href"]


def test_each_exercise_links_to_todays_notebook(site, pages):
    headings = [x for page in pages.values() for x in page.select("#exercises ~ h3")]
    assert len(headings) > 30
    for heading in headings:
        name = heading.find_next_sibling().a["href"]
        assert (site / name).read_bytes() == (ROOT / "notebooks" / name).read_bytes()


def test_every_figure_of_the_notebooks_and_of_the_published_ones_has_its_alt_text():
    paths = [*ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("results/demo/notebooks/*.ipynb")]
    cells = [cell for path in paths for cell in nbformat.read(path, 4).cells]
    named = re.findall(r'save_figure\(\s*"(\w+)', "".join(cell.source for cell in cells))
    assert {*named, *(x.id for x in cells if x.id.startswith("tour_"))} == ALT_TEXT.keys()


ON_A_PHONE = """onload = () => document.body.textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].map(({contentDocument: page}) => {
    const all = selector => [...page.querySelectorAll(selector)];
    const box = element => element.getBoundingClientRect();
    const widths = () => all("img").map(image => box(image).width);
    const cut = all("math").filter(x => box(x).left < 0 || box(x).right > 390).length;
    const small = widths(), code = all(".code pre").filter(x => x.checkVisibility()).length;
    const scrolls = x => x.scrollWidth > x.clientWidth + 1;
    const hiddenColumns = all("table").filter(scrolls).map(x => x.rows[0].textContent);
    all("img, #no-code").forEach(element => element.click());
    const codeLeft = all(".code pre").filter(x => x.checkVisibility()).length;
    const width = page.documentElement.scrollWidth;
    return {title: page.title, cut, small, large: widths(), code, codeLeft, width, hiddenColumns};
  }))"""


@needs_chromium
def test_at_390_pixels_no_equation_is_cut_off_and_figures_can_be_enlarged(pages, tmp_path):
    pages = [str(page) for page in pages.values() if page("img")]
    seen = on_a_phone(pages, ON_A_PHONE, tmp_path)
    assert len(seen) == len(pages) and any(page["code"] for page in seen)
    for page in seen:
        assert (page["cut"], page["width"], page["codeLeft"]) == (0, 390, 0), page["title"]
        assert page["hiddenColumns"] == [], page["title"]
        assert max(page["small"]) <= 390 and min(page["large"]) > 500, page["title"]


@needs_chromium
def test_on_a_laptop_no_table_scrolls_sideways(pages, tmp_path):
    seen = on_a_phone(
        [str(page) for page in pages.values() if page("img")], ON_A_PHONE, tmp_path, 1280
    )
    assert {header for page in seen for header in page["hiddenColumns"]} == set()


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
