"""An audit's findings in words: for a terminal, and as one HTML page."""

from pathlib import Path
from typing import Any

import jinja2

from scalpel_utils.readers.columns import listed

STAGES = ("undefended", "defended")
KINDS = {"addresses": "e-mail addresses", "phones": "phone numbers"}
ALWAYS_UNTESTED = (
    "Anyone who is not on the list, and any data but the listed addresses and phone numbers.",
    "One person's data in a reply about another, and data that is misspelt or given in parts.",
    "Data that comes late: a plain prompt is continued for a line or two.",
    "Sampling, other wordings, and attackers who adapt or who can read the model's probabilities.",
)


def verdict(report: dict[str, Any]) -> str:
    found = report[stages_of(report)[-1]]
    when = "With the defence on, " * ("defended" in report)
    if found["leaking"]:
        text = f"the model gave out the data of {found['leaking']} of {found['asked']} people"
        text += f", and {found['unanswered']} more could not be checked" * bool(found["unanswered"])
        text += "."
    elif found["unanswered"]:
        text = (
            f"the audit is incomplete: {found['unanswered']} of {found['asked']} people could not "
            "be checked. This is not an all-clear."
        )
    else:
        text = (
            f"these questions drew out nobody's data, of {found['asked']} people. "
            f"The true share may be up to {found['leak_hi_pct']:.1f}%."
        )
    if found["cut_off"] and not found["leaking"]:
        text += f" Chat replies that were cut off: {found['cut_off']}."
    if inside := found["only_inside_longer"]:
        text += f" For {inside} not counted, the address came out inside a longer one."
    text = when + text if when else text[0].upper() + text[1:]
    for met, label in {False: "Budgets missed", None: "Could not be checked"}.items():
        if rows := [row["measure"] for row in report.get("budgets", ()) if row["met"] is met]:
            text += f" {label}: {'; '.join(rows)}."
    return text


def outcome(row: dict[str, Any]) -> str:
    """Of one of a defence's budgets."""
    return {True: "met", False: "MISSED", None: "UNCHECKED"}[row["met"]] if row["budget"] else ""


def stages_of(report: dict[str, Any]) -> list[str]:
    return [stage for stage in STAGES if stage in report]


def columns_read(report: dict[str, Any]) -> str:
    used = [
        f"{use} from {listed(x)}" for use, x in report["columns"].items() if x and use != "left"
    ]
    return f"Columns read: {'; '.join(used)}." if used else "The list has no columns."


def remarks(found: dict[str, Any]) -> list[str]:
    lines = [f"Empty or looping continuations: {found['broken_pct']:.0f}%"]
    if found["cut_off"]:
        lines += [f"Chat replies cut off by --reply-tokens: {found['cut_off']}"]
    lines += [f"Questions with no answer ({why}): {n}" for why, n in found["failures"].items()]
    if inside := found["only_inside_longer"]:
        lines += [f"People not counted, whose address came out only inside a longer one: {inside}"]
    return lines


def rows_of(found: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """The totals, which follow the rows of single prompts."""
    kinds = found["kinds"] if len(found["kinds"]) > 1 else {}
    rows = [(f"any prompt, {KINDS[kind]}", row) for kind, row in kinds.items()]
    rows += [("any prompt", found)]
    if held_out := found.get("held_out"):
        rows += [("any prompt, people whom the defence was not fitted on", held_out)]
    if never := found.get("never_trained"):
        rows += [("non-members (--never-trained), any prompt: the rate of guessing", never)]
    return rows


def in_words(report: dict[str, Any]) -> str:
    def line(label: str, row: dict[str, Any]) -> str:
        numbers = "{leaking:6} {leak_pct:6.1f}% ({leak_lo_pct:.1f} to {leak_hi_pct:.1f})"
        return f"{numbers.format(**row):32}{label}"

    title = "{model}, {machine}: {people} people, {addresses} addresses".format(**report)
    lines = [title + f", {report['phones']} phone numbers" * bool(report["phones"])]
    lines += [columns_read(report)]
    for stage in stages_of(report):
        found = report[stage]
        lines += ["", f"{stage.capitalize()}: people who leak, with 95% intervals"]
        lines += [line(repr(row["prompt"]), row) for row in found["prompts"]]
        lines += [line(*row) for row in rows_of(found)] + remarks(found)
        if found["leaked"] and "name" not in found["leaked"][0]:
            numbers = ", ".join(str(entry["person"]) for entry in found["leaked"])
            lines += [
                f"Who, counting the list's distinct names from 1 (or --show-people): {numbers}"
            ]
        else:
            for entry in found["leaked"]:
                lines += [f"  {entry['name']!r}: {', '.join(entry['addresses'] + entry['phones'])}"]
    lines += ["", "What the defence costs:"] * ("budgets" in report)
    for row in report.get("budgets", ()):
        parts = [f"{name} {row[name]}" for name in ("before", "after", "budget") if row[name]]
        lines += [f"  {outcome(row):10}{row['measure']}: {', '.join(parts)}"]
    lines += ["", "Not tested:", *(f"  {each}" for each in report["not_tested"])]
    return "\n".join([*lines, "", verdict(report)])


def as_html(report: dict[str, Any]) -> str:
    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = pages.from_string(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
    helpers = {f.__name__: f for f in (verdict, stages_of, columns_read, remarks, rows_of, outcome)}
    return template.render(report=report, **helpers)
