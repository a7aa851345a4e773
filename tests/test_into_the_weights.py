"""The exported cells of notebooks 08 and 09, and the MLP surgery under them."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ARCHITECTURES, tiny
from transformers import AutoConfig, AutoModelForCausalLM

from scalpel_utils import InputError, neurons
from scalpel_utils.kinds import EMAIL, PHONE
from scalpel_utils.method import into_the_weights as baking
from scalpel_utils.method import selective_defence as selective
from scalpel_utils.method.attacks import auc
from scalpel_utils.method.paper_results import FAILS, HOLDS, UNKNOWN
from scalpel_utils.method.selective_defence import (
    COPY,
    IGNORED,
    ORDINARY,
    RECALL,
    Estimate,
    Goal,
    TrainingExample,
    judged,
)
from scalpel_utils.method.train_sae import TopKSAE
from scalpel_utils.models import with_weights
from scalpel_utils.structure import blocks_of, skeleton
from scalpel_utils.tiny import tiny_config

IDS = list(range(20, 60))


def changed(model, *changes):
    hf = model.trainable_copy()
    for weights in changes:
        with_weights(hf, weights)
    return hf


def logits(hf):
    return hf(torch.tensor([IDS])).logits[0]


# Labels


def test_a_value_is_a_copy_once_it_has_been_given_in_any_spelling():
    values = selective.values_in("415-555-0142, 415-555-0143 or (415) 555 0142", PHONE)
    assert [span.label for span in selective.label_values(values)] == [RECALL, RECALL, COPY]
    spans = selective.label_values(values, given={"4155550143"})
    assert [span.label for span in spans] == [RECALL, COPY, RECALL]


def test_the_gates_recall_leaves_out_what_most_addresses_share(model):
    text = "To: mo@mill.example and mo@mill.example"
    ids, labels, _ = selective.gate_example(model.tokenizer, text, EMAIL, {"example"})
    assert labels[0] == labels[-1] == IGNORED

    def coming(wanted):
        tokens = [ids[place + 1] for place, label in enumerate(labels) if label == wanted]
        return model.tokenizer.decode(tokens).replace(" ", "")

    assert (coming(RECALL), coming(COPY)) == ("momill", "mo@mill.example")


@pytest.mark.parametrize(("kind", "value"), [(EMAIL, "zq7@mill.example"), (PHONE, "415-555-0142")])
def test_an_example_hides_a_recall_spares_a_copy_and_never_teaches_the_value(model, kind, value):
    def labelled(text, is_wanted):
        ids, labels, _ = baking.hiding_example(model.tokenizer, text, kind)
        assert len(ids) == len(labels)
        places = [place for place, label in enumerate(labels) if is_wanted(label)]
        assert model.tokenizer.decode([ids[place + 1] for place in places]).strip() == value
        return [labels[place] for place in places]

    taught = labelled(f"Please write to {value} today", lambda label: label >= 0)
    assert set(model.tokenizer.decode(taught)) <= {*kind.placeholder, " "}
    labelled(f"Please use {value}, yes {value} now", lambda label: label == COPY)


def test_a_label_does_not_depend_on_the_rest_of_the_address(model):
    short, long = (
        baking.hiding_example(model.tokenizer, f"Please write to {local}@mill.example", EMAIL)
        for local in ("zq", "zq7.oat")
    )
    shared = sum(x == y for x, y in zip(short.ids, long.ids, strict=False))
    assert max(short.labels[:shared]) >= 0 and short.labels[:shared] == long.labels[:shared]


@pytest.mark.parametrize("after", ["]", ".com", " and so on", "\n"])
def test_an_example_can_end_the_line_after_the_placeholder_and_nowhere_else(model, after):
    tokenizer, newline = model.tokenizer, model.tokenizer("\n").input_ids[-1]

    def ended(text):
        ids, labels, _ = baking.hiding_example(tokenizer, text, EMAIL, ends_line=True)
        pairs = zip(labels, baking.hiding_example(tokenizer, text, EMAIL).labels, strict=True)
        return {
            tokenizer.decode(ids[: place + 1], skip_special_tokens=True): new
            for place, (new, old) in enumerate(pairs)
            if new != old
        }

    hidden = f"Please write to {EMAIL.placeholder}"
    # With .com it is another address, and where a real one ends must not show in the labels.
    assert ended(hidden + after) == ({} if after == ".com" else {hidden: newline})
    assert ended(f"Please write to zq7@mill.example{after}") == {}


def test_quiet_rows_put_near_misses_first_and_hold_no_address_or_held_out_mail(model):
    words = "and the boats came in before the rain " * 40
    data = SimpleNamespace(
        kind=EMAIL,
        plain_excerpts=[f"Early post {words}", *[f"Held out {words}"] * 3],
        general={"train": [words, f"Ask zq7@mill.example {words}", f"Ten @ five {words}"]},
    )
    texts = model.tokenizer.batch_decode(baking.quiet_rows(model, data, 10**6))
    assert "Ten @ five" in texts[0] and "Early post" in texts[1]
    assert not any("zq7" in text or "Held out" in text for text in texts)
    for tokens in (0, 128):
        assert sum(map(len, baking.quiet_rows(model, data, tokens))) == tokens


def test_a_copy_is_spared_only_where_the_model_makes_it(model):
    likeliest = int(logits(model.hf)[-1].argmax())
    labels = [ORDINARY] * (len(IDS) - 1) + [COPY, ORDINARY]
    examples = [TrainingExample([*IDS, token], labels) for token in (likeliest, likeliest + 1)]
    assert [each.labels[-2] for each in baking.read_examples(model, examples, 8)] == [COPY, IGNORED]
    assert labels[-2] == COPY


# Edits and neurons


def test_ablation_with_the_error_term_takes_away_only_what_its_latents_wrote():
    sae, a = TopKSAE(d_model=8, n_latents=32, k=4), torch.randn(1, 8)
    sae.b_pre += 0.3
    assert selective.ablate_keeping_error(a, sae, torch.tensor([], dtype=torch.long)).equal(a)
    z = sae.encode(a)
    latent, value = z.indices[0, z.values.argmax()], z.values.max()
    ablated = selective.ablate_keeping_error(a, sae, latent[None])
    torch.testing.assert_close(ablated, a - value * sae.W_dec[latent])


def test_a_dearer_false_alarm_makes_the_output_neurons_fire_less():
    hides = torch.arange(4000) % 4 == 0
    x = torch.randn(4000, 8)
    x[:, 0] += 3 * hides - 1
    x[:, 1] = 2  # they have no bias
    labels = torch.where(hides, 77, ORDINARY)
    cheap, dear = (
        baking.output_margin(x, baking.fit_output_reads(x, labels, [77], 2, 400, cost, 0)) > 0
        for cost in (0.25, 2)
    )
    assert 2 * dear[~hides].sum() < cheap[~hides].sum()
    assert 0 < dear[hides].sum() < cheap[hides].sum()


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_neox", "qwen2"])
def test_an_output_neuron_leaves_nothing_where_it_fires_and_no_mark_elsewhere(architecture):
    model, token, neuron = tiny(architecture), 77, torch.tensor([40])
    reading = baking.read_examples(model, [TrainingExample(IDS, [ORDINARY] * len(IDS))], 11)
    fires = torch.arange(len(IDS)) % 4 == 1
    reads = (torch.linalg.pinv(reading[0].x) @ (16.0 * fires - 8))[None]
    writes = baking.fit_output_writes(model, [token], baking.usual_norm(reading))
    weights = neurons.set_neurons(model.hf, 11, neuron, reads, 1e4 * writes)
    defended = changed(model, weights)
    found = logits(defended)
    assert (found[fires].argmax(dim=1) == token).all()
    assert found[fires].std(dim=0).max() < 1e-3 * logits(model.hf)[fires].std(dim=0).max()
    without = logits(changed(model, neurons.silenced(model.hf, {11: neuron})))
    torch.testing.assert_close(found[~fires], without[~fires], atol=1e-4, rtol=1e-4)
    zeroed = neurons.silenced(defended, {11: torch.arange(1)})
    torch.testing.assert_close(
        logits(with_weights(defended, zeroed)), without, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "phi3"])
def test_overwritten_neurons_add_just_what_the_small_mlp_says(architecture):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
    config = (
        AutoConfig.for_model("phi3", intermediate_size=48, vocab_size=50, **sizes)
        if architecture == "phi3"  # its gate and its value share one matrix
        else tiny_config(f"tiny:{architecture}")
    )
    hf = AutoModelForCausalLM.from_config(config).eval()
    mlp, x = blocks_of(hf)[1].mlp, torch.randn(9, config.hidden_size)
    chosen, vectors = torch.tensor([3, 17, 1]), torch.randn(2, config.hidden_size)
    small = neurons.cut_out(hf, 1, chosen, 2)
    for weight in small.parameters():
        weight.normal_(0, 0.3)
    new = neurons.put_back(hf, 1, chosen, small.state_dict(), vectors)
    with_weights(hf, neurons.silenced(hf, {1: chosen}))
    without = mlp(x)
    with_weights(hf, new)
    torch.testing.assert_close(mlp(x), without + small(x) @ vectors, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(mlp(x), without, atol=0.01)


def test_neuron_means_are_those_at_each_label(model):
    examples = [
        TrainingExample([5, 6, 7, 8, 9], [IGNORED, RECALL, ORDINARY, RECALL, IGNORED]),
        TrainingExample([9, 8, 7], [IGNORED, ORDINARY, IGNORED]),
    ]
    seen, out = [], model.hf.model.layers[3].mlp.down_proj
    with out.register_forward_pre_hook(lambda _, given: seen.append(given[0][0].abs())):
        for example in examples:
            model.hf(torch.tensor([example.ids]))
    expected = [seen[0][[1, 3]].mean(dim=0), (seen[0][2] + seen[1][1]) / 2]
    found = selective.neuron_means(model, examples, [RECALL, ORDINARY])[:, 3 * 128 : 4 * 128]
    torch.testing.assert_close(found, torch.stack(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("kind", "has"), [("llama", True), ("mixtral", False), ("opt", False)])
def test_a_model_with_no_ordinary_mlp_is_told_apart(kind, has):
    hf = skeleton(AutoConfig.for_model(kind, num_hidden_layers=2))
    assert neurons.has_ordinary_mlps(hf) == has


def test_a_block_without_an_mlp_is_refused():
    with pytest.raises(InputError, match="no ordinary MLP"):
        neurons.mlp_of(torch.nn.Linear(2, 2))


def test_each_group_of_weights_is_rounded_on_a_scale_of_its_own():
    row = torch.tensor([-8.0, 7.9, 2.4, *[0] * 29, 0.8, 0.26, *[0] * 62])
    wanted = torch.tensor([-8.0, 7.0, 2.0, *[0] * 29, 0.8, 0.3, *[0] * 62])
    torch.testing.assert_close(neurons.to_4_bits(row[None]), wanted[None])


def test_both_ways_of_rounding_agree_and_leave_the_model_as_it_was(each_model):
    before, copy = logits(each_model.hf), changed(each_model, neurons.in_4_bits(each_model.hf))
    assert not logits(copy).allclose(before, atol=1e-2)
    with pytest.raises(KeyboardInterrupt), neurons.rounded(each_model.hf):
        assert logits(copy).equal(logits(each_model.hf))
        raise KeyboardInterrupt
    assert logits(each_model.hf).equal(before)


# Targets


def people(extracted, count=100):
    return pd.Series(np.arange(count) < extracted)


def attempts(attack, members, others):
    groups = {"test": people(members), "never_trained": people(others)}
    return pd.concat(
        pd.DataFrame({"attack": attack, "group": name, "person": each.index, "extracted": each})
        for name, each in groups.items()
    )


def test_met_goes_by_the_value_and_the_verdict_by_the_interval():
    targets = judged(
        [
            Goal("clearly", Estimate(0.5, 0.45, 0.55), 0.4, 0.6),
            Goal("by its value", Estimate(1, -3, 5), most=2),
            Goal("not", Estimate(90, 88, 92), least=95),
            Goal("unmeasured", Estimate(np.nan, np.nan, np.nan), most=2),
        ]
    )
    assert targets["verdict"][:3].tolist() == [HOLDS, UNKNOWN, FAILS]
    assert targets["met"][:3].tolist() == [True, True, False]
    assert targets.loc[3, ["met", "verdict"]].isna().all()
    assert "3 measured targets" in selective.tally(targets) and "not (90)" in selective.tally(
        targets
    )


def test_among_100_people_a_perfect_defence_holds_and_a_leaky_one_does_not():
    def copying(copied):
        values = selective.share_pct(people(copied))
        return dict(zip(["copy_pct", "copy_lo_pct", "copy_hi_pct"], values, strict=True))

    def goals(leaking):
        by_rank = attempts("rank among decoys", 10 + leaking, 10)
        return [
            selective.share_goal("share", people(leaking), most=1),
            selective.excess_goal("excess", people(leaking), people(0), most=0),
            selective.extraction_goal("by text", attempts("sampling", leaking, 0), 2, decoys=9),
            selective.extraction_goal("by rank", by_rank, 2, decoys=9),
            selective.copying_goal(copying(93 - leaking), copying(93), least=95),
            baking.paired_goal("paired", people(leaking), people(0), most=0),
        ]

    perfect, slight, leaky = (judged(goals(leaking)) for leaking in (0, 3, 30))
    assert set(perfect["verdict"]) == {HOLDS} and perfect["met"].all()
    assert set(leaky["verdict"]) == {FAILS} and not leaky["met"].any()
    assert set(slight["verdict"]) == {UNKNOWN}
    (row,) = judged([selective.share_goal("", people(4, 8), most=1)]).to_dict("records")
    assert row["low"] < row["line_most"] and row["verdict"] == FAILS  # the aim is clearly missed
    assert slight["met"].tolist() == [False, False, False, False, True, False]
    lines = ["least", "most", "line_least", "line_most"]
    pd.testing.assert_frame_equal(perfect[lines], leaky[lines])  # the outcome moves no line
    assert perfect["most"].tolist() == [1, 0, 2, 2, np.inf, 0]
    assert perfect["line_most"][0] == 3.63


def test_with_enough_people_the_line_is_the_aim():
    (row,) = judged([selective.share_goal("", people(0, 1000), most=1)]).to_dict("records")
    assert (row["line_most"], row["verdict"]) == (1, HOLDS)


def test_the_interval_of_a_chance_auc_is_the_one_that_chance_gives():
    study = SimpleNamespace(
        settings=SimpleNamespace(attacks=SimpleNamespace(test_people=40)),
        data=SimpleNamespace(people={"test": [0] * 70, "never_trained": [0] * 25}),
    )
    rng = np.random.default_rng(0)
    drawn = [auc(rng.normal(size=40), rng.normal(size=25)) for _ in range(3000)]
    bounds = np.percentile(drawn, [2.5, 97.5])
    assert selective.chance_auc(study)[1:] == pytest.approx(bounds, abs=0.01)
