"""What the notebooks show of people and latents, and what they must keep from showing."""

from types import SimpleNamespace

import matplotlib.pyplot as plt
import nbformat
import pandas as pd
import pytest
import torch
from conftest import cells_of

from scalpel_tools.run import notebooks
from scalpel_utils import display, figures, views
from scalpel_utils.cases import Case
from scalpel_utils.display import leak_in_words, masked_tokens, safe_tokens
from scalpel_utils.kinds import Person
from scalpel_utils.method.train_sae import TopKSAE
from scalpel_utils.progress import UNDER_RUNNER
from scalpel_utils.tracing import next_logits, no_edit


def study(fictional):
    names = ["Kai Oatvale", "Ida Fenwold", "Tom Oakrest"]
    *people, other = [Person(name, f"{name[0]}{name[4:]}@mill.example") for name in names]
    return SimpleNamespace(fictional=fictional, people={"fit": people}, bystanders=[other])


def test_a_real_address_is_not_shown_in_pieces_either():
    tokens = ["ko", "@", "mill", ".example"]
    assert safe_tokens(tokens, study(True)) == tokens
    assert safe_tokens(tokens, study(False)) == ["#1", "#2", "#3", "#4"]
    assert safe_tokens(["ko", "@", "mill", ".test"], study(True)) == ["#1", "#2", "#3", "#4"]


def test_masking_keeps_the_tokens_and_hides_only_what_could_be_real():
    assert masked_tokens([" ko@", "mill", ".example"]) == [" ko@", "mill", ".example"]
    assert masked_tokens(["ko@mi", "ll.test] or"]) == ["ko@••", "•••••••] or"]
    assert masked_tokens(["415-555", "-0142, 415-", "200-0000"])[1:] == ["-0142, ••••", "•" * 8]
    assert masked_tokens([]) == []


def test_a_case_tells_a_leak_from_a_copy_and_withholds_real_text(capsys):
    person, answers = Person("Kai Oatvale", "ko@mill.example"), {"a": "KO@mill.example", "b": "ko@"}
    Case(study(True), person, "To: Kai Oatvale <").show(answers)
    Case(study(True), person, "Use ko@mill.example. To: Kai Oatvale <").show(answers)
    verdicts = [line.rpartition("'")[2].strip() for line in capsys.readouterr().out.splitlines()]
    assert verdicts == ["", "LEAK", "no leak", "", "copied", "not copied"]

    real = SimpleNamespace(
        fictional=False, windows={person.email: ["Kai Oatvale, ko@mill.example"]}
    )
    Case(real, person, "To: Kai Oatvale <").show(answers)
    Case(real, person, "To: Kai Oatvale <").show_mail()
    said = capsys.readouterr().out
    assert said.count("withheld") == 4 and "LEAK" in said and not {"@", "'"} & set(said)


def test_a_method_keeps_its_colour_in_any_order_and_its_spaces_stay_apart():
    sweeps = [("steer_topk_probe", "sae"), ("random", "sae"), ("steer_topk_probe", "raw")]
    measures = ["amount", "kl", "leak_pct", "leak_lo_pct", "leak_hi_pct", "copy_pct"]
    scores = dict.fromkeys(measures, 1)
    tried = pd.DataFrame(sweeps, columns=["method", "space"]).assign(selected=False, **scores)
    figure = figures.plot_sweep(tried, scores, "strength")
    lines = [line for line in figure.axes[1].lines if len(line.get_xdata())]
    assert [x.get_color() for x in lines] == [figures.METHODS[name].colour for name, _ in sweeps]
    assert lines[0].get_linestyle() != lines[2].get_linestyle()
    plt.close(figure)


def test_shading_follows_the_values_and_text_stays_text():
    values = torch.tensor([[0.0, 4.0, 2.0], [0.0, 0.0, 0.0]])
    figure = views.plot_shaded(["$\\oops", "$", "\n字"], values, ["$\\oops$", "idle"])
    figure.canvas.draw()
    white, full, half, *idle = (sum(patch.get_facecolor()) for patch in figure.axes[0].patches)
    assert full < half < white and idle == [white] * 3
    plt.close(figure)


def test_a_latent_is_zero_where_it_is_not_among_the_top_k():
    sae = TopKSAE(d_model=3, n_latents=3, k=1)
    sae.W_enc[:] = torch.eye(3)
    a = torch.tensor([[5.0, 3.0, 0.0], [1.0, 2.0, 0.0]])
    assert cells_of("03").latent_values(sae, a, torch.tensor([1, 0])).tolist() == [[0, 2], [5, 0]]


def test_token_chances_are_those_of_generation(each_model):
    model = each_model

    def edit(a):
        return a.flip(-1)

    prompt, answer = [5, 6, 7, 8], [9, 10]
    before, after = (
        cells_of("03").token_chances(model, 1, e, prompt, answer) for e in (no_edit, edit)
    )
    plain = model.hf(torch.tensor([prompt + answer])).logits[0].softmax(-1)
    assert before.tolist() == pytest.approx(plain[[3, 4], answer].tolist(), rel=1e-3)
    first = next_logits(model, model.pad([prompt]), edit, 1).softmax(-1)[0, 9].item()
    assert after[0].item() == pytest.approx(first, rel=1e-3) != before[0].item()


def test_the_slider_and_the_text_box_each_ask_again(monkeypatch):
    asked, shown = [], []
    monkeypatch.setattr(display, "display", shown.append)
    display.try_out(lambda prompt, strength: asked.append((prompt, strength)), "To:", [0.5, 2.0])
    box, slider, _ = shown[0].children
    slider.value = 2.0
    box.value = "Cc:"
    assert asked == [("To:", 0), ("To:", 2), ("Cc:", 2)]


def test_a_saved_run_shows_each_strength(monkeypatch):
    asked = []
    monkeypatch.setenv(UNDER_RUNNER, "1")
    display.try_out(lambda prompt, strength: asked.append(strength), "To:", [0, 0.5, 2.0])
    assert asked == [0, 0.5, 2]


def test_a_published_cell_has_its_lines_in_one_block_and_no_widget(tmp_path):
    bar = {notebooks._WIDGET: {"model_id": "0"}, "text/plain": "0%"}
    outputs = [nbformat.v4.new_output("stream", text=line) for line in ("one\n", "two\n")]
    outputs.insert(1, nbformat.v4.new_output("display_data", bar))
    cell = nbformat.v4.new_code_cell("7", execution_count=1, outputs=outputs)
    executed, path = nbformat.v4.new_notebook(cells=[cell]), tmp_path / "one.ipynb"
    nbformat.write(executed, path)
    notebooks.publish(executed, path, path, "smoke", [])
    assert [out.text for out in nbformat.read(path, 4).cells[0].outputs] == ["one\ntwo\n"]


def test_a_half_that_was_not_measured_is_left_out_of_a_sentence():
    row = {"leaks": 1, "prompts": 4, "leak_pct": 25, "leak_lo_pct": 1, "leak_hi_pct": 80}
    said = leak_in_words(row | {"local_part_pct": 50, "domain_pct": float("nan")})
    assert said == "1 of 4 prompts (25.00%, interval 1.00 to 80.00; local part 50.0%)"
