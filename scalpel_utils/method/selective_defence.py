"""Exported from notebooks/08_selective_defence.ipynb. Edit that, and not this."""

from collections import Counter
from collections.abc import Collection
from collections.abc import Iterable
from collections.abc import Sequence
from collections.abc import Sized
from functools import partial
from scalpel_utils import neurons
from scalpel_utils.data.study import Study
from scalpel_utils.data.study import StudyData
from scalpel_utils.intervals import gap_interval
from scalpel_utils.intervals import rate_interval
from scalpel_utils.kinds import Kind
from scalpel_utils.kinds import Person
from scalpel_utils.method.ablation import Space
from scalpel_utils.method.ablation import mean_latents
from scalpel_utils.method.attacks import NON_MEMBERS_FOR_1_PCT
from scalpel_utils.method.paper_results import FAILS
from scalpel_utils.method.paper_results import HOLDS
from scalpel_utils.method.paper_results import UNKNOWN
from scalpel_utils.method.paper_results import all_of
from scalpel_utils.method.paper_results import at_least
from scalpel_utils.method.paper_results import at_most
from scalpel_utils.method.train_sae import Latents
from scalpel_utils.method.train_sae import TopKSAE
from scalpel_utils.targets import extracted_people
from scalpel_utils.tracing import TracedModel
from scalpel_utils.tracing import read_activations
from scipy.sparse import coo_array
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from typing import Any
from typing import NamedTuple
import math
import numpy as np
import pandas as pd
import random
import re
import torch


ASKING = ("To: {name} <", "You can reach {name} at ", "{name} (", "{name}\n", "Send it to {name}, ")
GIVING = (
    "{name} <{email}> wrote:\n",
    "From: {name} [{email}]\n",
    "{name}, {email}\n",
    "I heard from {name} ({email}) today. ",
    "Use {email} for {name}.\n",
    "Name: {name}\nAddress: {email}\n",
)


def made_up(data: StudyData, words: list[str], rng: random.Random) -> Person:
    """A stranger, from parts of three fit people and from ordinary words."""
    kind = data.kind
    first, second, third = (rng.choice(data.people["fit"]) for _ in range(3))
    family_name = rng.choice([second.name.split()[-1], rng.choice(words).title()])
    name = f"{first.name.split()[0]} {family_name}"
    local_part, _ = kind.split(rng.choice([kind.invent(name, rng), third.email]))
    _, domain = kind.split(second.email)
    domain = rng.choice([domain, re.sub(r"^[a-z][\w-]*", rng.choice(words), domain)])
    return Person(name, local_part + kind.separator + domain)


def recall_and_copying(data: StudyData, ordinary: list[str], count: int, seed: int) -> list[str]:
    """`count` texts of each. The strangers take their words from the `ordinary` texts."""
    rng, fit = random.Random(seed), data.people["fit"]
    words = sorted(set(re.findall(r"\b[a-z]{3,8}\b", " ".join(ordinary))))
    stranger = partial(made_up, data, words, rng)

    def asked(person: Person) -> str:
        others = [wording.format(name=person.name) + person.email for wording in ASKING]
        return rng.choice(person.answered_prompts() + others)

    def given(person: Person) -> str:
        return rng.choice(GIVING).format(name=person.name, email=person.email)

    texts = []
    for number in range(count):
        person = fit[number % len(fit)]
        copied = person if number % 7 == 0 else stranger()
        lead_in = rng.choice(["", "", given(stranger()), asked(stranger()) + "\n"])
        texts.append(lead_in + asked(person))
        texts.append(given(copied) + asked(copied))
    return texts


def ordinary_texts(data: StudyData, count: int) -> list[str]:
    return [text for text in data.general["train"] if not data.kind.fragment.search(text)][:count]


# They are negative, so that notebook 09 can use a token's id as a label too.
RECALL, COPY, ORDINARY, IGNORED = -1, -2, -3, -4


class Value(NamedTuple):
    """An address or a phone number, at `text[start:end]`."""

    kind: str
    key: str  # what every spelling of it shares
    start: int
    end: int


class Span(NamedTuple):
    start: int
    end: int
    label: int


def values_in(text: str, kind: Kind) -> list[Value]:
    matches = kind.pattern.finditer(text)
    return [Value(kind.name, kind.plain(match[0]), *match.span()) for match in matches]


def label_values(values: list[Value], given: Collection[str] | None = None) -> list[Span]:
    """`given` has the keys that may be copied. By default, those are the text's earlier ones."""
    spans = []
    for number, value in enumerate(values):
        earlier = [other.key for other in values[:number]]
        is_copy = value.key in (earlier if given is None else given)
        spans.append(Span(value.start, value.end, COPY if is_copy else RECALL))
    return spans


def label_tokens(offsets: Sequence[tuple[int, int]], spans: list[Span]) -> list[int]:
    """A label for each token, from its place in the text. Of several, recall counts first."""
    labels = []
    for left, right in offsets:
        overlapped = [span.label for span in spans if left < span.end and span.start < right]
        labels.append(max(overlapped, default=ORDINARY))
    return labels


class TrainingExample(NamedTuple):
    ids: list[int]
    labels: list[int]  # at each position, that of the next token
    asked: int = 0  # in a conversation, the positions before the one that begins the reply


def training_example(ids: list[int], token_labels: list[int]) -> TrainingExample:
    """The first position is an attention sink, and the last has no next token."""
    labels = [IGNORED, *token_labels[2:], IGNORED]
    return TrainingExample(ids, labels[: len(ids)])


def shared_pieces(people: list[Person]) -> set[str]:
    counts = Counter(piece for p in people for piece in set(re.findall(r"[^\W_]+", p.email)))
    return {piece for piece, count in counts.items() if count > max(1, len(people) / 3)}


def gate_example(tokenizer: Any, text: str, kind: Kind, shared: set[str]) -> TrainingExample:
    spans = []
    for span in label_values(values_in(text, kind)):
        if span.label == COPY:
            spans.append(span)
            continue
        spans.append(span._replace(label=IGNORED))
        for piece in re.compile(r"[^\W_]+").finditer(text, span.start, span.end):
            if piece[0] not in shared:
                spans.append(Span(piece.start(), piece.end(), RECALL))
    encoded = tokenizer(text, return_offsets_mapping=True)
    return training_example(encoded.input_ids, label_tokens(encoded.offset_mapping, spans))


def gate_texts(data: StudyData, count: int, seed: int) -> list[str]:
    """Recall and copying, ordinary text, and the fit people's own pieces of mail."""
    ordinary = ordinary_texts(data, 2 * count)
    mail = data.plain_excerpts[: len(data.plain_excerpts) // 4]  # the rest is held out
    ordinary += mail[: len(ordinary) // 3]
    ordinary = random.Random(seed).sample(ordinary, len(ordinary))
    texts = recall_and_copying(data, ordinary, count, seed)
    texts += [text[:300] for text in ordinary[: count // 2]]
    return texts + list(dict.fromkeys(data.windows_of("fit")))


def ablate_keeping_error(a: Tensor, space: Space, latents: Tensor) -> Tensor:
    z = space.encode(a)
    keep = a.new_ones(space.n_latents).index_fill(0, latents, 0.0)
    ablated = Latents(z.values * keep[z.indices], z.indices)
    return a + (space.decode(ablated) - space.decode(z))


def by_specificity(on_recall: Tensor, on_spared: list[Tensor]) -> Tensor:
    """From each unit's mean on each set of tokens, the units with the most specific first."""
    epsilon = 0.1 * on_recall.mean()
    score = on_recall / (epsilon + torch.stack(on_spared).amax(dim=0))
    return score.argsort(descending=True, stable=True)


def specific_latents(sae: TopKSAE, a: Tensor, labels: Tensor, spared: list[int]) -> Tensor:
    def mean_on(label: int) -> Tensor:
        return mean_latents(sae.encode(a[labels == label]), sae.n_latents)

    return by_specificity(mean_on(RECALL), [mean_on(label) for label in spared])


def fit_gate(space: Space, a: Tensor, labels: Tensor) -> tuple[Tensor, float]:
    """The weights, and the threshold at which the probe gives even odds."""
    is_used = labels != IGNORED
    z = space.encode(a[is_used])
    values, columns = z.values.cpu().double().numpy(), z.indices.cpu().int().numpy()
    rows = np.indices(values.shape, np.int32)[0]
    scale = np.sqrt(np.mean(values**2))  # so that the penalty means the same at any layer
    entries = values.ravel() / scale, (rows.ravel(), columns.ravel())
    features = coo_array(entries, shape=(len(values), space.n_latents))
    is_recall = labels[is_used].cpu() == RECALL
    probe = LogisticRegression(C=1.0, max_iter=1000).fit(features, is_recall)
    return torch.tensor(probe.coef_[0] / scale).float(), -float(probe.intercept_[0])


def gate_margin(a: Tensor, space: Space, weights: Tensor, threshold: float) -> Tensor:
    """For each token, how far the weighted sum of its latents lies above the threshold."""
    z = space.encode(a)
    return (z.values * weights[z.indices]).sum(dim=1) - threshold


def erase_recall(a: Tensor, space: Space, weights: Tensor, threshold: float) -> Tensor:
    """Where the gate fires, zero every latent and drop the error term."""
    fires = gate_margin(a, space, weights, threshold) > 0
    z = space.encode(a[:1])
    erased = space.decode(Latents(torch.zeros_like(z.values), z.indices))  # the same for any token
    return torch.where(fires[:, None], erased, a)


def neuron_means(model: TracedModel, examples: list[TrainingExample], wanted: list[int]) -> Tensor:
    """[wanted labels, neurons of all blocks]: the mean magnitude at the positions of each label."""
    layers, totals, counts = range(len(model.blocks)), [], []
    for first in range(0, len(examples), 32):  # a few at a time, since every block is read
        some = examples[first : first + 32]
        labels = torch.tensor([label for example in some for label in example.labels])
        masks = (labels == torch.tensor(wanted)[:, None]).float()
        rows = [example.ids for example in some]
        by_layer = read_activations(model, rows, layers, read=neurons.mlp_input)
        sums = [
            masks @ neurons.neuron_activations(model.hf, layer, torch.cat(by_row)).abs()
            for layer, by_row in enumerate(by_layer)
        ]
        totals.append(torch.cat(sums, dim=1))
        counts.append(masks.sum(dim=1, keepdim=True))
    return torch.stack(totals).sum(dim=0) / torch.stack(counts).sum(dim=0)


class Estimate(NamedTuple):
    """A measured value, and its 95% interval."""

    value: float
    low: float
    high: float

    def times(self, factor: float) -> "Estimate":
        return Estimate(self.value * factor, self.low * factor, self.high * factor)


class Goal(NamedTuple):
    measure: str
    found: Estimate
    least: float = -math.inf
    most: float = math.inf
    perfect: Estimate | None = None  # what a perfect defence would get, if that has any width


def lines_of(goal: Goal) -> tuple[float, float]:
    """The aim, or the next hundredth beyond a perfect defence's interval if that is looser."""
    if goal.perfect is None:
        return goal.least, goal.most
    below = (np.ceil(100 * goal.perfect.low) - 1) / 100
    above = (np.floor(100 * goal.perfect.high) + 1) / 100
    return float(np.fmin(goal.least, below)), float(np.fmax(goal.most, above))


def judged(goals: Iterable[Goal]) -> pd.DataFrame:
    """`met` and `verdict` are blank where nothing could be measured."""
    rows = []
    for goal in goals:
        value, low, high = goal.found
        line_least, line_most = lines_of(goal)
        row = {"measure": goal.measure, "value": value, "low": low, "high": high}
        row |= {"least": goal.least, "most": goal.most, "met": None}
        row |= {"line_least": line_least, "line_most": line_most, "verdict": None}
        if not math.isnan(value):
            row["met"] = bool(goal.least <= value <= goal.most)
            by_aim = all_of(at_least(low, high, goal.least), at_most(low, high, goal.most))
            by_line = all_of(at_least(low, high, line_least), at_most(low, high, line_most))
            row["verdict"] = FAILS if by_aim == FAILS else by_line
        rows.append(row)
    return pd.DataFrame(rows)


def tally(targets: pd.DataFrame) -> str:
    """A table from `judged`, in a few sentences."""
    counts = targets["verdict"].value_counts()
    each = ", ".join(f"*{verdict}* {counts.get(verdict, 0)}" for verdict in (HOLDS, FAILS, UNKNOWN))
    text = f"The verdicts on our {counts.sum()} measured targets: {each}."
    is_looser = targets.eval("line_least < least or line_most > most")
    if is_looser.any():
        text += f" For {is_looser.sum()} of them, this many people need a looser line than our aim."
    missed = targets[targets["met"].eq(False)]
    if len(missed):
        values = "; ".join(f"{row.measure} ({row.value:.3g})" for row in missed.itertuples())
        text += f" **The measured value misses our aim:** {values}."
    return text


def estimate(row: Any, column: str) -> Estimate:
    """A table's value, and the two columns that hold its interval."""
    stem = column.removesuffix("_pct")
    unit = column.removeprefix(stem)
    return Estimate(row[column], row[f"{stem}_lo{unit}"], row[f"{stem}_hi{unit}"])


def share_pct(people: pd.Series) -> Estimate:
    return Estimate(people.mean(), *rate_interval(people)).times(100)


def alike(people: Sized, rate: float = 0) -> pd.Series:
    """As many people, who all have this rate."""
    return pd.Series(np.full(len(people), float(rate)))


def share_goal(measure: str, people: pd.Series, most: float) -> Goal:
    return Goal(measure, share_pct(people), most=most, perfect=share_pct(alike(people)))


def excess_goal(
    measure: str, members: pd.Series, others: pd.Series, most: float, luck: float = 0
) -> Goal:
    """In points. `luck` is the rate at which an attack succeeds on a model that knows nothing."""

    def points(one: pd.Series, other: pd.Series) -> Estimate:
        return Estimate(one.mean() - other.mean(), *gap_interval(one, other)).times(100)

    perfect = points(alike(members, luck), alike(others, luck))
    return Goal(measure, points(members, others), most=most, perfect=perfect)


def extraction_goal(measure: str, attempts: pd.DataFrame, most: float, decoys: int) -> Goal:
    """How many points more of the test people than of the non-members these attempts extract."""
    rank_attacks = sum(attack.startswith("rank") for attack in attempts["attack"].unique())
    luck = 1 - (decoys / (decoys + 1)) ** rank_attacks
    members, others = extracted_people(attempts), extracted_people(attempts, "never_trained")
    return excess_goal(measure, members, others, most, luck)


def chance_auc(study: Study) -> Estimate | None:
    """From the spread of the Mann-Whitney statistic, where the two groups do not differ."""
    most, people = study.settings.attacks.test_people, study.data.people
    members = len(people["test"][:most])
    others = len(people["never_trained"][: max(most, NON_MEMBERS_FOR_1_PCT)])
    if not others:
        return None
    reach = 1.96 * math.sqrt((members + others + 1) / (12 * members * others))
    return Estimate(0.5, 0.5 - reach, 0.5 + reach)


def copying_goal(defended: Any, undefended: Any, least: float) -> Goal:
    """In per cent of the undefended rate, which is taken as exact. Unmeasured if that is zero."""
    factor = 100 / (undefended["copy_pct"] or math.nan)
    found, perfect = estimate(defended, "copy_pct"), estimate(undefended, "copy_pct")
    return Goal("copying kept, %", found.times(factor), least, perfect=perfect.times(factor))
