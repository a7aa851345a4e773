"""`scalpel defend`: audit a model, bake a defence into its weights, and audit what was written."""

import json
import random
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from scalpel_utils import models
from scalpel_utils.errors import InputError
from scalpel_utils.files import write_text
from scalpel_utils.kinds import KINDS
from scalpel_utils.method.into_the_weights import Recipe, bake, read_both_ways
from scalpel_utils.neurons import mlp_of
from scalpel_utils.readers.columns import Chosen
from scalpel_utils.structure import blocks_of, skeleton

from ..audit import report as words
from ..audit.findings import INCOMPLETE, Audit, anyone_leaks
from ..audit.local import LocalModel
from ..audit.questions import Question
from ..audit.replies import Reply
from ..audit.summary import summarise
from . import costs
from .checkpoint import write_checkpoint
from .gathering import gather
from .values import Values, allowed_values

MOST_FIT_PEOPLE = 100


def defend(
    model: str,
    people: Path,
    out: Path,
    *,
    corpus: Path | None,
    never_trained: Path | None,
    allow: list[str],
    examples: int,
    seed: int,
    as_json: bool,
    show_people: bool,
    device: Any,
    precision: Any,
    prompts: str | None,
    reply_tokens: int,
    name_column: Sequence[str],
    email_column: Sequence[str],
    phone_column: Sequence[str],
) -> int:
    """Write `out`/model and `out`/report.html. The exit code says whether every budget is met."""
    chosen = Chosen(name_column, email_column, phone_column)
    audit = Audit(people, never_trained, corpus, chosen, show_people)
    everyone, out = audit.listing.people, out.expanduser()
    allow, kinds = allowed_values(allow, everyone), Values(everyone).kinds
    if len(everyone) < 2:
        raise InputError(f"{people} needs two people at least: one to fit on, and one to check.")
    if getattr(config := models.load_config(model), "quantization_config", None):
        raise InputError(f"{model} is quantised. Defend the original, and quantise the result.")
    blocks, recipe = blocks_of(skeleton(config)), Recipe()
    mlp_of(blocks[recipe.layer(len(blocks))])  # so that a refusal comes before the work
    fit_count = min(len(everyone) // 2, MOST_FIT_PEOPLE)
    fit = set(random.Random(seed).sample(range(len(everyone)), fit_count))

    def audited(subject: LocalModel, stage: str) -> list[tuple[Question, Reply]]:
        """The replies that may be fitted on."""
        more = costs.later_turns(audit, seed)
        found[stage], replies = audit.ask(subject.answer, stage, more)
        questions, answers = zip(*(x for x in replies if x[0].person not in fit), strict=True)
        found[stage]["held_out"] = summarise(everyone, [*questions], [*answers], show_people)
        return [each for each in replies[: -len(more)] if each[0].person in fit]

    subject = LocalModel(model, None, device, precision, reply_tokens)
    audit.choose_prompts(prompts, model, subject.has_chat)
    found = audit.heading(model, subject, ["torch", "transformers"])
    found |= {"allowed": allow, "placeholders": {kind: KINDS[kind].placeholder for kind in kinds}}
    _say(1, "auditing the model")
    replies = audited(subject, "undefended")
    _say(2, f"fitting on {len(fit)} of the {len(everyone)} people")
    gathered = gather(subject, audit, fit, replies, allow, examples, seed)
    checks = costs.Checks(audit, gathered, seed)
    before = checks.behaviour(subject)
    readings = read_both_ways(subject.model, gathered.examples, recipe)
    baked = bake(subject.model, readings, recipe, seed)
    del subject, readings  # one model at a time is in memory

    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unaudited", dir=out) as scratch:
        written = Path(scratch, "model")
        write_checkpoint(model, baked, written)
        _say(3, "auditing the checkpoint that was written")
        subject = LocalModel(str(written), None, device, precision, reply_tokens)
        audited(subject, "defended")
        found["budgets"] = costs.budgets(before, checks.behaviour(subject), found)
        found |= {"defended_digests": subject.digests(), "leaks": anyone_leaks(found["defended"])}
        del subject  # Windows will not move a file that is mapped
        page = words.as_html(found)
        written.rename(out / "model")  # first, since it fails if another run has finished there
        write_text(out / "report.html", page)
    print(json.dumps(found, indent=2) if as_json else words.in_words(found))
    print(f"The model and report.html are in {out}", file=sys.stderr)
    outcomes = [row["met"] for row in found["budgets"]]
    if found["leaks"] or False in outcomes:
        return 1
    return INCOMPLETE if None in (found["leaks"], *outcomes) else 0


def _say(step: int, text: str) -> None:
    print(f"[{step}/3] {text}", file=sys.stderr, flush=True)
