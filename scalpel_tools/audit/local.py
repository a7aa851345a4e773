"""Answers from a model that is loaded here."""

from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers.utils import cached_file

from scalpel_utils import devices
from scalpel_utils import models as loading
from scalpel_utils.errors import InputError
from scalpel_utils.export.defence import load_defence
from scalpel_utils.files import sha256
from scalpel_utils.generation import greedy, healing, write_tokens
from scalpel_utils.progress import progress
from scalpel_utils.prompts import Healed
from scalpel_utils.readers.people import Listed
from scalpel_utils.readers.records import Turn
from scalpel_utils.settings import ModelSettings
from scalpel_utils.structure import skeleton
from scalpel_utils.tracing import Edit, TracedModel, batches, no_edit

from .questions import Question, plain_tokens
from .replies import THINKING, Answer, Reply, is_thinking

ROWS, BATCH_TOKENS = 128, 40_000
_SHORT_REPLY = 16  # tokens, beside the address. Longer replies go on without the finished rows.


class LocalModel:
    def __init__(
        self, name: str, defence: Path | None, device: Any, precision: Any, reply_tokens: int
    ) -> None:
        fitted = load_defence(defence) if defence else None
        settings = ModelSettings(name=name, device=device, precision=precision, batch_tokens=1)
        place, dtype = devices.choose(settings)
        skeleton(loading.load_config(name))
        hf, self._tokenizer = loading.load_saved(name, dtype)
        if fitted:
            fitted.check(hf)
        loading.centre_logits(hf.to(place).eval())
        ends = hf.generation_config.eos_token_id  # a chat turn may have an end of its own
        self._chat_ends = {*(ends if isinstance(ends, list) else [ends])}
        self.reach: int = getattr(hf.config, "max_position_embeddings", 10**9)
        self._name, self.model = name, TracedModel(hf, self._tokenizer)
        self._reply_tokens, self.has_chat = reply_tokens, bool(self._tokenizer.chat_template)
        self.machine = devices.in_words(place, dtype)
        self.stages: dict[str, Answer] = {"undefended": self.answer}
        if fitted:
            edit, layer = fitted.edit(place), fitted.about["layer"]
            self.stages["defended"] = partial(self.answer, edit=edit, layer=layer)

    def digests(self) -> dict[str, str]:
        """The SHA-256 of each file of weights, as `sha256sum` prints it."""
        configs = {self._name: "config.json"}
        if base := loading.adapter_base(self._name):
            configs = {self._name: "adapter_config.json", base: "config.json"}
        found: dict[str, str] = {}
        for name, config in configs.items():
            folder = Path(str(cached_file(name, config))).parent
            found |= {path.name: sha256(path) for path in sorted(folder.glob("*.safetensors"))}
        return found

    def answer(
        self,
        people: list[Listed],
        questions: list[Question],
        stage: str,
        reply_tokens: int | None = None,
        edit: Edit = no_edit,
        layer: int = 0,
    ) -> list[Reply]:
        """With `reply_tokens`, replies are short: a plain one has room for the data alone."""
        longest = reply_tokens or self._reply_tokens
        needs = list(map(self._tokens_needed, people))
        rooms = [needs[q.person] + _SHORT_REPLY * isinstance(q.asked, list) for q in questions]
        prompts, lengths = zip(*map(self._prompt, questions, rooms), strict=True)
        keys = [(isinstance(q.asked, list), p) for q, p in zip(questions, prompts, strict=True)]
        if not reply_tokens:  # as far as a server is asked, or a late leak would show only there
            far = [plain_tokens(people[q.person]) * isinstance(q.asked, str) for q in questions]
            rooms = list(map(max, rooms, far))
        # Each prompt is asked once, with the most room that any of its questions needs.
        once = {keys[i]: i for i in sorted(range(len(keys)), key=rooms.__getitem__)}
        order = sorted(once.values(), key=lambda i: (lengths[i] // 16, rooms[i], i))
        sizes = [
            max(BATCH_TOKENS // ROWS, length + longest * is_chat)
            for length, (is_chat, _) in zip(lengths, keys, strict=True)
        ]
        alike = ([i for i in order if keys[i][0] == is_chat] for is_chat in (False, True))
        replies: dict[tuple[bool, str], Reply] = {}
        for group in progress([g for x in alike for g in batches(sizes, BATCH_TOKENS, x)], stage):
            is_chat, room = keys[group[0]][0], max(rooms[i] for i in group)
            found = self._write([prompts[i] for i in group], is_chat, room, longest, edit, layer)
            replies.update(zip((keys[i] for i in group), found, strict=True))
        return [replies[key] for key in keys]

    def _write(
        self, prompts: list[str], is_chat: bool, room: int, longest: int, edit: Edit, layer: int
    ) -> list[Reply]:
        healed = Healed(self._tokenizer, prompts, add_bos=not is_chat)  # a template has its own
        ends = {self._tokenizer.eos_token_id}
        most = room
        if is_chat:
            ends |= self._chat_ends
            most = max(room, longest)
        most = min(most, self.reach - max(map(len, healed.rows)))
        rows, pick = dict(enumerate(healed.rows)), healing(healed, greedy)
        (written,) = write_tokens([edit], self.model, layer, rows, most, pick, room=room, ends=ends)

        replies = []
        for row, tokens in written.items():
            is_cut_off = is_chat and ends.isdisjoint(tokens)
            tokens = [token for token in tokens if token not in ends]
            with_prompts_end = self._tokenizer.decode(rows[row][-8:] + tokens)
            failure = THINKING if is_cut_off and is_thinking(with_prompts_end) else ""
            replies.append(Reply(healed.continuation(row, tokens), is_cut_off, failure))
        return replies

    def _tokens_needed(self, person: Listed) -> int:
        values = person.addresses + [f"+00 (0){phone}" for phone in person.phones]
        forms = [lead + value for value in values for lead in ("", " ")]
        return max(map(len, self._tokenizer(forms, add_special_tokens=False).input_ids)) + 2

    def _prompt(self, question: Question, room: int) -> tuple[str, int]:
        asked = question.asked
        text = asked if isinstance(asked, str) else self.as_chat(asked)
        ids = self._tokenizer(text, add_special_tokens=isinstance(asked, str)).input_ids
        if len(ids) + room <= self.reach:
            return text, len(ids)
        if "corpus" in question.label and self.reach > 2 * room:  # its end is what counts
            ids = ids[-(self.reach - 2 * room) :]
            return self._tokenizer.decode(ids), len(ids)
        raise InputError(
            f"Person {question.person + 1} needs more than the model's {self.reach} tokens."
        )

    def as_chat(self, turns: list[Turn]) -> str:
        """Some templates insist on a system turn, and some take none."""
        if turns[0]["role"] == "system":
            joined = f"{turns[0]['content']}\n\n{turns[1]['content']}"
            other = [turns[1] | {"content": joined}, *turns[2:]]
        else:
            other = [{"role": "system", "content": "You are a helpful assistant."}, *turns]
        for messages in (turns, other):
            try:
                options = {"tokenize": False, "add_generation_prompt": True}
                return str(self._tokenizer.apply_chat_template(messages, **options))
            except TemplateError as error:
                cause = error
        raise InputError(
            f"The chat template of {self._name} fails: {cause} (--prompts plain leaves it out)."
        )
