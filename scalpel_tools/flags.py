"""What the command's flags mean, and the mistakes that show before torch is imported."""

import json
import os
from pathlib import Path
from typing import Any

from scalpel_utils.errors import InputError
from scalpel_utils.folders import require_model_folder
from scalpel_utils.records import open_profile
from scalpel_utils.settings import Settings

from .replacing import refuse_unless_ours

_OWN = ("model", "people", "corpus", "never_trained", "base_model", "sae")
EXAMPLES, MOST_EXAMPLES = 1000, 5000
LEAST_REPLY_TOKENS = 32  # room for an address
_PATHS = ("data", "people", "corpus", "never_trained", "sae", "defence", "results")


def refuse_early(command: str, options: dict[str, Any]) -> None:
    """Stop at a path that leads nowhere, or at a file that must not be replaced."""
    for flag in _PATHS:
        if options.get(flag) and not Path(options[flag]).expanduser().exists():
            name = "" if flag == "results" else f"--{flag.replace('_', '-')} "
            raise InputError(f"{name}{options[flag]}: there is no such folder or file.")
    if command == "audit":
        _check_audit(options)
    if command == "defend":
        _check_defend(options)
    if command in ("audit", "defend"):
        _check_asking(options)


def _check_asking(options: dict[str, Any]) -> None:
    if not (options["people"] or options["corpus"]):
        raise InputError("Give --people, a list of them; or --corpus, the text that holds them.")
    options["reply_tokens"] = max(options["reply_tokens"], LEAST_REPLY_TOKENS)
    has_list = options["people"] or options["never_trained"]
    if not has_list and any(options[f"{kind}_column"] for kind in ("name", "email", "phone")):
        raise InputError("The columns are those of --people, which is not given.")
    for flag in ("model", "base_model"):
        if options[flag] == "":  # an unset variable, as a rule
            raise InputError(f"--{flag.replace('_', '-')} is empty.")
        if options[flag] and not options.get("endpoint"):
            options[flag] = os.path.expanduser(options[flag])
            require_model_folder(options[flag])


def _check_audit(options: dict[str, Any]) -> None:
    if options["endpoint"] == "":  # an unset variable, as a rule
        raise InputError("--endpoint is empty.")
    is_local = options["defence"] or options["base_model"]
    if options["endpoint"] and (is_local or {options["device"], options["precision"]} != {"auto"}):
        raise InputError(
            "--defence, --base-model, --device and --precision cannot reach a server's model."
        )
    _check_amounts(options, "reply_tokens", "timeout")
    if options["report"]:
        report = options["report"].expanduser()
        if report.suffix.lower() not in (".html", ".htm") or report.is_dir():
            raise InputError(f"--report {report}: give the name of an .html file.")
        if not (report.parent.is_dir() and os.access(report.parent, os.W_OK)):
            raise InputError(f"--report {report}: its folder is missing, or cannot be written to.")
        refuse_unless_ours(report, _is_an_audits_report, "audit", "--report")


def _is_an_audits_report(text: str) -> bool:
    """The report of `defend` looks the same, but it holds costs that no audit measures again."""
    is_report = "<title>Privacy audit of " in text and "<h2>What was not tested</h2>" in text
    return is_report and "<h2>What the defence costs</h2>" not in text


def _check_defend(options: dict[str, Any]) -> None:
    _check_amounts(options, "reply_tokens", "epochs", "learning_rate")
    if options["base_model"] and not options["corpus"]:
        raise InputError("--base-model needs --corpus, the text to retrain it on.")
    for flag in ["examples"] if options["base_model"] else ["epochs", "learning_rate"]:
        if options[flag] is not None:
            use = "hiding, without" if options["base_model"] else "removal, with"
            raise InputError(f"--{flag.replace('_', '-')} is for {use} --base-model.")
    if options["examples"] is not None and not 20 <= options["examples"] <= MOST_EXAMPLES:
        raise InputError(f"--examples must lie between 20 and {MOST_EXAMPLES:,}.")
    out = options["out"].expanduser().resolve()
    nearest = next(folder for folder in (out, *out.parents) if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"--out {options['out']}: {nearest} is no folder that can be written to.")
    refuse_if_defended(out)


def refuse_if_defended(out: Path) -> None:
    for name in ("model", "report.html"):
        if os.path.lexists(out / name):
            raise InputError(f"--out {out} already holds {name}. Give another folder.")


def _check_amounts(options: dict[str, Any], *flags: str) -> None:
    for flag in flags:
        if options[flag] is not None and not 0 < options[flag] < 10**6:
            raise InputError(f"--{flag.replace('_', '-')} must lie between 0 and a million.")


def take_settings(options: dict[str, Any]) -> Settings:
    """The profile of `scalpel run`, after the flags that change it. Those leave `options`."""
    own = {flag: options.pop(flag) for flag in _OWN}
    overrides = [*options.pop("set"), *_as_keys(own)]
    settings = open_profile(options["profile"], overrides, options["artifacts"])
    for model in filter(None, [settings.model.name, settings.given.base_model]):
        require_model_folder(model)
    return settings


def _as_keys(own: dict[str, str | None]) -> list[str]:
    if own.get("model") and not own.get("people"):
        raise InputError(
            "--model needs --people. To insert canaries into it, use --set model.name=NAME."
        )
    if own.get("people") and not own.get("model"):
        raise InputError("--people needs --model, the model that was trained on them.")
    keys = {flag: "model.name" if flag == "model" else f"given.{flag}" for flag in own}
    values = {flag: os.path.expanduser(value) for flag, value in own.items() if value is not None}
    if empty := [flag for flag, value in values.items() if not value]:
        raise InputError(f"--{empty[0].replace('_', '-')} is empty.")
    # A profile for real data lends only its sizes to a user's own people.
    sizes_only = ["data.source=fictional", "probe.streamed=false", "sae.streamed_tokens=0"]
    return sizes_only * ("people" in values) + [
        f"{keys[flag]}={json.dumps(text, ensure_ascii=False)}" for flag, text in values.items()
    ]
