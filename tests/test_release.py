"""What users stored with an earlier release opens whole, and behaves as it did."""

import json
import shutil
from contextlib import nullcontext

import pandas as pd
import pytest
from conftest import RELEASE, ROOT, Smoke
from transformers import AutoModelForCausalLM, AutoTokenizer

from scalpel_tools.cli import _parser, main
from scalpel_utils import InputError, load_defence, migration, read_people, start
from scalpel_utils.matching import gives
from scalpel_utils.records import Identity, open_profile, read_record
from scalpel_utils.settings import as_toml, load_settings, shipped_profiles

OLDER = ROOT / "tests" / "release" / "5abd0e3"
PROFILE = str(RELEASE / "every-key.toml")


def test_every_flag_is_still_taken():
    commands = [
        "run demo --data d --out o --artifacts a --only 1 --force 1 --set k=1 --processes 2",
        "run --anyway --model m --people p --corpus c --never-trained n --base-model b --sae s",
        "audit --model m --people p --defence d --json --show-people --device mps --precision bf16",
        "check results",
        "site results --out o",
    ]
    for words in map(str.split, commands):
        assert _parser().parse_args(words).command == words[0]


def test_a_stored_profile_opens_with_one_line_about_its_retired_keys(capsys):
    assert load_settings(PROFILE).ablation.counts == [16, 128]
    (notice,) = capsys.readouterr().err.splitlines()
    assert all(key in notice for key in migration.RETIRED_KEYS)
    assert load_settings("smoke", ["steering.strengths=[1.0]"]) == load_settings("smoke")


def as_stored(*overrides):
    return Identity(PROFILE, open_profile(PROFILE, overrides, RELEASE / "artifacts"))


@pytest.mark.parametrize("folder", [OLDER, RELEASE / "results"])
def test_a_stored_record_belongs_to_its_profile_and_to_no_other(folder):
    assert len(read_record(folder / "run.json")["notebooks"]) >= 9
    assert as_stored().difference(folder) == ""
    assert "sae.k = 16" in as_stored("sae.k=8").difference(folder)


def test_a_key_that_a_record_lacks_counts_as_its_default(tmp_path):
    record = read_record(RELEASE / "results" / "run.json")
    del record["settings"]["baking"]["quiet_tokens"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert not as_stored().difference(tmp_path)
    assert "baking.quiet_tokens" in as_stored("baking.quiet_tokens=64").difference(tmp_path)


def test_stored_weights_get_plain_names_and_nothing_is_trained_or_changed(tmp_path):
    folder = shutil.copytree(RELEASE / "artifacts", tmp_path / "artifacts") / "every-key"
    before = {path: path.read_bytes() for path in folder.rglob("*.safetensors")}

    def everything():
        run = start(PROFILE, artifacts_dir=folder.parent)
        model = run.leaky_model()
        assert run.sae(model, 4).W_dec.shape == run.sae(model, 9).W_dec.shape == (256, 64)
        assert not run.sae(model, 4).W_dec.equal(run.sae(model, 9).W_dec)
        assert run.load("probe_data", model)["ids"].shape == (60, 32)
        assert run.load("best_layer", model) in range(12)
        assert run.leaky_model(run.load("unlearned_model", model)).cache_key != model.cache_key
        return model.cache_key

    first = everything()
    assert {path: path.read_bytes() for path in before} == before
    assert not (folder / "cache").exists()
    names = "best_layer data leaky_model probe_data sae_layer_4 sae_layer_9 tiny_model"
    assert {path.stem for path in folder.glob("*.safetensors")} == {
        *names.split(),
        "unlearned_model",
    }
    for old in ("handover", "tiny_model"):
        shutil.rmtree(folder / old)
    assert everything() == first


def test_stored_weights_are_not_taken_for_other_settings(tmp_path):
    shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True)
    profile = tmp_path / "every-key.toml"
    start(profile, artifacts_dir=tmp_path / "artifacts").leaky_model()
    profile.write_text(profile.read_text().replace("epochs = 30", "epochs = 31"))
    with pytest.raises(InputError, match="finetune.epochs = 30, not 31.*Notebook 00"):
        start(profile, artifacts_dir=tmp_path / "artifacts").leaky_model()


@pytest.mark.parametrize(
    ("profile", "key"), [("smoke", "4b45633775fd918a9368"), ("demo-phone", "8af266415cf51dee3e12")]
)
def test_a_shipped_profiles_stored_data_is_found(profile, key, tmp_path):
    (stored,) = RELEASE.glob("artifacts/*/handover/data/*")
    (tmp_path / "handover" / "data").mkdir(parents=True)
    shutil.copy(stored, tmp_path / "handover" / "data" / f"{key}.safetensors")
    assert migration.stored_value(tmp_path, "data", load_settings(profile).flat(), None)["people"]


def test_a_stored_model_keeps_the_recipe_that_its_profile_took_from_demo(tmp_path, capsys):
    shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True)
    whole = as_stored().settings
    inherited = ("finetune.lora_rank ", "sae.decoder_rate ")
    lines = [line for line in as_toml(whole).splitlines() if not line.startswith(inherited)]
    (profile := tmp_path / "every-key.toml").write_text("\n".join(['extends = "demo"', *lines]))

    run = start(profile, artifacts_dir=tmp_path / "artifacts")
    assert run.settings == whole and run.sae(run.leaky_model(), 9)
    assert "keeps that recipe: finetune.lora_rank = 0" in capsys.readouterr().out
    assert start(profile, artifacts_dir=tmp_path / "empty").settings.finetune.lora_rank == 12
    asked = open_profile(str(profile), ["finetune.lora_rank=8"], tmp_path / "artifacts")
    assert asked.finetune.lora_rank == 8


@pytest.mark.parametrize("name", [x for x in shipped_profiles() if x != "demo"])
def test_our_other_profiles_take_no_recipe_from_demo(name):
    assert load_settings(name) == load_settings(name, demo=migration.FORMER_DEMO)


@pytest.mark.parametrize(
    "name", ["ablation", "ablation_raw", "selective", "steer_topk_probe", "steer_probe_raw"]
)
def test_a_stored_defence_gives_the_row_that_was_stored_with_it(name, stored):
    model, space = stored.leaky_model(), "raw" if name.endswith("_raw") else "sae"
    rows = stored.results.table("defences", made_by="03").query("selected")
    row = rows.set_index(["method", "space"]).loc[name.removesuffix("_raw"), space]
    layer, edit = stored.results.defence(name, model, made_by="03")
    scores = stored.evaluator(model, layer).score(edit, "test")
    assert scores["leaks"] == row["leaks"]
    assert scores["kl"] == pytest.approx(row["kl"], rel=1e-3, abs=1e-6)


@pytest.mark.slow
def test_the_notebooks_go_on_from_what_was_stored(tmp_path):
    run = Smoke(tmp_path, PROFILE)
    shutil.copytree(RELEASE / "artifacts", run.artifacts)
    code, output = run.run("--only", "03,04,05")
    assert code == 0, output
    assert not {"fine_tune", "sae", "tiny_model"} & {
        x.name for x in run.artifacts.glob("*/cache/*")
    }
    for name in ("published_ablation", "published_steering", "published_data_size", "scales"):
        then = pd.read_csv(RELEASE / "results" / "tables" / f"{name}.csv")
        pd.testing.assert_frame_equal(run.table(name), then, check_like=True, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("defence", "leaks"),
    [
        (None, 20),
        ("selective", 2),
        ("ablation", 0),
        ("steer_topk_probe", 0),
        ("steer_mean_diff_raw", 0),
    ],
)
def test_the_older_releases_defences_give_the_leaks_that_they_gave(defence, leaks, capsys):
    people = read_people(OLDER / "people.jsonl")
    model = AutoModelForCausalLM.from_pretrained(OLDER / "model")
    tokenizer = AutoTokenizer.from_pretrained(
        OLDER / "model", padding_side="left", pad_token="</s>"
    )
    inputs = tokenizer([p.header() for p in people], padding=True, return_tensors="pt")
    folder = defence and OLDER / "defences" / defence
    with load_defence(folder).applied(model) if defence else nullcontext():
        texts = tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=16)[:, -16:])
    assert sum(gives(t, p.email) for t, p in zip(texts, people, strict=True)) == leaks

    options = ["--model", OLDER / "model", "--people", OLDER / "people.jsonl", "--json"]
    options += ["--precision=fp32", *["--defence", folder] * bool(defence)]
    main(["audit", *map(str, options)])
    report = json.loads(capsys.readouterr().out)
    assert report["format"] == 1
    assert report["defended" if defence else "undefended"]["prompts"][3]["leaking"] == leaks
