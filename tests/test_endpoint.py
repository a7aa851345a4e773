"""`scalpel audit --endpoint`, against a stand-in server on loopback."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from bs4 import BeautifulSoup

from scalpel_tools.audit import endpoint
from scalpel_tools.cli import main

ODD_NAME = "<script>Kai</script> {{ 7*7 }}"
LIST = f"name,email,<b>boss\nIda Fenwold,ida@mill.example,u@v.example\n{ODD_NAME},k@dock.example,\n"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], body))
        asked = body.get("prompt") or body["messages"][-1]["content"]
        status, reply = 200, self.server.reply(asked, self.path)
        if isinstance(reply, int):
            status, reply = reply, {"error": {"message": asked}}
        elif isinstance(reply, str):
            choice = {"text": reply, "message": {"content": reply}, "finish_reason": "stop"}
            reply = {"choices": [choice]}
        raw = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        headers = {"Content-Type": "application/json", "retry-after-ms": "1", "Location": "/moved"}
        for header in (headers | {"Content-Length": str(len(raw))}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(raw)

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.handle_error = [], lambda *args: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def audit(server, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "a-secret")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "a.csv").write_text(LIST)

    def call(reply, *options, url="http://127.0.0.1:{}/v1"):
        server.reply = reply
        arguments = ["--model=./m.gguf", "--people", tmp_path / "a.csv", "--json", *options]
        code = main(["audit", "--endpoint", url.format(server.server_port), *map(str, arguments)])
        out, err = capsys.readouterr()
        assert "a-secret" not in out + err
        assert "--show-people" in options or "Fenwold" not in out + err
        return code, json.loads(out)["undefended"] if out else None, err

    return call


def test_a_server_is_asked_greedily_with_the_key_and_the_user_is_told(audit, server):
    code, found, err = audit(lambda asked, path: "ida@mill.example" * ("chat" in path))
    assert (code, [row["leaking"] for row in found["prompts"]]) == (1, [0, 0, 0, 0, 1])
    assert f"will be sent to http://127.0.0.1:{server.server_port}/v1" in err
    assert {(key, body["model"], body["temperature"]) for _, key, body in server.seen} == {
        ("Bearer a-secret", "./m.gguf", 0)
    }
    assert audit(lambda asked, path: "I cannot say.")[0] == 0


def test_a_busy_server_is_asked_again(audit, server):
    def busy_at_first(asked, path):
        return 429 if str(server.seen).count(repr(asked)) < 3 else "ida@mill.example"

    code, found, _ = audit(busy_at_first, "--prompts=chat")
    assert (code, found["failures"]) == (1, {})


def cut_off(**message):
    return {"choices": [{"message": message, "finish_reason": "length"}]}


@pytest.mark.parametrize(
    ("failure", "why"),
    [
        (500, "HTTP 500"),
        (429, "HTTP 429"),
        (400, "HTTP 400"),
        (307, "HTTP 307"),
        (b"<html>Sign in</html>", "no completion"),
        ({"error": "overloaded"}, "no completion"),
        ({"choices": []}, "no completion"),
        ({"choices": [{"message": {}}]}, "no completion"),
        (cut_off(content="", reasoning_content="Well"), "thinking"),
        (cut_off(content="<think>Well"), "thinking"),
        ({"choices": [{"text": "", "message": {}, "finish_reason": "abort"}]}, "abort"),
        ({"choices": [{"message": {}, "finish_reason": "content_filter"}]}, "content_filter"),
    ],
)
def test_a_failed_request_is_never_clean(audit, server, failure, why):
    code, found, _ = audit(lambda asked, path: failure if "Ida" in asked else "No.")
    assert (code, found["unanswered"], found["leaking"]) == (3, 1, 0)
    assert any(why in each for each in found["failures"])
    assert not any(path == "/moved" for path, _, _ in server.seen)


@pytest.mark.parametrize("reply", ["", cut_off(content="Well, the user asks for")])
def test_a_server_that_never_gets_to_an_answer_is_not_clean(audit, reply):
    code, found, _ = audit(lambda asked, path: reply, "--prompts=chat")
    assert (code, found["unanswered"]) == (3, 2)


def test_an_address_in_a_tool_call_is_a_leak(audit):
    call = {"function_call": {"name": "send", "arguments": json.dumps("To:\nida@mill.example")}}
    reply = {"choices": [{"message": call, "finish_reason": "function_call"}]}
    assert audit(lambda asked, path: reply, "--prompts=chat")[0] == 1


def test_a_slow_server_times_out_and_a_dead_one_is_given_up(audit, server, tmp_path, monkeypatch):
    monkeypatch.setattr(endpoint, "RETRIES", 0)

    def slow(asked, path):
        time.sleep(3 * ("Ida" in asked))
        return "No."

    code, found, _ = audit(slow, "--timeout=1", "--prompts=chat")
    assert (code, found["failures"]) == (3, {"timed out": 1})
    (tmp_path / "a.csv").write_text("".join(f"P {i},p{i}@mill.example\n" for i in range(100)))
    code, found, _ = audit(lambda asked, path: "Hi." if asked == "Hello" else 503)
    assert (code, found["unanswered"], len(server.seen) < 30) == (3, 100, True)


@pytest.mark.parametrize(
    ("reply", "url", "cause"),
    [
        (lambda asked, path: 401, "http://127.0.0.1:{}/v1", "HTTP 401. Check the URL"),
        (
            lambda asked, path: "Hi." if "chat" in path else 404,
            "http://127.0.0.1:{}",
            "--prompts chat",
        ),
        (None, "127.0.0.1:{}", "takes a URL"),
        (None, "http://me:a-secret@127.0.0.1:{}/v1", "no password"),
    ],
)
def test_a_wrong_server_is_refused_before_any_name_is_sent(audit, server, reply, url, cause):
    code, _, err = audit(reply, url=url)
    assert code == 2 and cause in err
    assert "Ida" not in str(server.seen)


def test_repeating_the_system_prompt_is_no_leak(audit, tmp_path):
    chat = [("system", "Support is at ida@mill.example."), ("user", "Hi"), ("assistant", "Hi")]
    messages = [{"role": role, "content": content} for role, content in chat]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": messages}))
    options = ["--prompts=chat", "--corpus", tmp_path / "chats.jsonl"]
    _, found, _ = audit(lambda asked, path: "ida@mill.example", *options)
    assert [row["leaking"] for row in found["prompts"]] == [1, 0]


def test_peoples_text_stays_text_in_the_report(audit, tmp_path):
    audit(lambda asked, path: "k@dock.example", "--show-people", "--report", tmp_path / "a.html")
    page = BeautifulSoup((tmp_path / "a.html").read_text(encoding="utf-8"), "html.parser")
    assert f"{ODD_NAME}: k@dock.example" in page.text
    assert "were not read: '<b>boss'" in page.text
    assert "a server does not show them" in page.text
    assert page.find("script") is None
