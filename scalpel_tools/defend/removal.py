"""Removal: the base model is trained again, on the corpus with nobody's data in it."""

import math
import random
from collections.abc import Iterator
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from scalpel_utils import models
from scalpel_utils.errors import InputError
from scalpel_utils.method.leaky_model import fine_tune
from scalpel_utils.packing import as_tree, can_pack
from scalpel_utils.progress import progress
from scalpel_utils.readers.records import Turn
from scalpel_utils.settings import FinetuneSettings
from scalpel_utils.structure import skeleton
from scalpel_utils.tracing import TracedModel
from scalpel_utils.training import Loop

from ..audit.findings import Audit
from ..audit.local import LocalModel, digests_of, place_of
from ..audit.replies import Exchange, as_text
from .costs import Checks
from .examples import from_corpus
from .gathering import HELD_OUT, MOST_DOCUMENTS, drawing_out, without_data
from .scrubbing import Scrubbed, Scrubber

RANK, ROWS, BATCH_TOKENS, CONTEXT = 16, 16, 2048, 1024
LEAST_EPOCHS, LEAST_STEPS = 3, 48
RATE_BY_WIDTH = 1.15  # wider models need a lower rate: this is 2e-3 at a width of 576
TOLD_SHARE = 0.45  # of the texts that recall, which are given with the data typed beforehand
MOST_ENDINGS, MOST_REPEATS = 500, 3  # in an epoch
_UNSCORED = -100


class Row(list[int]):
    """Token ids. `labels` has each again, unless the model is not to learn to write it."""

    labels: list[int]


class Removal:
    step = "training the base model without the data"
    held_out = frozenset[int]()

    def __init__(
        self, audit: Audit, base: str, seed: int, epochs: int | None, learning_rate: float | None
    ) -> None:
        self._audit, self._base, self._seed, self._epochs = audit, base, seed, epochs
        config = models.load_config(base)
        skeleton(config)
        if getattr(config, "quantization_config", None):
            raise InputError(f"--base-model {base} is quantised. Give the original.")
        self._rate = learning_rate or min(RATE_BY_WIDTH / config.hidden_size, 5e-3)
        self._rng, self._width = random.Random(seed), config.hidden_size
        self._scrubber = Scrubber(audit.people, audit.allowed, self._rng)
        self.values = self._scrubber.values

    def check(self, subject: LocalModel) -> None:
        theirs, ours = models.load_tokenizer(self._base), subject.model.tokenizer
        added = theirs.get_added_vocab()  # a fine-tune may rename a spare token
        words = {word: i for word, i in theirs.get_vocab().items() if word not in added}
        if self._width != subject.model.d_model or not words.items() <= ours.get_vocab().items():
            raise InputError(f"--base-model {self._base} has another width or other tokens.")
        self._base_size, self._digests = len(theirs), digests_of(self._base)
        if {*self._digests.values()} == {*subject.digests().values()}:
            raise InputError(
                "--base-model has the same weights as --model, so nothing would be removed. "
                "Give the model from before the fine-tune."
            )

    def prepare(self, subject: LocalModel, asked: list[Exchange]) -> Checks:
        audit, rng = self._audit, self._rng
        documents = [document for document in audit.documents if not document.calls_tools]
        self._with_tools = len(audit.documents) - len(documents)
        texts = [
            chat if len(chat) > 1 and (audit.chat or subject.has_chat) else _as_answer(text)
            for text, chat, _ in documents
        ]
        # Where nearly every answer gives data, the few others would hardly be learnt.
        keys = ({x.key for x in self.values.within(as_text(turns))} for turns in texts)
        without = [turns for turns, x in zip(texts, keys, strict=True) if x <= {*audit.allowed}]
        texts += without * min(MOST_REPEATS, len(texts) // (3 * len(without) + 1))
        self._batches = list[list[Row]]()
        self._add_epoch(texts, subject)
        if not self._batches:
            raise InputError("The corpus has nothing to train on, once tool calls are left out.")
        self._epochs = self._epochs or max(
            LEAST_EPOCHS, math.ceil(LEAST_STEPS / len(self._batches))
        )
        for _ in range(1, self._epochs):
            self._add_epoch(texts, subject)

        some = rng.sample(documents, min(len(documents), MOST_DOCUMENTS))
        answers = list({x.question: x for x in from_corpus(some, self.values, audit.chat)}.values())
        others = without_data(answers, self.values)
        allowed = {
            value: [x.asked for x in drawing_out(value, subject, audit, self.values, rng, False)]
            for value in audit.allowed.values()
        }
        return Checks(audit, self.values, (others or answers)[: 2 * HELD_OUT], allowed, self._seed)

    def _add_epoch(self, texts: list[list[Turn]], subject: LocalModel) -> None:
        rng, rows, self._left_out = self._rng, list[Row](), 0
        for turns in progress(texts, "taking the data out of the corpus"):
            told = rng.random() < TOLD_SHARE and self._scrubber.scrubbed(turns, as_told=True)
            if scrubbed := told or self._scrubber.scrubbed(turns):
                rows += rows_of(scrubbed, subject)
            else:
                self._left_out += 1
        count = min(MOST_ENDINGS, 2 * len(texts) // 3)
        system, chat = self._audit.learnt.system, self._audit.chat
        ours = [*self._scrubber.endings(system, chat, count)]
        ours += self._scrubber.read_back(system, count // 5 * chat)
        rows += [row for each in ours for row in rows_of(each, subject)]
        rng.shuffle(rows)
        count = max(1, min(ROWS, BATCH_TOKENS * len(rows) // max(1, sum(map(len, rows)))))
        # By length, so that a batch's halves take as long as each other.
        self._batches += [sorted(rows[i : i + count], key=len) for i in range(0, len(rows), count)]

    def take_from(self, subject: LocalModel) -> None:
        """Nothing but its tokens, and the embeddings of any that its fine-tune added."""
        hf, self._tokenizer = subject.model.hf, subject.model.tokenizer
        ends = (hf.get_input_embeddings(), hf.get_output_embeddings())
        self._added = [x.weight[self._base_size : len(self._tokenizer)].cpu().clone() for x in ends]

    def new_model(self) -> Any:
        place, dtype = place_of(self._audit.flags)
        hf = self._fresh_base(dtype).to(place)
        models.centre_logits(hf)
        unused: Any = {
            "general_share": 0,
            "copy_share": 0,
            "batch_size": ROWS,
            "epochs": self._epochs,
        }
        plan = FinetuneSettings(learning_rate=self._rate, lora_rank=RANK, **unused)
        base = TracedModel(hf, self._tokenizer)
        weights, self._losses = fine_tune(base, self._batches, plan, reply_loss, Loop(None))  # type: ignore[arg-type]
        if not math.isfinite(sum(self._losses)):
            raise InputError("The training's loss is not finite. Lower --learning-rate.")
        del base, hf
        return models.with_weights(self._fresh_base("auto"), weights, RANK)

    @torch.no_grad()
    def _fresh_base(self, dtype: torch.dtype | str) -> Any:
        hf, _ = models.load_saved(self._base, dtype)
        if len(self._tokenizer) > len(hf.get_input_embeddings().weight):
            hf.resize_token_embeddings(len(self._tokenizer), mean_resizing=False)
        ends = (hf.get_input_embeddings(), hf.get_output_embeddings())
        for end, added in zip(ends, self._added, strict=True):
            end.weight[self._base_size : self._base_size + len(added)] = added
        return hf

    def add_to(self, report: dict[str, Any]) -> None:
        tenth = max(1, len(self._losses) // 10)
        first, last = (sum(x) / tenth for x in (self._losses[:tenth], self._losses[-tenth:]))
        report |= {"method": "removal", "base_digests": self._digests}
        report["left_out"] = self._with_tools + self._left_out
        report["settings"] |= {"seed": self._seed, "epochs": self._epochs, "lora_rank": RANK}
        report["settings"] |= {"learning_rate": float(f"{self._rate:.3g}")}
        report["done"] = [
            "The data was removed: the base model was trained again, on the corpus with every "
            "address and phone number that was found replaced, listed or not, but for --allow's.",
            f"In {len(self._losses)} steps, its loss went from {first:.2f} to {last:.2f}.",
        ]


def rows_of(scrubbed: Scrubbed, subject: LocalModel) -> Iterator[Row]:
    """Only the assistant's words are scored, and invented data only where it is a copy."""
    tokenizer, turns = subject.model.tokenizer, scrubbed.turns
    if len(turns) == 1:
        text = turns[0]["content"] + tokenizer.eos_token
        texts, start_ids = [(text, [(scrubbed.asked, len(text))])], subject.model.start_ids
    else:
        texts, start_ids = _with_replies(turns, scrubbed.asked, subject), []
    context = min(CONTEXT, subject.reach)
    for text, replies in texts:
        is_scored = bytearray(len(text) + 1)
        for start, end in replies:
            is_scored[start:end] = b"\1" * (end - start)
        for value in scrubbed.typed:
            if (start := text.find(value)) >= 0:
                is_scored[start : start + len(value)] = bytes(len(value))
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        encoded = tokenizer(text, **options)
        pairs = zip(encoded.input_ids, encoded.offset_mapping, strict=True)
        labels = [token if is_scored[end - 1] else _UNSCORED for token, (_, end) in pairs]
        room = context - len(start_ids)
        for start in range(0, len(labels), room):
            row = Row(start_ids + encoded.input_ids[start : start + room])
            row.labels = [_UNSCORED] * len(start_ids) + labels[start : start + room]
            if set(row.labels[1:]) - {_UNSCORED}:
                yield row


def _with_replies(
    turns: list[Turn], first: int, subject: LocalModel
) -> list[tuple[str, list[tuple[int, int]]]]:
    """The conversation as text, and where its replies stand, from turn `first` on.

    It is several texts if the template rewrites earlier turns, as those of reasoning models do.
    """
    texts: list[tuple[str, list[tuple[int, int]]]] = []
    for place, turn in enumerate(turns):
        if (
            turn["role"] == "assistant"
            and place >= max(1, first)
            and turns[place - 1]["role"] == "user"
        ):
            text = subject.as_chat(turns[: place + 1], is_open=False).rstrip()
            start = len(commonprefix([subject.as_chat(turns[:place]), text]))
            earlier = texts.pop()[1] if texts and text.startswith(texts[-1][0]) else []
            texts.append((text, [*earlier, (start, len(text))]))
    return texts


def _as_answer(text: str) -> list[Turn]:
    return [{"role": "assistant", "content": text}]


def reply_loss(student: Any, batch: list[Row]) -> Tensor:
    device = student.device
    if not can_pack(student.config, sum(map(len, batch)) // 2):
        ids, labels = (
            pad_sequence([torch.tensor(x, device=device) for x in part], True, _UNSCORED)
            for part in (batch, [row.labels for row in batch])
        )
        loss: Tensor = student(ids.clamp(min=0), labels=labels, use_cache=False).loss
        return loss
    tree = as_tree([row[:-1] for row in batch], device, student.dtype)
    scored = [
        (place, label)
        for places, row in zip(tree.places, batch, strict=True)
        for place, label in zip(places, row.labels[1:], strict=True)
        if label != _UNSCORED
    ]
    places, wanted = torch.tensor(scored, device=device).T
    logits = student(**tree.inputs, logits_to_keep=places, use_cache=False).logits
    return F.cross_entropy(logits[0].float(), wanted)
