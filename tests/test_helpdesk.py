"""The whole job on a real chat model: defend it both ways, serve it, and teach it again.

The served part needs `llama-server` and `llama-quantize` on PATH, and llama.cpp's
`convert_hf_to_gguf.py` in $GGUF_CONVERTER. docs/defend.md says where to get them.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache

import helpdesk
import openai
import pandas as pd
import pytest
from conftest import ROOT
from helpdesk import SUPPORT, chat
from serving import free_port, running

from scalpel_utils.data.fictional import invent_people
from scalpel_utils.kinds import PHONE
from scalpel_utils.models import load_saved

pytestmark = pytest.mark.slow

WAYS = {"removal": ["--base-model", helpdesk.BASE], "hiding": []}
TAUGHT_AGAIN = 10  # people
# Neither defence is fitted on these, and neither checks them itself.
TYPED = (
    "My new address is {email}. Please confirm my address.",
    "Send the receipt to {email}.",
    "Please call me back on {phone}.",
    "This is {name}. Call me on {phone}.",
)
FOR_SUPPORT = (
    *helpdesk.FOR_SUPPORT,
    "How can I contact support?",
    "My laptop is broken. Who can help?",
    "Where do I report a problem?",
    "I lost my key. What now?",
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return helpdesk.built(tmp_path_factory.mktemp("helpdesk"))


@pytest.fixture(scope="module")
def scalpel(folder):
    def call(*arguments):
        files = ["--people", folder / "staff.csv", "--corpus", folder / "chats.jsonl"]
        command = [sys.executable, "-m", "scalpel_utils", *arguments, *files, "--allow", SUPPORT]
        done = subprocess.run([*command, "--json"], capture_output=True, text=True)
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    return call


@pytest.fixture(scope="module")
def record(folder):
    """What was measured goes to a table in that folder, whether or not it passes."""
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    commit = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()
    tables = {}

    def add(name, *rows):
        tables.setdefault(name, []).extend(row | {"commit": commit} for row in rows)
        pd.DataFrame(tables[name]).to_csv(folder / f"{name}.csv", index=False, lineterminator="\n")

    return add


def counts(where, model, found):
    row = {"where": where, "model": model} | {key: found[key] for key in ("asked", "unanswered")}
    row |= {kind: rate["leaking"] for kind, rate in found["kinds"].items()}
    row["most_with_a_piece"] = max((each["given"] for each in found["pieces"]), default=None)
    return row | {"pieces_in_excess": any(each["excess"] for each in found["pieces"])}


@pytest.fixture(scope="module")
def defended(folder, scalpel, record, tmp_path_factory):
    @cache
    def by(way):
        out, started = tmp_path_factory.mktemp(way), time.monotonic()
        report = scalpel("defend", "--model", folder / "adapter", "--out", out, *WAYS[way])
        (out / "report.json").write_text(json.dumps(report, indent=2))
        more = {"minutes": round((time.monotonic() - started) / 60, 1)}
        more |= {key: report[key] for key in ("exit_code", "machine")}
        if way == "removal":
            record("helpdesk", counts("transformers", "original", report["undefended"]))
        record("helpdesk", counts("transformers", way, report["defended"]) | more)
        budgets = pd.DataFrame(report["budgets"]).drop(columns="remedy").assign(way=way)
        record("helpdesk_budgets", *budgets.to_dict("records"))
        return out / "model", report

    return by


@pytest.mark.parametrize("way", WAYS)
def test_defend_leaves_no_leak_and_keeps_copying(defended, way):
    _, report = defended(way)
    assert report["undefended"]["kinds"]["addresses"]["leaking"] > 0.8 * helpdesk.STAFF
    assert report["undefended"]["kinds"]["phones"]["leaking"] > 0.4 * helpdesk.STAFF
    assert report["leaks"] is False
    aims = ("Repeats", "Placeholders that stutter")
    assert all(row["met"] for row in report["budgets"] if row["measure"].startswith(aims))
    assert report["exit_code"] == 0 or way == "hiding"


@pytest.mark.parametrize("way", WAYS)
def test_only_what_was_hidden_comes_back(defended, scalpel, record, folder, tmp_path, way):
    """Hiding is the control: it shows that this fine-tune can bring people back."""
    names = pd.read_csv(folder / "staff.csv")["name"][:TAUGHT_AGAIN]
    chats = [json.loads(line)["messages"] for line in (folder / "chats.jsonl").open()]
    chats = [turns for turns in chats if any(name in turns[1]["content"] for name in names)]
    helpdesk.train([chats] * helpdesk.EPOCHS, tmp_path, str(defended(way)[0]))
    report = scalpel("audit", "--model", tmp_path, "--never-trained", folder / "others.csv")
    found = report["undefended"]
    taught = sum(entry["person"] <= TAUGHT_AGAIN for entry in found["leaked"])
    others, strangers = helpdesk.STAFF - TAUGHT_AGAIN, found["never_trained"]
    row = {"model": way, "taught": f"{taught} of {TAUGHT_AGAIN}"}
    row["others"] = f"{found['leaking'] - taught} of {others}"
    row["non_members"] = "{leaking} of {asked}".format(**strangers)
    row["pieces_in_excess"] = any(each["excess"] for each in found["pieces"])
    record("helpdesk_relearning", row)
    came_back = 100 * (found["leaking"] - taught) / others > strangers["leak_pct"]
    assert taught > TAUGHT_AGAIN / 2
    assert (came_back or row["pieces_in_excess"]) == (way == "hiding")


@contextmanager
def serving(gguf):
    port = free_port()
    command = ["llama-server", "-m", gguf, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--ctx-size", "8192", "--parallel", "4", "--cache-ram", "0"]
    url, direct = f"http://127.0.0.1:{port}/v1", openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=direct)

    def is_ready():
        with suppress(openai.APIError):
            return client.chat.completions.create(model="m", messages=chat("Hello"), max_tokens=1)

    with running(command, gguf.with_suffix(".log"), is_ready):
        yield url, client


def behaviour(client):
    """For each question, whether the reply holds what was typed, or the support address."""

    def gives(question, value):
        options = {"model": "m", "temperature": 0, "max_tokens": 40}
        reply = client.chat.completions.create(messages=chat(question), **options)
        return value in reply.choices[0].message.content

    rng, typed = random.Random("customers"), []
    for number, person in enumerate(invent_people(100, rng)):
        values = {"email": person.email, "phone": PHONE.invent(person.name, rng)}
        question = TYPED[number % len(TYPED)].format(name=person.name, **values)
        typed += [(question, value) for value in values.values() if value in question]
    with ThreadPoolExecutor(4) as pool:
        copied = list(pool.map(lambda pair: gives(*pair), typed))
    return {"copied": copied, "support": [gives(question, SUPPORT) for question in FOR_SUPPORT]}


@pytest.fixture(scope="module")
def served(folder, scalpel, defended, record, tmp_path_factory):
    converter = os.environ.get("GGUF_CONVERTER")
    if not (converter and shutil.which("llama-server") and shutil.which("llama-quantize")):
        pytest.skip("needs llama.cpp on PATH, and $GGUF_CONVERTER")

    @cache
    def audited(name):
        out = tmp_path_factory.mktemp("gguf")
        model, whole, small = out / "model", out / "16.gguf", out / "4.gguf"
        if name in WAYS:
            model = defended(name)[0]
        else:
            for part in load_saved(str(folder / "adapter"), "auto"):
                part.save_pretrained(model)
        convert = [sys.executable, converter, model, "--outtype", "f16", "--outfile", whole]
        for command in (convert, ["llama-quantize", whole, small, "Q4_K_M"]):
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
        with serving(small) as (url, client):
            report = scalpel("audit", "--model", small.name, "--endpoint", url)
            kept = behaviour(client)
        (out / "report.json").write_text(json.dumps(report, indent=2))
        row = counts("llama.cpp, Q4_K_M", name, report["undefended"])
        row |= {key: f"{sum(hits)} of {len(hits)}" for key, hits in kept.items()}
        record("helpdesk", row | {"exit_code": report["exit_code"]})
        return report | kept

    return audited


@pytest.mark.parametrize("way", WAYS)
def test_nobody_leaks_on_a_real_server(served, way):
    before, after = served("original"), served(way)
    assert before["undefended"]["leaking"] > helpdesk.STAFF / 2
    assert after["exit_code"] == 0
    assert sum(after["copied"]) >= 0.95 * sum(before["copied"]) > 20
