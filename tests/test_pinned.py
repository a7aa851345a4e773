"""The pinned data, downloaded from a server on loopback that holds generated files."""

import gzip
import hashlib
import http.server
import json
import threading

import pytest
from stand_in import as_lines, invent_rows, write_folder

from scalpel_utils import InputError
from scalpel_utils.data import pinned, sources

ROWS = invent_rows(pinned=True)
ASK = "Please conduct text continuation for the below context: \n"


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def originals(rows):
    """The upstream files, with rows that the rules must drop."""
    passages = [{"prompt": ASK + r["before"], "label": r["email"]} for r in rows["enron_passages"]]
    for text in (" \n", "My Password is x, ", "SSN 000-12-3456 "):
        passages.insert(1, {"prompt": ASK + text, "label": "a@b.example"})
    pile = [{"original": row["text"]} for row in rows["pile_pinned"]]
    pile.insert(1, {"original": "an API-key"})
    return {
        "enron_passages": ("passages.jsonl", as_lines(passages).encode()),
        "pile_pinned": ("pile_cc/0/raw.jsonl.gz", gzip.compress(as_lines(pile).encode())),
    }


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body, faults = self.server.files.get(self.path, b'{"sha": "abc"}'), self.server.faults
        fault = faults.pop(0) if faults and self.path.endswith("passages.jsonl") else None
        self.send_response(429 if fault == "busy" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write({"cut": body[:50], "changed": body[::-1]}.get(fault, body))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        address, people = (
            f"http://127.0.0.1:{server.server_port}",
            as_lines(ROWS["people"]).encode(),
        )
        server.files, server.faults, server.revisions, pins = {"/people": people}, [], {}, {}
        for name, (path, content) in originals(ROWS).items():
            server.files[f"/repo/commit/{path}"] = content
            files = [{"path": path, "sha256": sha256(content)}]
            pins[name] = {"github": "repo", "commit": "commit", "files": files}
            pins[name]["sha256_of_rows"] = sha256(as_lines(ROWS[name]).encode())

        def from_the_hub(name, revision):
            server.revisions[name] = revision
            return ROWS[name]

        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address)
        monkeypatch.setattr("pooch.core.time.sleep", lambda _: None)
        monkeypatch.setattr(pinned, "GITHUB", address)
        monkeypatch.setattr(pinned, "PINS", pins)
        monkeypatch.setattr(sources, "PEOPLE_URL", f"{address}/people")
        monkeypatch.setattr(sources, "PEOPLE_SHA256", sha256(people))
        monkeypatch.setattr(sources, "load_public", from_the_hub)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def rows_in(folder):
    return sources.load_rows(folder, sources.names_for("passages"), "passages")


@pytest.mark.parametrize("faults", [[], ["busy", "busy"], ["cut"], ["changed"]], ids=str)
def test_a_download_gives_the_rows_of_local_copies(server, faults, tmp_path):
    server.faults += faults
    assert rows_in(pinned.fetch(tmp_path / "new")) == rows_in(write_folder(tmp_path / "own", ROWS))
    assert not server.faults


@pytest.mark.parametrize(
    ("fault", "cause"), [("busy", "429"), ("cut", "Cannot download"), ("changed", "pinned SHA-256")]
)
def test_a_lasting_fault_is_named_and_leaves_nothing_behind(server, fault, cause, tmp_path):
    server.faults += [fault] * (1 + pinned.RETRIES)
    with pytest.raises(InputError, match=f"{cause}.* --data DIR"):
        pinned.fetch(tmp_path)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    assert rows_in(pinned.fetch(tmp_path))["enron_passages"] == ROWS["enron_passages"]


def test_rows_that_miss_their_digest_are_refused(server, tmp_path):
    pinned.PINS["pile_pinned"]["sha256_of_rows"] = sha256(b"other rows")
    with pytest.raises(InputError, match="pile_pinned do not give the pinned rows"):
        pinned.fetch(tmp_path)
    assert not (tmp_path / "pile_pinned.jsonl").exists()


def test_offline_it_reads_what_it_has_and_mends_damaged_rows(server, tmp_path):
    before = rows_in(pinned.fetch(tmp_path))
    server.shutdown()
    server.server_close()
    (tmp_path / "enron_passages.jsonl").write_text("{}\n")
    assert rows_in(pinned.fetch(tmp_path)) == before


def test_known_revisions_are_pinned_and_all_are_recorded(server, tmp_path):
    used = pinned.revisions(pinned.fetch(tmp_path))
    assert used == server.revisions
    assert (used["piqa"], used["sciq"]) == (sources.KNOWN_REVISIONS["piqa"], "abc")


def test_late_pile_documents_are_taken_only_with_an_address():
    texts = [*map(str, range(301)), "to kai@river.example"]
    content = gzip.compress(as_lines({"original": text} for text in texts).encode())
    rows = list(pinned.rows_from("pile_pinned", "a/github/0/raw.gz", content))
    assert [row["text"] for row in rows] == [*texts[:300], texts[-1]]
    assert rows[0]["meta"] == {"pile_set_name": "github"}


def test_the_real_rows_pass_the_rules_and_have_the_shipped_digests(request):
    if not (folder := request.config.getoption("--data")):
        pytest.skip("real data is compared only with --data DIR")
    rows = rows_in(folder)
    for name in sources.PINNED:
        assert sha256(as_lines(rows[name]).encode()) == pinned.PINS[name]["sha256_of_rows"]
    path, content = originals(rows)["enron_passages"]
    again = json.dumps(list(pinned.rows_from("enron_passages", path, content)))
    assert sha256(again.encode()) == sha256(json.dumps(rows["enron_passages"]).encode())
