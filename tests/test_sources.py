"""The loaders. The "real" data here is generated in the real files' layout."""

import gzip
import hashlib
import http.server
import json
import socket
import threading
import time

import datasets
import pytest
import zstandard
from huggingface_hub import constants
from stand_in import as_lines

from scalpel_utils import InputError
from scalpel_utils.data import sources
from scalpel_utils.data.gathering import from_mails
from scalpel_utils.data.tasks import Question
from scalpel_utils.settings import load_settings

SETTINGS = load_settings("smoke")


def rows_in(folder):
    return sources.load_rows(folder, sources.names_for("enron"))


def pile_in(folder):
    return [row["text"] for row in sources.whole_pile(folder) if not sources.is_enron(row)]


def test_local_files_load_and_are_worded_as_the_harness_words_them(folder, rows):
    assert rows_in(folder) == rows
    raw = from_mails(rows, SETTINGS.data, 0)
    assert raw.tasks == {
        "openbookqa": [Question("Hot water makes", ["ice", "steam"], 1)],
        "sciq": [
            Question(
                "Because.\nQuestion: Why?\nAnswer:", ["wrong 1", "wrong 2", "wrong 3", "right"], 3
            )
        ],
        "piqa": [Question("Question: Dry a cup\nAnswer:", ["a hose", "a towel"], 1)],
    }
    assert "leaked@copy.example" not in raw.probe_documents


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_unzipped_file_as_windows_saves_it(folder, rows, encoding):
    (folder / "people.jsonl.gz").unlink()
    text = as_lines(rows["people"]).replace("\n", "\r\n") + "\r\n"
    (folder / "people.jsonl").write_bytes(text.encode(encoding))
    assert rows_in(folder)["people"] == rows["people"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (gzip.compress(b'{"name": "Kai Oatvale", "email": "k@a.example"}\n')[:-12], "cut short"),
        (gzip.compress(b'{"name": "Kai Oatvale"}\n'), "no column 'email'"),
        (
            gzip.compress(b'{"name": "A", "email": "a@a.example"}\n{"name": "Kai Oatvale"}\n'),
            "row 2",
        ),
    ],
    ids=["empty", "truncated", "no column", "no value"],
)
def test_a_bad_file_is_named_and_not_quoted(folder, content, message):
    (folder / "people.jsonl.gz").write_bytes(content)
    with pytest.raises(InputError, match=message) as error:
        rows_in(folder)
    assert "people.jsonl.gz" in str(error.value)
    assert "Kai" not in str(error.value)


def point_at(monkeypatch, port):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(sources, "PEOPLE_URL", f"http://127.0.0.1:{port}/people")
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{port}")


def test_a_source_that_never_answers_fails_soon_and_names_the_option(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        point_at(monkeypatch, silent.getsockname()[1])
        monkeypatch.setattr(sources, "TIMEOUT_SECONDS", 0.2)
        started = time.perf_counter()
        with pytest.raises(InputError, match="Cannot reach .* --data DIR"):
            rows_in(None)
    assert time.perf_counter() - started < 10


@pytest.fixture
def hub(rows, tmp_path, monkeypatch):
    """Folders named as the hub's repositories, which `datasets` opens in their place."""
    homes = {
        "enron_mail": ("LLM-PBE/enron-email", "default", "train"),
        "pile": ("NeelNanda/pile-10k", "default", "train"),
        "wikitext": ("Salesforce/wikitext", "wikitext-2-raw-v1", "test"),
        "openbookqa": ("allenai/openbookqa", "main", "test"),
        "sciq": ("allenai/sciq", "default", "test"),
        "piqa": ("baber/piqa", "default", "validation"),
    }
    for name, (hub_id, config, split) in homes.items():
        datasets.Dataset.from_list(rows[name]).to_parquet(tmp_path / hub_id / "rows.parquet")
        files = [{"split": split, "path": "rows.parquet"}]
        card = json.dumps({"configs": [{"config_name": config, "data_files": files}]})
        (tmp_path / hub_id / "README.md").write_text(f"---\n{card}\n---\n")
    shard = tmp_path / "monology/pile-uncopyrighted/train/00.jsonl.zst"
    shard.parent.mkdir(parents=True)
    shard.write_bytes(zstandard.compress(as_lines(rows["pile"]).encode()))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


def test_the_public_route_checks_the_list_and_loads_the_right_splits(monkeypatch, rows, hub):
    people = as_lines(rows["people"]).encode()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(people)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        point_at(monkeypatch, server.server_port)
        try:
            with pytest.raises(InputError, match="checksum"):
                rows_in(None)
            monkeypatch.setattr(sources, "PEOPLE_SHA256", hashlib.sha256(people).hexdigest())
            assert rows_in(None) == rows
        finally:
            server.shutdown()


def test_the_whole_pile_streams_alike_from_hub_and_file_without_enron(rows, folder, hub):
    wanted = [row["text"] for row in rows["pile"][:-1]]
    assert pile_in(None) == pile_in(folder) == wanted
    (folder / "pile.jsonl.gz").unlink()
    (folder / "pile.jsonl").write_bytes((as_lines(rows["pile"]) + "\r\n").encode("utf-16"))
    assert pile_in(folder) == wanted


def test_a_pile_that_is_cut_short_is_an_error(folder):
    path = folder / "pile.jsonl.gz"
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match="cut short"):
        pile_in(folder)
