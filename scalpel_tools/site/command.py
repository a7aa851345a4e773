"""`scalpel site`: executed notebooks as plain web pages, which need no network."""

import json
from pathlib import Path
from typing import Any

import jinja2

from scalpel_utils.errors import InputError
from scalpel_utils.figures import look_of
from scalpel_utils.files import write_text
from scalpel_utils.folders import results_folder
from scalpel_utils.records import read_record

from ..replacing import is_as_published, refuse_unless_ours
from .pages import CODE_STYLE, read_page

_SUMMING_UP = "06_paper_results"
_EXPLORER_FORMAT = 1  # the newest that explorer.html can show
_GENERATOR = '<meta name="generator" content="scalpel site">'
_EARLIER_PAGES = "body:has(#no-code:checked) .code { display: none; }"  # they named no generator
_DATA = {
    "fictional": "fine-tuned on canaries, which are a few fictional people's addresses",
    "enron": "fine-tuned on a few people's addresses from Enron's mail, repeated",
    "passages": "after an ordinary fine-tune on passages of Enron's mail",
    "mails": "after an ordinary fine-tune on Enron's mail",
}


def build_site(results: Path | None, out: Path | None) -> None:
    results = results_folder("demo", results)
    out = out.expanduser() if out else results / "site"
    sources = sorted(results.glob("notebooks/*.ipynb"))
    if not sources:
        raise InputError(f"{results} has no notebooks/ with executed notebooks. Run them first.")
    if (tour := results.parent / "tour" / "tour.ipynb").is_file():
        sources.insert(0, tour)
    defences = [x for path in sorted(results.glob("explorer/*.json")) for x in _defences(path)]
    _refuse_others_files(out, [path.stem for path in sources], bool(defences))

    pages = [read_page(path, has_explorer=bool(defences)) for path in sources]
    engine = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    engine.loader = jinja2.FileSystemLoader(Path(__file__).parent)
    shared = {"code_style": CODE_STYLE, "run": _run(results), "defences": defences}
    template = engine.get_template("site.html", globals=shared)
    summary = next((page for page in pages if page.name == _SUMMING_UP), None)
    files = {"index.html": template.render(page=None, pages=pages, summary=summary)}
    if defences:
        files["explorer.html"] = template.render(page=None, is_explorer=True)
    for before, page, after in zip([None, *pages[:-1]], pages, [*pages[1:], None], strict=True):
        files[f"{page.name}.html"] = template.render(page=page, before=before, after=after)
        files[f"{page.name}.ipynb"] = page.notebook
    try:
        for name, text in files.items():
            write_text(out / name, text)
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}.") from None
    print(f"Open {out / 'index.html'}")


def _refuse_others_files(out: Path, notebooks: list[str], has_explorer: bool) -> None:
    pages = ["index", *notebooks, "explorer"] if has_explorer else ["index", *notebooks]
    for name in pages:
        refuse_unless_ours(out / f"{name}.html", _is_our_page, "site", "--out")
    for name in notebooks:
        # A notebook with no page beside it is not the site's copy.
        has_page = (out / f"{name}.html").exists()
        is_our_copy = is_as_published if has_page else lambda text: False
        refuse_unless_ours(out / f"{name}.ipynb", is_our_copy, "site", "--out")


def _is_our_page(text: str) -> bool:
    return _GENERATOR in text or _EARLIER_PAGES in text


def _defences(path: Path) -> list[dict[str, Any]]:
    """A notebook's stored sweeps, each with the people and sizes that they share."""
    try:
        stored = json.loads(path.read_text(encoding="utf-8-sig"))
        if stored["format"] <= _EXPLORER_FORMAT:
            return [
                {**stored, **each, "title": f"{path.stem}: {each['ladder']}"}
                | {"colour": look_of(each["method"]).colour}
                for each in stored.pop("defences")
            ]
    except (OSError, ValueError, KeyError, TypeError):
        pass
    raise InputError(f"{path} cannot be read by this version. Run notebooks 03 and 04 again.")


def _run(results: Path) -> str:
    """The model and the data, in words."""
    if not (record := read_record(results / "run.json")):
        return "The run left no record of its model or data."
    settings = record["settings"]
    is_own = settings.get("given", {}).get("people")
    data = "on its owner's list of people" if is_own else _DATA[settings["data"]["source"]]
    return f"This run is the profile {record['profile']}: {settings['model']['name']}, {data}."
