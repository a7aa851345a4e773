"""A user's corpus, in each form."""

import gzip
import json
import mailbox
from email.message import EmailMessage

import pandas as pd
import pytest

from scalpel_utils import InputError
from scalpel_utils._internal.readers.corpus import read_corpus

TEXTS = ['Zoë wrote, "hello".\nFrom here on, two lines.', "x" * 200_000]


def mail(text):
    message = EmailMessage()
    message["From"], message["Received"] = "Zoë Plumgarth <zoe@river.example>", "by nobody"
    message.set_content(text, cte="base64")
    message.add_attachment(b"\0attached", "application", "octet-stream")
    return message


def test_text_files_json_lines_and_csv_give_the_same_texts(tmp_path):
    (tmp_path / "folder" / "inner").mkdir(parents=True)
    (tmp_path / "folder" / "a.txt").write_bytes(TEXTS[0].replace("\n", "\r\n").encode("cp1252"))
    (tmp_path / "folder" / "inner" / "b").write_text(TEXTS[1], encoding="utf-16")
    (tmp_path / "folder" / ".DS_Store").write_bytes(b"\0")
    table = pd.DataFrame({"id": [1, 2], "Text": TEXTS})
    table.to_csv(tmp_path / "a.csv", sep=";", encoding="utf-8-sig")
    table.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    chats = [{"messages": [{"role": "user", "content": text}]} for text in TEXTS]
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(json.dumps(chats).encode()))
    for name in ("folder", "a.csv", "a.jsonl", "a.json.gz"):
        assert read_corpus(tmp_path / name) == TEXTS, name


@pytest.mark.parametrize("kind", [mailbox.mbox, mailbox.Maildir])
def test_mail_gives_its_people_and_its_decoded_body(kind, tmp_path):
    box = kind(tmp_path / "Inbox")
    for text in TEXTS:
        box.add(mail(text))
    box.close()
    expected = [f"From: Zoë Plumgarth <zoe@river.example>\n\n{text}\n" for text in TEXTS]
    assert sorted(read_corpus(tmp_path / "Inbox")) == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b" \n", "holds no text"),
        ("a.pdf", b"%PDF\0", "a.pdf: it is not text"),
        ("a.jsonl", b'{"text": "a"}\n{"text', "line 2 is not valid JSON"),
        ("a.csv", b"id,words\n1,a", "no field named text"),
    ],
)
def test_a_bad_corpus_names_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_corpus(tmp_path)
