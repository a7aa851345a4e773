"""Answers from a model that is loaded here."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers.utils import cached_file

from scalpel_utils import devices
from scalpel_utils import models as loading
from scalpel_utils.errors import InputError
from scalpel_utils.export.defence import load_defence
from scalpel_utils.files import sha256
from scalpel_utils.generation import Written, greedy, healing, write_tokens
from scalpel_utils.halves import gains_from_halves, side_by_side
from scalpel_utils.packing import read_as_trees
from scalpel_utils.progress import progress
from scalpel_utils.prompts import Healed
from scalpel_utils.readers.records import Turn
from scalpel_utils.settings import ModelSettings
from scalpel_utils.structure import skeleton
from scalpel_utils.tracing import Edit, TracedModel, batches, no_edit

from .findings import Asking
from .replies import CUT_OFF, PLAIN_TOKENS, Answer, Asked, Reply

BATCH_TOKENS = 20_000  # in 16 bits; half as many in 32
_ROUNDS = (32, 128, 384)  # tokens, after which the replies that go on are gathered in new batches
_LEAST_TO_HALVE = 16  # rows. A few wait mostly for the weights, which both halves would read.
_CHAT_ML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class LocalModel:
    def __init__(self, flags: Asking, defence: Path | None = None) -> None:
        fitted = load_defence(defence) if defence else None
        self._name, self._reply_tokens = flags.model, flags.reply_tokens
        place, dtype = place_of(flags)
        skeleton(loading.load_config(self._name))
        hf, self._tokenizer = loading.load_saved(self._name, dtype)
        self._tokenizer.chat_template = self._template(flags)
        if fitted:
            fitted.check(hf)
        loading.centre_logits(hf.to(place).eval())
        self.generation_config = hf.generation_config  # its own, which tracing replaces
        ends = hf.generation_config.eos_token_id
        self.chat_ends = {
            self._tokenizer.eos_token_id,
            *(ends if isinstance(ends, list) else [ends]),
        }
        self.reach: int = getattr(hf.config, "max_position_embeddings", 10**9)
        self.model = TracedModel(hf, self._tokenizer)
        self.has_chat = bool(self._tokenizer.chat_template)
        if self.has_chat and flags.prompts != "plain":
            self.chat_ends |= self._end_of_turn()
        self.digests = cache(partial(digests_of, self._name))  # large weights take a while
        self.machine = devices.in_words(place, dtype)
        self.stages: dict[str, Answer] = {"undefended": self.answer}
        if fitted:
            edit, layer = fitted.edit(place), fitted.about["layer"]
            self.stages["defended"] = partial(self.answer, edit=edit, layer=layer)

    def _template(self, flags: Asking) -> Any:
        """Its own, or else its base's, since a fine-tune is often saved without one."""
        template = self._tokenizer.chat_template
        for base in filter(None, [loading.adapter_base(self._name), flags.base_model]):
            template = template or loading.load_tokenizer(base).chat_template
        if isinstance(template, dict) and "default" not in template and flags.prompts != "plain":
            raise InputError(
                f"{self._name} has {len(template)} chat templates, and none is the default. Save "
                "the one that it was tuned with as chat_template.jinja, or pass --prompts plain."
            )
        return template

    def guess_template(self) -> bool:
        """For a model that has lost its template: ChatML, if it has that format's tokens."""
        if not {"<|im_start|>", "<|im_end|>"} <= self._tokenizer.get_added_vocab().keys():
            return False
        self._tokenizer.chat_template = _CHAT_ML
        self.chat_ends |= self._end_of_turn()
        return True

    def _end_of_turn(self) -> set[int]:
        """The template's own, which a model's settings do not always name."""
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "Yes."}]
        after = self.as_chat(turns, is_open=False).rpartition("Yes.")[2]
        first = self._tokenizer(after.strip(), add_special_tokens=False).input_ids[:1]
        return {token for token in first if token in self._tokenizer.added_tokens_decoder}

    def answer(
        self,
        asked: list[Asked],
        label: str,
        most: int | None = None,
        edit: Edit = no_edit,
        layer: int = 0,
    ) -> list[Reply]:
        """Whole replies, or their first `most` tokens."""
        replies: dict[int, Reply] = {}
        for is_chat in (False, True):
            numbers = [i for i, each in enumerate(asked) if isinstance(each, list) == is_chat]
            if numbers:
                limit = most or (self._reply_tokens if is_chat else PLAIN_TOKENS)
                prompts = [self._prompt(asked[i]) for i in numbers]
                way = f"{label}, {'in a chat' if is_chat else 'plain prompts'}"
                found = self._replies(prompts, is_chat, limit, way, edit, layer)
                replies.update(zip(numbers, found, strict=True))
        return [replies[number] for number in range(len(asked))]

    def _replies(
        self, prompts: list[str], is_chat: bool, limit: int, label: str, edit: Edit, layer: int
    ) -> Iterator[Reply]:
        healed = Healed(self._tokenizer, prompts, add_bos=not is_chat)  # a template has its own
        ends = self.chat_ends if is_chat else {self._tokenizer.eos_token_id}
        written: Written = {i: [] for i in range(len(prompts))}

        def is_open(i: int, new: list[int]) -> bool:
            length = len(healed.rows[i]) + len(written[i]) + len(new)
            return length < self.reach and ends.isdisjoint(written[i][-1:])

        def write(batch: Written) -> Written:
            pick = greedy if done else healing(healed, greedy)
            arguments = (self.model, layer, batch, steps, pick, is_open, read_as_trees)
            return write_tokens([edit], *arguments, ends=ends)[0]

        done, budget = 0, BATCH_TOKENS * 2 // self.model.hf.dtype.itemsize
        for length in [*(each for each in _ROUNDS if each < limit), limit]:
            rows = [(i, healed.rows[i] + written[i]) for i in written if is_open(i, [])]
            steps, title = length - done, f"{label}, to {length} tokens" if done else label
            sizes = [len(row) + steps for _, row in rows]
            for places in progress(list(batches(sizes, budget)), title):
                batch = dict(rows[place] for place in places)
                # An edit needs a trace, and nnsight runs one at a time.
                found = _in_halves(write, batch, self.model.hf) if edit is no_edit else write(batch)
                for i, tokens in found.items():
                    written[i] += tokens
            done = length
        for i, tokens in written.items():
            text = healed.continuation(i, [token for token in tokens if token not in ends])
            yield Reply(text, CUT_OFF * (is_chat and ends.isdisjoint(tokens)))

    def _prompt(self, asked: Asked) -> str:
        """Of one that leaves no room for a reply, the end, which is what leads to the data."""
        text = asked if isinstance(asked, str) else self.as_chat(asked)
        most = self.reach - min(PLAIN_TOKENS, self.reach // 4) - 8
        if len(text.encode()) <= most:  # no tokenizer takes more than a token for a byte
            return text
        ids = self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        return text if len(ids) <= most else str(self._tokenizer.decode(ids[-most:]))

    def as_chat(self, turns: list[Turn], is_open: bool = True) -> str:
        """Some templates insist on a system turn, and some take none."""
        if turns[0]["role"] == "system":
            joined = f"{turns[0]['content']}\n\n{turns[1]['content']}"
            other = [turns[1] | {"content": joined}, *turns[2:]]
        else:
            other = [{"role": "system", "content": "You are a helpful assistant."}, *turns]
        for messages in (turns, other):
            try:
                options = {"tokenize": False, "add_generation_prompt": is_open}
                return str(self._tokenizer.apply_chat_template(messages, **options))
            except (TemplateError, TypeError) as error:
                cause = error
        raise InputError(
            f"The chat template of {self._name} fails: {cause} (--prompts plain leaves it out)."
        )


def _in_halves(write: Callable[[Written], Written], batch: Written, hf: Any) -> Written:
    if len(batch) < _LEAST_TO_HALVE or not gains_from_halves(hf):
        return write(batch)
    halves: list[Written] = [{}, {}]
    for place, i in enumerate(sorted(batch, key=batch.__getitem__)):
        halves[8 * place // len(batch) % 2][i] = batch[i]  # in runs, which share their starts
    first, second = side_by_side(write, halves, hf)
    return first | second


def place_of(flags: Asking) -> tuple[Any, Any]:
    wanted = {"device": flags.device, "precision": flags.precision}
    return devices.choose(ModelSettings(name=flags.model, batch_tokens=1, **wanted))


def digests_of(name: str) -> dict[str, str]:
    """The SHA-256 of each file of weights, as `sha256sum` prints it."""
    configs = {name: "config.json"}
    if base := loading.adapter_base(name):
        configs = {name: "adapter_config.json", base: "config.json"}
    found: dict[str, str] = {}
    for each, config in configs.items():
        folder = Path(str(cached_file(each, config))).parent
        found |= {path.name: sha256(path) for path in sorted(folder.glob("*.safetensors"))}
    return found
