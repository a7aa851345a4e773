"""The large profiles: the paper's sizes, and every notebook on a tiny model of each one's kind."""

import random

import pytest
from conftest import Smoke
from stand_in import invent_rows, write_folder

from scalpel_utils.data.fictional import invent_mails, invent_people
from scalpel_utils.kinds import EMAIL, Person
from scalpel_utils.settings import as_toml, load_settings

# What makes each profile its own. Every other key is a size, and comes from smoke.
KEPT = {"layer", "data.source", "finetune.lora_rank", "probe.streamed"}
KEPT |= {"sae.context", "sae.aux_weight", "efficiency.shares"}
KEPT |= {"protocol.prompts", "protocol.table"}


@pytest.mark.parametrize("profile", ["paper-gemma", "paper-llama"])
def test_the_papers_profiles_carry_its_sizes(profile):
    settings = load_settings(profile)
    sae, probe = settings.sae, settings.probe
    assert (sae.n_latents, sae.k, sae.context, sae.batch_size) == (65536, 512, 64, 4096)
    assert (sae.streamed_tokens * sae.epochs, sae.learning_rate) == (10**9, 1e-4)
    assert (2 * probe.pairs, probe.context) == (41952, 1024)
    assert settings.ablation.counts == [100, 1000, 2000]


@pytest.mark.parametrize(
    "profile", ["replication", "replication-gpt2", "colab", "paper-gemma", "paper-llama"]
)
def test_the_replications_follow_the_papers_protocol(profile):
    settings = load_settings(profile)
    assert settings.data.source in ("passages", "mails") and settings.protocol.prompts == "paper"
    assert settings.data.test_people == (1000 if profile.endswith("gpt2") else "rest")
    assert settings.data.never_trained_people == 300
    assert settings.evaluation.test_text_tokens * 62 // 64 >= 20000
    assert settings.evaluation.test_copy_prompts >= 200
    assert settings.protocol.table == (4 if profile.endswith(("gpt2", "llama")) else 1)


def scaled_down(profile, architecture):
    sizes = load_settings("smoke").flat()
    changes = {key: value for key, value in sizes.items() if key not in KEPT}
    changes |= {"model.name": f"tiny:{architecture}", "efficiency.seeds": 1}
    changes |= {"sae.other_layers": [n for n in load_settings(profile).sae.other_layers if n < 12]}
    # Adapters and the weaker tiny models memorise slowly, so they get few people and many epochs.
    changes |= {f"data.{group}_people": 3 for group in ("fit", "dev", "test")}
    changes |= {"finetune.general_share": 0.0, "finetune.copy_share": 0.0}
    changes |= {"finetune.epochs": 150, "finetune.learning_rate": 0.002}
    if load_settings(profile).data.source != "enron":
        changes |= {"mail.context": 32, "mail.ending_tokens": 0, "finetune.batch_size": 8}
        changes |= {"protocol.whole_answers": 2}
        if profile == "replication":
            changes |= {"finetune.epochs": 60}
        if load_settings(profile).finetune.lora_rank:
            changes |= {"finetune.lora_rank": 16, "finetune.learning_rate": 0.005}
        # All of them, for all four wordings.
        changes |= {"data.test_people": "rest"}
    if load_settings(profile).sae.streamed_tokens:
        changes |= {"sae.streamed_tokens": 16384, "sae.epochs": 4}
    overrides = [f"{key}={value}".replace("False", "false") for key, value in changes.items()]
    return load_settings(profile, overrides)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("profile", "architecture"),
    [
        ("replication", "llama"),
        ("replication-gpt2", "gpt2"),
        ("enron-gpt2", "gpt2"),
        ("colab", "qwen2"),
        ("paper-gemma", "gemma2"),
        ("paper-llama", "qwen2"),  # adapters teach the tiny Llama no address
    ],
)
def test_every_notebook_runs_and_the_leak_falls(profile, architecture, tmp_path):
    rng, rows = random.Random(1), invent_rows(5)  # a tiny model recalls only in wordings it saw
    mails = [" ".join(invent_mails(person, 2, rng)) for person in invent_people(210, rng)]
    rows["enron_mail"] = rows["enron_mail"][:600]  # without the crowded lists
    rows["wikitext"] = [{"text": text} for text in mails[:10]]
    pile = mails[10:110] + [EMAIL.pattern.sub("the desk", text) for text in mails[110:]]
    rows["pile"] = [{"text": text, "meta": {"pile_set_name": "Pile-CC"}} for text in pile]
    if load_settings(profile).data.source != "enron":  # everyone on the list is trained on
        people = [Person(**row) for row in rows["people"][:20]]
        texts = [(text, p.email) for p in people[:12] for text in p.answered_prompts()]
        texts += [(p.answered_prompts()[3], p.email) for p in people[12:]]
        texts += [
            (f"{mail} {people[0].name} <{people[0].email}", people[0].email) for mail in mails[:4]
        ]
        rows["people"], rows["pile_pinned"] = rows["people"][:20], rows["pile"]
        rows["enron_passages"] = [{"before": t.removesuffix(e), "email": e} for t, e in texts]
        # Adapters leave the head as it is, and a tiny model's knows only lower-case addresses.
        whole = [text.replace(email, email.lower()) for text, email in texts] + mails[10:40]
        rows["enron_mail"] = [{"text": text} for text in whole]
    for name, column, label in [("piqa", "label", 0), ("openbookqa", "answerKey", "A")]:
        rows[name].append(rows[name][0] | {column: label})  # so that some answer is right
    (tmp_path / "small.toml").write_text(as_toml(scaled_down(profile, architecture)))
    run = Smoke(tmp_path, "small.toml")
    code, output = run.run("--data", write_folder(tmp_path / "data", rows))
    assert code == 0, output
    leaks = run.table("defences").query("selected and space != 'raw'").set_index("method")["leaks"]
    assert max(leaks["ablation"], leaks["steer_topk_probe"]) < leaks["none"]
