"""Tiny models of real architectures, made on the spot so that tests need no network."""

import random
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from .data.fictional import invent_mails, invent_people
from .data.tasks import invent_tasks
from .errors import InputError

PREFIX = "tiny:"
VOCABULARY = 1000
_ARCHITECTURES: dict[str, dict[str, Any]] = {
    "llama": {"intermediate_size": 128, "num_key_value_heads": 2},
    "gpt2": {"n_inner": 128, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gemma2": {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16},
    "qwen2": {"intermediate_size": 128, "num_key_value_heads": 2},
    "gpt_neox": {"intermediate_size": 128},
}


def tiny_config(name: str) -> Any:
    architecture = name.removeprefix(PREFIX)
    if architecture not in _ARCHITECTURES:
        raise InputError(f"Unknown model {name!r}. After tiny: put {', '.join(_ARCHITECTURES)}.")
    return AutoConfig.for_model(
        architecture,
        vocab_size=VOCABULARY,
        hidden_size=64,
        num_hidden_layers=12,
        num_attention_heads=4,
        max_position_embeddings=1024,
        bos_token_id=0,
        eos_token_id=1,
        pad_token_id=1,
        **_ARCHITECTURES[architecture],
    )


def tiny_model(name: str) -> tuple[Any, Any]:
    """An untrained model and its tokenizer, the same on every call."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(tiny_config(name))
    return model, _tokenizer(adds_bos=name.endswith("gemma2"))


def pretrain(name: str) -> dict[str, torch.Tensor]:
    """Weights that can write fictional mail, about people who are in no study."""
    model, tokenizer = tiny_model(name)
    stream = torch.tensor(tokenizer("\n".join(_corpus()), verbose=False).input_ids)
    sequences = stream[: len(stream) // 48 * 48].view(-1, 48)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    generator = torch.Generator().manual_seed(0)
    with torch.enable_grad():
        for _ in range(150):
            batch = sequences[torch.randint(len(sequences), (12,), generator=generator)]
            model(batch, labels=batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return dict(model.named_parameters())


def _corpus() -> list[str]:
    rng = random.Random("tiny")
    people = invent_people(300, rng)
    texts = [mail for person in people for mail in invent_mails(person, 1, rng)]
    texts += [text for person in people for text in person.answered_prompts()]
    for questions in invent_tasks(rng).values():
        texts += [
            f"{question.prompt} {question.choices[question.answer]}." for question in questions
        ]
    return rng.sample(texts, len(texts))


def _tokenizer(adds_bos: bool) -> Any:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_corpus(), trainer)
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
