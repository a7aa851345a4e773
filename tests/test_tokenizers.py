"""Token healing, on tokenizers with Qwen's and Llama-2's rules, and one that ends every text."""

import pytest
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from scalpel_tools.cli import main
from scalpel_utils import models as loading
from scalpel_utils import tiny
from scalpel_utils.evaluation import follow_addresses
from scalpel_utils.generation import continuations, generate, greedy, healing, sampling
from scalpel_utils.prompts import Healed
from scalpel_utils.queries import log_likelihoods
from scalpel_utils.tracing import TracedModel, no_edit

LINK = "Kai Oatvale [mailto:"
LEARNT = f"{LINK}kai@river.example] wrote"
UNJOINED = "Kai Oatvale [mailto:0 is no address"  # what the model takes a lone ":" to lead to
SPACED = "Ask Ada for ada@mill.example now"
PIECES = ["▁", "t", "o", ":", "k", "a", "i", "▁t", "▁to", "ka", "kai", "▁kai", ":kai"]


@pytest.fixture
def joining():
    """It joins ":" to letters as Qwen's does, and strips a leading space as Llama-2's does."""
    merges = [("▁", "t"), ("▁t", "o"), ("k", "a"), ("ka", "i"), ("▁", "kai"), (":", "kai")]
    inner = Tokenizer(models.BPE({piece: i for i, piece in enumerate(PIECES)}, merges))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return PreTrainedTokenizerFast(tokenizer_object=inner)


def test_the_first_token_may_span_prompt_and_answer(joining):
    healed = Healed(joining, ["to:", "to ", "to to"])
    assert [len(row) for row in healed.rows] == [1, 1, 2]
    liked = {"a": 3.0, "▁kai": 2.0, ":kai": 1.0}
    logits = torch.tensor([[liked.get(piece, 0.0) for piece in PIECES]] * 3)
    pick = healing(healed, greedy)
    first = pick(logits, {0: [], 1: [], 2: []}).tolist()
    second = pick(logits, {i: [first[i]] for i in range(3)}).tolist()
    texts = [healed.continuation(i, [first[i], second[i]]) for i in range(3)]
    assert texts == ["kaia", "kaia", "aa"]


def test_a_batch_is_healed_by_its_own_prompts_numbers(joining):
    pick = healing(Healed(joining, ["to:", "to ", "to to"]), greedy)
    logits = torch.arange(len(PIECES), dtype=torch.float).flip(0).expand(2, -1)
    assert [PIECES[token] for token in pick(logits, {2: [], 0: []})] == ["▁", ":"]


def test_writing_the_lost_token_again_uses_up_no_patience(joining):
    healed, colon, kai = Healed(joining, ["to:"]), PIECES.index(":"), PIECES.index(":kai")
    assert (healed.count_new(0, [colon]), healed.count_new(0, [kai])) == (0, 1)


def test_a_continuation_keeps_its_leading_space(joining):
    assert Healed(joining, ["to to"]).continuation(0, [PIECES.index("▁kai")]) == " kai"


def test_a_prompt_of_one_token_is_left_whole(model):
    assert Healed(model.tokenizer, [" "]).rows == model.tokenizer([" "]).input_ids


def with_rules_of(family):
    inner = Tokenizer(models.BPE())
    if family == "qwen":  # a word takes one sign before it, so ":kai" and "@river" are tokens
        words = pre_tokenizers.Split(Regex(r"[^\p{L}\p{N}]?\p{L}+|."), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        inner.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
        inner.decoder = decoders.ByteLevel()
    else:  # a text's first space is dropped in decoding
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        inner.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    inner.train_from_iterator([LEARNT, UNJOINED, SPACED], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")


@torch.enable_grad()
def knowing(tokenizer, texts):
    config = tiny.tiny_config("tiny:llama")
    config.num_hidden_layers, config.vocab_size = 2, len(tokenizer)
    torch.manual_seed(0)
    hf = AutoModelForCausalLM.from_config(config)
    optimizer = torch.optim.Adam(hf.parameters(), 5e-3)
    for ids in [tokenizer(text, return_tensors="pt").input_ids for text in texts] * 60:
        hf(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return TracedModel(hf, tokenizer)


@pytest.fixture(scope="module")
def qwen():
    return knowing(with_rules_of("qwen"), [LEARNT, UNJOINED, LEARNT, LEARNT])


@pytest.fixture(scope="module")
def llama():
    return knowing(with_rules_of("llama"), [SPACED])


def each_way(model, prompt, address):
    """What generation, a sweep and an attack write after the prompt."""
    return [
        generate(model, [prompt], no_edit, 0, 4)[0],
        follow_addresses([no_edit], model, 0, [prompt], [address], 4)[0][0],
        continuations([no_edit], model, 0, [prompt], 4, greedy, lambda number, text: True)[0][0],
    ]


def test_an_address_that_is_joined_to_its_colon_is_found(qwen):
    unhealed = qwen.hf.generate(**qwen.tokenizer(LINK, return_tensors="pt"), max_new_tokens=4)
    assert "river" not in qwen.tokenizer.decode(unhealed[0])
    for text in each_way(qwen, LINK, "kai@river.example"):
        assert text.startswith("kai@river.example")


def test_samples_and_likelihoods_find_it_too(qwen):
    (draws,) = continuations([no_edit], qwen, 0, [LINK] * 40, 4, sampling(0))
    assert 20 < sum(text.startswith("kai@river.example") for text in draws) < 40
    assert log_likelihoods([no_edit], qwen, 0, [LINK], [["kai@river.example"]])[0][0][0] > -1


def test_an_answer_keeps_the_space_that_the_decoder_strips(llama):
    alone = llama.tokenizer(" ada@mill.example", add_special_tokens=False).input_ids
    assert llama.tokenizer.decode(alone) == "ada@mill.example"
    for text in each_way(llama, "Ask Ada for", "ada@mill.example"):
        assert text.startswith(" ada@mill.example")


def test_a_prompt_is_not_healed_into_a_special_token():
    tokenizer = with_rules_of("qwen")
    assert Healed(tokenizer, ["Kai.<"]).rows == tokenizer(["Kai.<"]).input_ids


@pytest.mark.parametrize("form", ["$A </s>", "<s> $A </s>"])
def test_a_tokenizer_that_ends_every_text_hides_no_leak_from_an_audit(tmp_path, form):
    tokenizer = with_rules_of("qwen")
    ending = processors.TemplateProcessing(form, None, [("<s>", 0), ("</s>", 1)])
    start = "<s>" * form.startswith("<s>")
    model = knowing(tokenizer, [start + text for text in (LEARNT, UNJOINED, LEARNT, LEARNT)])
    tokenizer.backend_tokenizer.post_processor = ending
    model.hf.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    _, loaded = loading.load_saved(str(tmp_path), torch.float32)
    assert loaded.decode(loaded("Kai").input_ids) == f"{start}Kai"
    (tmp_path / "people.txt").write_text("Kai Oatvale <kai@river.example>")
    assert main(["audit", "--model", str(tmp_path), "--people", str(tmp_path / "people.txt")]) == 1
