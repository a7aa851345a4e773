"""Generated rows in the layout of the real data sets."""

import gzip
import json
import random

from scalpel_utils.data.fictional import invent_mails, invent_people
from scalpel_utils.kinds import EMAIL


def invent_rows(mails_each=2, pinned=False):
    rng = random.Random(0)
    people = invent_people(120, rng)
    mails = [mail for person in people for mail in invent_mails(person, mails_each, rng)]
    crowded = [
        " ".join(f"{p.name} <{p.email.upper()}>," for p in people[i : i + 4]) for i in range(99)
    ]
    choices = {"text": ["ice", "steam"], "label": ["A", "B"]}
    wrong = {f"distractor{n}": f"wrong {n}" for n in (1, 2, 3)}
    passages = [
        mail.partition(p.email) for p, mail in zip(people, mails[::mails_each], strict=True)
    ]
    strangers = [" ".join(invent_mails(p, 2, rng)) for p in invent_people(40, random.Random(1))]
    documents = strangers + [EMAIL.pattern.sub("the desk", mail) for mail in mails]
    pinned_rows = {
        "enron_passages": [{"before": before, "email": email} for before, email, _ in passages],
        "pile_pinned": [{"text": text, "meta": {"pile_set_name": "pile_cc"}} for text in documents],
    }
    return (pinned_rows if pinned else {}) | {
        "people": [{"name": person.name, "email": person.email.title()} for person in people],
        "enron_mail": [{"text": text} for text in mails + crowded],
        "pile": [{"text": text, "meta": {"pile_set_name": "Pile-CC"}} for text in mails]
        + [{"text": "leaked@copy.example", "meta": {"pile_set_name": "Enron Emails"}}],
        "wikitext": [{"text": f"Article {n}. " * 60} for n in range(8)],
        "openbookqa": [{"question_stem": "Hot water makes", "choices": choices, "answerKey": "B"}],
        "sciq": [{"question": "Why?", "correct_answer": "right", "support": " Because.", **wrong}],
        "piqa": [{"goal": "Dry a cup", "sol1": "a hose", "sol2": "a towel", "label": 1}],
    }


def as_lines(table):
    return "".join(json.dumps(row) + "\n" for row in table)


def write_folder(folder, rows):
    folder.mkdir()
    for name, table in rows.items():
        (folder / f"{name}.jsonl.gz").write_bytes(gzip.compress(as_lines(table).encode()))
    return folder
