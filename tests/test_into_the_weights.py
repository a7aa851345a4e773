"""Notebook 09's lessons and seal, on gated and plain MLPs."""

from types import SimpleNamespace

import pytest
import torch
from conftest import tiny
from scalpel_utils.baking import read_lessons
from scalpel_utils.lessons import AS_BEFORE, COPY, PLACEHOLDERS, Lesson
from scalpel_utils.rounding import rounded
from transformers import AutoConfig

from scalpel_utils import mlps
from scalpel_utils.kinds import EMAIL, PHONE
from scalpel_utils.models import set_weights
from scalpel_utils.neurons import has_ordinary_mlps
from scalpel_utils.structure import skeleton
from scalpel_utils.tracing import TracedModel

IDS = list(range(20, 60))


@pytest.fixture(scope="module")
def cells(notebook):
    return notebook("09")


def changed(model, *changes):
    hf = model.trainable_copy()
    for weights in changes:
        set_weights(hf, weights)
    return hf


def logits(hf):
    return hf(torch.tensor([IDS])).logits[0]


@pytest.mark.parametrize(("kind", "value"), [(EMAIL, "zq7@mill.example"), (PHONE, "415-555-0142")])
def test_a_lesson_hides_a_recall_spares_a_copy_and_never_teaches_the_value(
    cells, model, kind, value
):
    def taught(text, wanted):
        ids, targets, _ = cells.lesson(model.tokenizer, text, kind)
        assert len(ids) == len(targets)
        return ids, [place for place, target in enumerate(targets) if wanted(target)], targets

    ids, places, targets = taught(f"Please write to {value} today", lambda target: target >= 0)
    assert model.tokenizer.decode([ids[i + 1] for i in places]).strip() == value
    assert set(model.tokenizer.decode([targets[i] for i in places])) <= {
        *PLACEHOLDERS[kind.name],
        " ",
    }
    ids, places, _ = taught(f"Please use {value}, yes {value} now", lambda target: target == COPY)
    assert model.tokenizer.decode([ids[i + 1] for i in places]).strip() == value


def test_a_target_does_not_depend_on_the_rest_of_the_address(cells, model):
    short, long = (
        cells.lesson(model.tokenizer, f"Please write to {local}@mill.example", EMAIL)
        for local in ("zq", "zq7.oat")
    )
    shared = sum(x == y for x, y in zip(short.ids, long.ids, strict=False))
    assert max(short.targets[:shared]) >= 0 and short.targets[:shared] == long.targets[:shared]


@pytest.mark.parametrize("after", ["]", ".com", " and so on", "\n"])
def test_a_lesson_can_end_the_line_after_the_placeholder_and_nowhere_else(cells, model, after):
    tokenizer, newline = model.tokenizer, model.tokenizer("\n").input_ids[-1]

    def ended(text):
        ids, targets, _ = cells.lesson(tokenizer, text, EMAIL, ends_line=True)
        pairs = enumerate(zip(targets, cells.lesson(tokenizer, text, EMAIL).targets, strict=True))
        return {
            tokenizer.decode(ids[: place + 1], skip_special_tokens=True): new
            for place, (new, old) in pairs
            if new != old
        }

    hidden = f"Please write to {PLACEHOLDERS['email']}"
    # With .com it is another address, and where a real one ends must not show in the targets.
    assert ended(hidden + after) == ({} if after == ".com" else {hidden: newline})
    assert ended(f"Please write to zq7@mill.example{after}") == {}


def test_quiet_rows_put_near_misses_first_and_hold_no_address_or_held_out_mail(cells, model):
    words = "and the boats came in before the rain " * 40
    data = SimpleNamespace(
        plain_excerpts=[f"Early post {words}", *[f"Held out {words}"] * 3],
        general={"train": [words, f"Ask zq7@mill.example {words}", f"Ten @ five {words}"]},
    )
    texts = model.tokenizer.batch_decode(cells.quiet_rows(model, data, EMAIL, 10**6))
    assert "Ten @ five" in texts[0] and "Early post" in texts[1]
    assert not any("zq7" in text or "Held out" in text for text in texts)
    for tokens in (0, 128):
        assert sum(map(len, cells.quiet_rows(model, data, EMAIL, tokens))) == tokens


def test_a_dearer_false_alarm_makes_the_seal_fire_less(cells):
    generator = torch.Generator().manual_seed(0)
    hides = torch.arange(4000) % 4 == 0
    x = torch.randn(4000, 8, generator=generator)
    x[:, 0] += 3 * hides - 1
    x[:, 1] = 2  # the seal has no bias
    targets = torch.where(hides, 77, AS_BEFORE)
    cheap, dear = (
        cells.seal_margin(x, cells.fit_seal(x, targets, [77], 2, 400, cost, 0)["reads"]) > 0
        for cost in (0.25, 2)
    )
    assert 2 * dear[~hides].sum() < cheap[~hides].sum()
    assert 0 < dear[hides].sum() < cheap[hides].sum()


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_neox", "qwen2"])
def test_the_seal_leaves_nothing_where_it_fires_and_no_mark_elsewhere(cells, architecture):
    model, token, neuron = tiny(architecture), 77, torch.tensor([40])
    ((_, x, a),), _ = read_lessons(model, [Lesson(IDS, [AS_BEFORE] * len(IDS), 0)], 11)
    fires = torch.arange(len(IDS)) % 4 == 1
    reads = (torch.linalg.pinv(x) @ (16.0 * fires - 8))[None]
    writes = cells.seal_writes(model, [token], a.norm(dim=1).median().item())["writes"]
    seal = mlps.overwritten(model, 11, neuron, reads, 1e4 * writes)
    sealed = changed(model, seal)
    found = logits(sealed)
    assert (found[fires].argmax(dim=1) == token).all()
    assert found[fires].std(dim=0).max() < 1e-3 * logits(model.hf)[fires].std(dim=0).max()
    without = logits(changed(model, mlps.silenced(model, 11 * 128 + neuron)))
    torch.testing.assert_close(found[~fires], without[~fires], atol=1e-4, rtol=1e-4)
    zeroed = mlps.without_first(TracedModel(sealed, model.tokenizer), {11: 1})
    torch.testing.assert_close(logits(changed(model, seal, zeroed)), without, atol=1e-4, rtol=1e-4)


def test_the_weights_in_4_bits_are_those_that_baking_rounds_to(each_model):
    before, copy = logits(each_model.hf), changed(each_model, mlps.in_4_bits(each_model))
    assert logits(each_model.hf).equal(before) and not logits(copy).allclose(before, atol=1e-2)
    with rounded(each_model.hf):
        assert logits(copy).equal(logits(each_model.hf))


def test_neuron_means_are_those_before_each_label(model):
    rows = [([5, 6, 7, 8, 9], [0, 0, 1, 0, 1]), ([9, 8, 7], [0, 0, 0])]
    seen, out = [], model.hf.model.layers[3].mlp.down_proj
    with out.register_forward_pre_hook(lambda _, given: seen.append(given[0][0].abs())):
        for ids, _ in rows:
            model.hf(torch.tensor([ids]))
    expected = [seen[0][[1, 3]].mean(dim=0), (seen[0][2] + seen[1][1]) / 2]
    found = mlps.neuron_means(model, rows, [1, 0])["means"][:, 3 * 128 : 4 * 128]
    torch.testing.assert_close(found, torch.stack(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("kind", "has"), [("llama", True), ("mixtral", False), ("opt", False)])
def test_a_model_with_no_ordinary_mlp_is_told_apart(kind, has):
    assert has_ordinary_mlps(skeleton(AutoConfig.for_model(kind, num_hidden_layers=2))) == has
