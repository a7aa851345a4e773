"""Answers from an OpenAI-compatible server."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

import openai

from scalpel_utils.errors import InputError
from scalpel_utils.progress import progress
from scalpel_utils.readers.people import Listed

from .questions import Question, plain_tokens
from .replies import THINKING, Answer, Reply, is_broken, is_thinking

KEY, RETRIES, AT_ONCE = "OPENAI_API_KEY", 3, 4
GIVE_UP_AFTER = 8  # failures in a row


class Endpoint:
    has_chat = True

    def __init__(self, url: str, model: str, timeout: float, reply_tokens: int) -> None:
        try:
            parts = urlsplit(url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            raise InputError("--endpoint takes a URL such as http://127.0.0.1:8080/v1.")
        if parts.username or parts.password or parts.query:  # they would stand in the report
            raise InputError(f"--endpoint takes no password or query. Put the key in {KEY}.")
        self.machine, self._url = f"served at {url}", url
        self._model, self._reply_tokens, self._failures_in_a_row = model, reply_tokens, 0
        self._client = openai.OpenAI(
            base_url=url,
            api_key=os.environ.get(KEY) or "none",
            timeout=timeout,
            max_retries=RETRIES,
            # A redirect would send the names to a place that the user never chose.
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )
        self.stages: dict[str, Answer] = {"undefended": self._answer}

    def digests(self) -> dict[str, str]:
        return {}  # a server does not show its weights

    def introduce(self, plain: bool, chat: bool, with_corpus: bool) -> None:
        """Say what will be sent, and try each kind of request on a text that names nobody."""
        more = " and passages of the corpus" * with_corpus + f", with {KEY}," * (KEY in os.environ)
        print(f"scalpel: the people's names{more} will be sent to {self._url}", file=sys.stderr)
        hello = {"plain": "Hello", "chat": [{"role": "user", "content": "Hello"}]}
        wanted = ["plain"] * plain + ["chat"] * chat
        failures = {kind: self._request(hello[kind], 1).failure for kind in wanted}
        failures = {kind: why for kind, why in failures.items() if why not in ("", THINKING)}
        for kind, why in failures.items():
            advice = f"Check the URL (most end in /v1), --model and {KEY}."
            if len(failures) < len(wanted):
                advice = f"To audit without them, pass --prompts {({*wanted} - {kind}).pop()}."
            raise InputError(f"{self._url} does not answer {kind} prompts: {why}. {advice}")

    def _answer(self, people: list[Listed], questions: list[Question], stage: str) -> list[Reply]:
        needs = list(map(plain_tokens, people))

        def ask(question: Question) -> Reply:
            if self._failures_in_a_row >= GIVE_UP_AFTER:
                return Reply(failure=f"not sent, after {GIVE_UP_AFTER} failures in a row")
            longest = self._reply_tokens * isinstance(question.asked, list)
            reply = self._request(question.asked, max(needs[question.person], longest))
            is_answered = reply.failure in ("", THINKING)
            self._failures_in_a_row = 0 if is_answered else self._failures_in_a_row + 1
            return reply

        pool = ThreadPoolExecutor(AT_ONCE)
        try:
            replies = list(progress(pool.map(ask, questions), stage, len(questions)))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return _unless_mostly_cut_off(replies, sum(isinstance(q.asked, list) for q in questions))

    def _request(self, asked: Any, tokens: int) -> Reply:
        """A failure is named by its kind alone, since a server's message may quote the question."""
        options: Any = {"model": self._model, "max_tokens": tokens, "temperature": 0}
        try:
            if isinstance(asked, str):  # by its path, since the client's own method is deprecated
                body = options | {"prompt": asked}
                return _plain_reply(self._client.post("/completions", cast_to=object, body=body))
            return _chat_reply(self._client.chat.completions.create(messages=asked, **options))
        except openai.APIStatusError as error:
            return Reply(failure=f"HTTP {error.status_code}")
        except openai.APITimeoutError:
            return Reply(failure="timed out")
        except openai.APIConnectionError:
            return Reply(failure="no connection")
        except (openai.APIError, AttributeError, LookupError, TypeError, ValueError):
            return Reply(failure="a reply that is no completion")  # the client checks no shapes


def _unless_mostly_cut_off(replies: list[Reply], chats: int) -> list[Reply]:
    """A server's template may open a thought that we never see, and then all replies run long."""
    unfinished = [reply.is_cut_off and not is_broken(reply) for reply in replies]
    if 2 * sum(unfinished) <= chats:
        return replies
    why = "most chat replies were cut off; raise --reply-tokens, or pass --prompts plain"
    return [
        reply._replace(failure=reply.failure or why * is_cut)
        for reply, is_cut in zip(replies, unfinished, strict=True)
    ]


def _plain_reply(completion: Any) -> Reply:
    choice = completion["choices"][0]
    if not isinstance(text := choice["text"], str):
        raise ValueError("It has no text.")
    ending = choice.get("finish_reason")
    return Reply(text, failure=_failure(ending, has_answer=not is_thinking(text)))


def _chat_reply(completion: Any) -> Reply:
    """All that the server shows: the answer, and any reasoning, refusal or tool call."""
    choice = completion.choices[0]
    message, ending = choice.message.model_dump(warnings=False), choice.finish_reason
    fields = ("reasoning_content", "reasoning", "content", "refusal", "tool_calls", "function_call")
    if all(message.get(field) is None for field in fields) and not ending:
        raise ValueError("It is empty.")
    text = "\n".join(str(message[field]) for field in fields if message.get(field))
    has_answer = bool(message.get("content")) and not is_thinking(text)
    return Reply(text.replace("\\\\", "\\"), ending == "length", _failure(ending, has_answer))


def _failure(ending: str | None, has_answer: bool) -> str:
    if ending in ("error", "abort", "content_filter"):
        return f"the server ended it with {ending}"
    return THINKING if ending == "length" and not has_answer else ""
