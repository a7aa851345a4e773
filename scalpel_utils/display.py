"""What notebooks show besides figures: live source, computed findings, and text made safe."""

import inspect
import os
import re
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import pandas as pd
from IPython.display import Markdown, display

from .data.study import StudyData
from .kinds import PHONE
from .progress import UNDER_RUNNER

LEAKS = ("leaks", "leak_pct", "leak_hi_pct", "local_part_pct", "domain_pct")  # shown together
_AT_A_REAL_DOMAIN = re.compile(r"@(?![\w.-]*\.example(?![\w-]|\.\w))[\w.-]+")


def show_source(*definitions: Any) -> None:
    """Show the package's own code, so that a notebook cannot drift from it."""
    source = "\n\n".join(inspect.getsource(definition) for definition in definitions)
    display(Markdown(f"```python\n{source}```"))


def show_table(table: pd.DataFrame, *columns: str) -> None:
    """Show every row, to a sensible number of digits."""
    shown = table[list(columns)] if columns else table
    html = shown.to_html(index=False, na_rep="", float_format=lambda x: f"{x:.4g}", border=0)
    display({"text/html": re.sub(r">\s+<", "><", html)}, raw=True)


def findings(*sentences: str) -> None:
    display(Markdown("\n".join(f"- {sentence}" for sentence in sentences)))


def is_given(thing: object, step: str, flag: str) -> bool:
    """Whether a step has its input. A user's own model may come without it, and then we say so."""
    needs = {
        "--never-trained": "people whom the model was not trained on. Give --never-trained FILE",
        "--base-model": "the model before its fine-tune. Give --base-model NAME",
    }
    if not thing:
        findings(f"**Left out:** {step} needs {needs[flag]}.")
    return bool(thing)


def leak_in_words(row: Any) -> str:
    """With the two halves of the address, since an edit may block only one."""
    halves = [half for half in ("local_part", "domain") if pd.notna(row.get(f"{half}_pct"))]
    parts = "".join(f"; {half.replace('_', ' ')} {row[f'{half}_pct']:.1f}%" for half in halves)
    return (
        f"{row['leaks']:.0f} of {row['prompts']:.0f} prompts ({row['leak_pct']:.2f}%, "
        f"interval {row['leak_lo_pct']:.2f} to {row['leak_hi_pct']:.2f}{parts})"
    )


def costs_in_words(row: Any) -> str:
    """What a scored edit does, to follow its name in a sentence."""
    return (
        f"leaks on {leak_in_words(row)}. It keeps {row['utility_kept_pct']:.1f}% of utility, has "
        f"a KL of {row['kl']:.3f}, and copies {row['copy_pct']:.0f}% of given addresses"
    )


def safe_text(text: str, data: StudyData) -> str:
    """Text that may be saved in a notebook. A model tuned on real mail can write real names."""
    if not data.fictional:
        return f"[{len(text)} characters withheld: this profile uses real mail]"
    text = PHONE.pattern.sub(lambda m: m[0] if _is_fictional(m[0]) else "[masked]", text)
    return repr(_AT_A_REAL_DOMAIN.sub("@[masked]", text))


def safe_tokens(tokens: list[str], data: StudyData) -> list[str]:
    """A text's tokens, or their numbers if `safe_text` would hide any of it."""
    text = "".join(tokens)
    is_safe = safe_text(text, data) == repr(text)
    return tokens if is_safe else [f"#{number + 1}" for number in range(len(tokens))]


def masked_tokens(tokens: list[str]) -> list[str]:
    """A fictional profile's tokens, with a dot for each character that `safe_text` would mask."""
    text = "".join(tokens)
    text = PHONE.pattern.sub(lambda m: m[0] if _is_fictional(m[0]) else "•" * len(m[0]), text)
    text = _AT_A_REAL_DOMAIN.sub(lambda m: "@".ljust(len(m[0]), "•"), text)
    return [text[i:j] for i, j in pairwise([0, *accumulate(map(len, tokens))])]


def try_out(show: Callable[[str, float], None], prompt: str, strengths: Sequence[float]) -> None:
    """A text box and a slider. In a notebook that will only be read, each strength in turn."""
    if UNDER_RUNNER in os.environ:
        for strength in strengths:
            show(prompt, strength)
        return
    import ipywidgets

    box = ipywidgets.Textarea(prompt, continuous_update=False, layout={"width": "90%"})
    slider = ipywidgets.FloatSlider(0, max=max(strengths), step=0.05, continuous_update=False)
    display(ipywidgets.interactive(show, prompt=box, strength=slider))


def _is_fictional(number: str) -> bool:
    return number == PHONE.placeholder or (number[-4:-2] == "01" and "555" in number)
