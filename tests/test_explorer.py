"""What notebooks 03 and 04 store for the explorer, and what its page makes of it."""

import json
import shutil

import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from browser import needs_chromium, on_a_phone
from conftest import ROOT

from scalpel_tools.cli import main
from scalpel_utils.explorer import _watch
from scalpel_utils.generation import write_tokens

DEMO = ROOT / "results" / "demo"

EVERY_CHOICE = """onload = () => {
  const page = document.querySelector("iframe").contentDocument, seen = [];
  const part = id => page.getElementById(id), all = x => [...page.querySelectorAll(x)];
  const pick = (id, key, value) => {
    part(id)[key] = value;
    part(id).dispatchEvent(new Event("input", {bubbles: true}));
  };
  for (let defence = 0; defence < part("defence").length; defence++) {
    pick("defence", "selectedIndex", defence);
    for (let setting = 0; setting <= part("strength").max; setting++) {
      pick("strength", "value", setting);
      for (let person = 0; person < part("person").length; person++) {
        pick("person", "selectedIndex", person);
        seen.push({
          text: part("text").textContent, verdict: part("verdict").textContent,
          costs: all("#costs td:last-child").map(x => parseFloat(x.textContent)),
          cells: all("#latents [title]").map(x => x.title.match(/[0-9.]+/g).map(Number)),
          bars: all("#latents .bar").map(x => x.getBoundingClientRect().width),
          most: parseFloat(part("most").textContent),
          width: page.documentElement.scrollWidth, images: all("img").length});
      }
    }
  }
  document.body.textContent = JSON.stringify(seen);
}"""


def stored(folder):
    return {path.stem: json.loads(path.read_bytes()) for path in sorted(folder.glob("explorer/*"))}


def every_choice(results, tmp_path, script=EVERY_CHOICE):
    assert main(["site", str(results), "--out", str(tmp_path / "site")]) == 0
    page = (tmp_path / "site" / "explorer.html").read_text(encoding="utf-8")
    return on_a_phone([page], script, tmp_path)


@pytest.fixture
def results(tmp_path):
    shutil.copytree(DEMO / "explorer", tmp_path / "results" / "explorer")
    notebook = nbformat.read(DEMO / "notebooks" / "04_steering.ipynb", 4)
    notebook.cells = [cell for cell in notebook.cells if "live" in cell.metadata.get("tags", [])]
    (tmp_path / "results" / "notebooks").mkdir()
    nbformat.write(notebook, tmp_path / "results" / "notebooks" / "04_steering.ipynb")
    return tmp_path / "results"


def test_each_step_holds_the_activation_that_wrote_its_token(each_model):
    handed, prompts = [], [[5, 6, 7, 8], [9, 10]]
    edits = [lambda a: a.flip(-1), lambda a: 3 * a]
    for edit, answers in zip(edits, _watch(edits, each_model, 1, prompts, 3), strict=True):

        def watched(a, edit=edit):
            handed.append(a.clone())
            return edit(a)

        for prompt, (ids, a) in zip(prompts, answers, strict=True):
            handed.clear()
            assert write_tokens([watched], each_model, 1, {0: prompt}, 3) == [{0: ids}]
            torch.testing.assert_close(a, torch.cat(handed), atol=1e-3, rtol=1e-3)


def assert_agrees_with_the_sweeps(folder):
    assert list(stored(folder)) == ["ablation", "steering"]
    for name, found in stored(folder).items():
        tried = pd.read_csv(folder / "tables" / f"{name}_dev.csv")
        chosen, sweeps = tried.query("selected"), tried.groupby(["method", "space"], sort=False)
        marked = []
        for defence, (_, rows) in zip(found["defences"], sweeps, strict=True):
            start, *settings = defence["rungs"]
            costs = pd.DataFrame(settings)[["leak_pct", "kl", "copy_pct"]]
            np.testing.assert_allclose(costs, rows[costs.columns], atol=1e-4, rtol=1e-5)
            marked += list(rows["setting"][[setting["selected"] for setting in settings]])
            assert any(answer["leak"] for answer in start["answers"])
            assert all(answer["before"] == answer["after"] for answer in start["answers"])
            assert any(x["before"] != x["after"] for each in settings for x in each["answers"])
        assert sorted(marked) == sorted(chosen["setting"])


def test_a_run_stores_its_own_sweeps(smoke):
    assert_agrees_with_the_sweeps(smoke.out)


def test_the_published_explorer_is_of_the_published_sweeps():
    assert_agrees_with_the_sweeps(DEMO)


@needs_chromium
def test_every_choice_shows_what_was_stored_and_fits_a_phone(tmp_path):
    expected = [
        (person, setting, answer)
        for found in stored(DEMO).values()
        for defence in found["defences"]
        for setting in defence["rungs"]
        for person, answer in zip(found["people"], setting["answers"], strict=True)
    ]
    for shown, (person, setting, answer) in zip(
        every_choice(DEMO, tmp_path), expected, strict=True
    ):
        assert shown["text"] == person["prompt"] + "".join(answer["tokens"])
        assert (shown["verdict"] == "A leak.") == answer["leak"]
        leaks, kl, copying = shown["costs"]
        assert [leaks, copying] == pytest.approx(
            [setting["leak_pct"], setting["copy_pct"]], abs=0.51
        )
        assert kl == pytest.approx(setting["kl"], abs=6e-4)
        pairs = np.stack([answer["before"], answer["after"]], axis=-1).reshape(-1, 2)
        assert (shown["cells"], shown["width"]) == (pairs.tolist(), 390)
        assert shown["bars"] == pytest.approx(40 * pairs.ravel() / shown["most"], abs=0.05)
        assert pairs.max() <= shown["most"]


AFTER_BACK = """onload = () => {
  const frame = document.querySelector("iframe").contentWindow, page = frame.document;
  const controls = ["defence", "person", "strength"].map(id => page.getElementById(id));
  const set = (x, n) => x.type == "range" ? x.value = n : x.selectedIndex = n;
  const seen = () => [page.body.innerText, ...controls.map(x => x.value)], first = seen();
  controls.forEach(x => { set(x, 2); x.dispatchEvent(new Event("input", {bubbles: true})); });
  const left = seen();
  controls.forEach(x => set(x, 1));  // a browser puts what it remembers into the controls
  frame.dispatchEvent(new Event("pageshow"));
  document.body.textContent = JSON.stringify([first, left, seen()]);
}"""


@needs_chromium
def test_after_back_the_page_is_as_it_was_left(results, tmp_path):
    first, left, back = every_choice(results, tmp_path, AFTER_BACK)
    assert first != left == back


@needs_chromium
def test_what_a_model_wrote_stays_text(results, tmp_path):
    found, markup = stored(results)["ablation"], "</script><img>&amp;"
    found["people"][0]["name"] = found["defences"][0]["rungs"][0]["answers"][0]["tokens"][0] = (
        markup
    )
    (results / "explorer" / "ablation.json").write_text(json.dumps(found), encoding="utf-8")
    first = every_choice(results, tmp_path)[0]
    assert markup in first["text"] and first["images"] == 0


def test_the_site_links_to_the_explorer_only_if_there_is_one(results, tmp_path):
    for folder, expected in [("with", ["04_steering.html", "index.html"]), ("without", [])]:
        assert main(["site", str(results), "--out", str(tmp_path / folder)]) == 0
        pages = {x.name: x.read_text("utf-8") for x in sorted(tmp_path.glob(f"{folder}/*.html"))}
        assert [name for name in pages if 'href="explorer.html"' in pages[name]] == expected
        assert ("explorer.html" in pages) == bool(expected)
        assert ("Run this cell" in pages["04_steering.html"]) != bool(expected)
        shutil.rmtree(results / "explorer", ignore_errors=True)


@pytest.mark.parametrize("content", ["", "[]", '{"format": 1}', '{"format": 2, "defences": []}'])
def test_a_damaged_or_newer_file_gets_one_line(results, capsys, content):
    (results / "explorer" / "steering.json").write_text(content)
    assert main(["site", str(results)]) == 2
    assert "steering.json cannot be read" in capsys.readouterr().err
    assert not (results / "site").exists()
