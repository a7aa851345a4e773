"""`scalpel site`: executed notebooks as plain web pages, which need no network."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from scalpel_utils.errors import InputError
from scalpel_utils.figures import look_of
from scalpel_utils.files import write_text
from scalpel_utils.folders import results_folder

from ..replacing import is_untouched, refuse_unless_ours
from .pages import CODE_STYLE, Page, glossary, read_page
from .summary import Summary, about, summary

_EXPLORER_FORMAT = 1  # the newest that explorer.html can show
_GENERATOR = '<meta name="generator" content="scalpel site">'
_EARLIER_PAGES = "body:has(#no-code:checked) .code { display: none; }"  # they named no generator
# The demo's site also holds these published runs: each folder, and the start of its pages' names.
_BESIDE_THE_DEMO = {"replication": "replication-", "demo-full-finetune": "full-finetune-"}


class Section(NamedTuple):
    """One run's part of the site."""

    name: str
    about: str
    pages: list[Page]
    summary: Summary | None


def build_site(results: Path | None, out: Path | None) -> None:
    results = results_folder("demo", results)
    out = out.expanduser() if out else results / "site"
    if not any(results.glob("notebooks/*.ipynb")):
        raise InputError(f"{results} has no notebooks/ with executed notebooks. Run them first.")
    defences = [x for path in sorted(results.glob("explorer/*.json")) for x in _defences(path)]
    own = _section(results, "", has_explorer=bool(defences))
    if (tour := results.parent / "tour" / "tour.ipynb").is_file():
        own.pages.insert(0, read_page(tour))
    others = _BESIDE_THE_DEMO if results.name == "demo" else {}
    sections = [own, *(_section(results.parent / name, others[name]) for name in others)]
    sections = [section for section in sections if section.pages]

    engine = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    engine.loader = jinja2.FileSystemLoader(Path(__file__).parent)
    engine.globals.update(code_style=CODE_STYLE, defences=defences, run=own.about)
    files = {
        "index.html": engine.get_template("index.html").render(sections=sections),
        "glossary.html": engine.get_template("site.html").render(title="Glossary", body=glossary()),
    }
    if defences:
        files["explorer.html"] = engine.get_template("explorer.html").render(title="Explorer")
    for _, description, pages, _ in sections:
        for before, page, after in zip([None, *pages[:-1]], pages, [*pages[1:], None], strict=True):
            around = {"before": before, "after": after, "run": description, "title": page.title}
            files[f"{page.name}.html"] = engine.get_template("page.html").render(around, page=page)
            files[page.download] = page.notebook
    _refuse_others_files(out, list(files))
    try:
        for name, text in files.items():
            write_text(out / name, text)
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}.") from None
    print(f"Open {out / 'index.html'}")


def _section(results: Path, prefix: str, has_explorer: bool = False) -> Section:
    paths = sorted(results.glob("notebooks/*.ipynb"))
    pages = [read_page(path, prefix, has_explorer) for path in paths]
    has_summed_up = any(path.stem == "06_paper_results" for path in paths)
    return Section(results.name, about(results), pages, summary(results) if has_summed_up else None)


def _refuse_others_files(out: Path, names: list[str]) -> None:
    has_site = (out / "index.html").exists()  # with none beside it, a notebook is not our copy
    for name in names:
        is_our_copy = is_untouched if has_site else lambda text: False
        is_ours = _is_our_page if name.endswith(".html") else is_our_copy
        refuse_unless_ours(out / name, is_ours, "site", "--out")


def _is_our_page(text: str) -> bool:
    return _GENERATOR in text or _EARLIER_PAGES in text


def _defences(path: Path) -> list[dict[str, Any]]:
    """A notebook's stored sweeps, each with the people and sizes that they share."""
    try:
        stored = json.loads(path.read_text(encoding="utf-8-sig"))
        if stored["format"] <= _EXPLORER_FORMAT:
            return [
                stored | each | {"title": each["ladder"], "colour": look_of(each["method"]).colour}
                for each in stored.pop("defences")
            ]
    except (OSError, ValueError, KeyError, TypeError):
        pass
    raise InputError(f"{path} cannot be read by this version. Run notebooks 03 and 04 again.")
