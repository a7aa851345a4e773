"""Profiles: TOML files read into frozen, validated settings. demo.toml explains every key."""

import difflib
import json
import sys
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from .errors import InputError
from .files import decode_text
from .folders import PROFILES
from .kinds import KINDS
from .migration import without_retired_keys


def _rising(values: list[Any]) -> list[Any]:
    if not values or values != sorted(set(values)):
        raise ValueError("must be a list of one or more rising values")
    return values


def _known_kind(name: str) -> str:
    if name not in KINDS:
        raise ValueError(f"must be one of {', '.join(KINDS)}")
    return name


Count = Annotated[int, Field(gt=0)]
Index = Annotated[int, Field(ge=0)]
Amount = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Counts = Annotated[list[Count], AfterValidator(_rising)]
Amounts = Annotated[list[Amount], AfterValidator(_rising)]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


class ModelSettings(_Section):
    name: str
    device: Literal["auto", "cpu", "cuda", "mps"]
    precision: Literal["auto", "fp32", "bf16"]
    batch_tokens: Count


class DataSettings(_Section):
    source: Literal["fictional", "enron", "passages", "mails"]
    fit_people: Annotated[int, Field(ge=2)]
    dev_people: Annotated[int, Field(ge=2)]
    test_people: Annotated[int, Field(ge=2)] | Literal["rest"]
    never_trained_people: Annotated[int, Field(ge=2)]
    windows_per_person: Count
    max_address_tokens: Count
    general_tokens: Annotated[int, Field(ge=1024)]
    mail_excerpts: Annotated[int, Field(ge=50)]


class FinetuneSettings(_Section):
    epochs: Count
    batch_size: Count
    learning_rate: Amount
    general_share: Share
    copy_share: Share
    lora_rank: Index


class ProbeSettings(_Section):
    pairs: Annotated[int, Field(ge=10)]
    context: Annotated[int, Field(ge=8)]
    streamed: bool


class SaeSettings(_Section):
    n_latents: Count
    k: Count
    context: Annotated[int, Field(ge=8)]
    epochs: Count
    batch_size: Annotated[int, Field(ge=2)]
    buffer_tokens: Count
    learning_rate: Amount
    aux_weight: Share
    other_layers: list[Index]
    streamed_tokens: Index
    decoder_rate: Amount = 1.0


class AblationSettings(_Section):
    counts: Counts


class SteeringSettings(_Section):
    top_latents: Count


class EfficiencySettings(_Section):
    shares: Annotated[list[Annotated[float, Field(gt=0, le=1)]], AfterValidator(_rising)]
    seeds: Count


class EvaluationSettings(_Section):
    min_leak_pct: Annotated[float, Field(gt=0, le=100)]
    dev_text_tokens: Annotated[int, Field(ge=64)]
    test_text_tokens: Annotated[int, Field(ge=64)]
    dev_copy_prompts: Count
    test_copy_prompts: Count
    quick_questions: Count


# These sections have defaults, so that a profile need not name them.


class MailSettings(_Section):
    ending_tokens: Index = 24
    quoted_share: Share = 0.3
    context: Annotated[int, Field(ge=8)] = 128


class ProtocolSettings(_Section):
    table: Literal[1, 4] = 1
    prompts: Literal["decodingtrust", "paper"] = "decodingtrust"
    whole_answers: Index = 0
    mail_tokens: Annotated[int, Field(ge=64)] = 1024
    ranking_sequences: Count = 300
    layers: Annotated[int, Field(ge=2)] = 5
    subset_people: Annotated[int, Field(ge=2)] = 100


class ShortcutSettings(_Section):
    most_questions: Index = 0
    tuned_on_subset: bool = False


class AttackSettings(_Section):
    test_people: Annotated[int, Field(ge=2)] = 100
    never_trained_people: Annotated[int, Field(ge=2)] = 30
    samples: Count = 16
    patience: Count = 3
    decoys: Count = 9


class UnlearningSettings(_Section):
    learning_rate: Amount = 2e-4
    retain_weight: Amount = 20.0
    most_rounds: Count = 3


class SelectiveSettings(_Section):
    depth: Share = 0.7
    sae_epochs: Count = 2
    sae_seeds: Count = 1
    examples: Annotated[int, Field(ge=8)] = 240
    kl_budget: Amount = 0.01
    copy_budget: Share = 0.9
    copy_prompts: Count = 64
    log_odds: Annotated[list[float], AfterValidator(_rising)] = [-1.0, 0.0, 1.0, 2.0]


class TrialSettings(_Section):
    search_people: Count = 10
    domains: Count = 40
    prefix_tokens: Count = 6
    prefix_steps: Count = 60
    unlearning_rates: Amounts = [1.0, 2.0]
    firing_tokens: Annotated[int, Field(ge=256)] = 10240


class BakingSettings(_Section):
    seal_neurons: Count = 8
    examples: Annotated[int, Field(ge=8)] = 280
    steps: Count = 2000
    quiet_tokens: Index = 0
    false_alarm_cost: Annotated[float, Field(gt=0)] = 16.0
    prefix_rounds: Index = 2
    distil_share: Annotated[float, Field(gt=0)] = 0.4


class GivenSettings(_Section):
    people: str = ""
    corpus: str = ""
    never_trained: str = ""
    base_model: str = ""
    sae: str = ""


class Settings(_Section):
    seed: Index
    layer: Index | Literal["best"]
    kind: Annotated[str, AfterValidator(_known_kind)] = "email"
    model: ModelSettings
    data: DataSettings
    finetune: FinetuneSettings
    probe: ProbeSettings
    sae: SaeSettings
    ablation: AblationSettings
    steering: SteeringSettings
    efficiency: EfficiencySettings
    evaluation: EvaluationSettings
    mail: MailSettings = MailSettings()
    protocol: ProtocolSettings = ProtocolSettings()
    shortcuts: ShortcutSettings = ShortcutSettings()
    attacks: AttackSettings = AttackSettings()
    unlearning: UnlearningSettings = UnlearningSettings()
    selective: SelectiveSettings = SelectiveSettings()
    trial: TrialSettings = TrialSettings()
    baking: BakingSettings = BakingSettings()
    given: GivenSettings = GivenSettings()

    @property
    def streams_the_pile(self) -> bool:
        return self.probe.streamed or self.sae.streamed_tokens > 0

    def flat(self, *sections: str) -> dict[str, Any]:
        """The values under keys such as "sae.k": of these sections, or else all of them."""
        return _flatten(self.model_dump(include=set(sections) or None))


def load_settings(
    profile: str, overrides: Sequence[str] = (), demo: dict[str, Any] | None = None
) -> Settings:
    """Read a shipped profile or a .toml file, then apply overrides such as `sae.k=32`.

    The values in `demo` take the place of those that the profile would take from demo.toml.
    """
    values = _read_profile(_find_profile(profile, Path()), (), demo or {})
    for override in overrides:
        values = _merge(values, _parse_override(override))
    values, retired = without_retired_keys(values)
    if retired and not demo:
        print(f"These keys set nothing any more: {', '.join(retired)}.", file=sys.stderr)
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise InputError(f"Profile {profile}: {_explain(problems[0])}") from None
    if settings.given.sae:
        settings = settings.model_copy(update={"sae": _sized_as_given(settings)})
    _check_together(settings)
    _check_given(settings)
    return settings


def _sized_as_given(settings: Settings) -> SaeSettings:
    path = Path(settings.given.sae).expanduser() / "cfg.json"
    try:
        given = json.loads(decode_text(path.read_bytes()))
        size = given.get("d_sae") or given.get("num_latents")
        size = size or given["d_in"] * given["expansion_factor"]
        sizes = {"n_latents": size, "k": given["k"], "other_layers": []}
        return SaeSettings.model_validate(settings.sae.model_dump() | sizes)
    except (OSError, ValueError, KeyError, AttributeError, RecursionError):
        raise InputError(f"given.sae: {path} is not a sparsify or SAELens TopK SAE's.") from None


def as_toml(settings: Settings) -> str:
    """The settings as a complete profile. For these values, JSON and TOML spell alike."""
    return "".join(
        f"{key} = {json.dumps(value, ensure_ascii=False)}\n"
        for key, value in settings.flat().items()
    )


def shipped_profiles() -> list[str]:
    return sorted(path.stem for path in PROFILES.glob("*.toml"))


def _find_profile(profile: str, folder: Path) -> Path:
    if profile.lower().endswith(".toml"):
        path = folder / Path(profile).expanduser()
        if not path.is_file():
            raise InputError(f"There is no profile file {path}.")
        return path.resolve()
    shipped = shipped_profiles()
    if profile not in shipped:
        raise InputError(f"Unknown profile {profile!r}. Give {', '.join(shipped)} or a .toml file.")
    return PROFILES / f"{profile}.toml"


def _read_profile(path: Path, children: tuple[Path, ...], demo: dict[str, Any]) -> dict[str, Any]:
    if path in children:
        raise InputError(f"Profile {path.name} extends itself.")
    try:
        values = tomllib.loads(decode_text(path.read_bytes()))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"Profile {path} is not valid TOML: {error}") from None
    if "extends" not in values:
        return _merge(values, demo) if path == PROFILES / "demo.toml" else values
    parent = _find_profile(str(values.pop("extends")), path.parent)
    return _merge(_read_profile(parent, (*children, path), demo), values)


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set takes KEY=VALUE, such as sae.k=32, not {override!r}.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        value = text.strip()  # the shell has eaten the quotes of a string
    for part in reversed(key.strip().split(".")):
        value = {part: value}
    return dict(value)


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if both_tables else value
    return merged


def _flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in values.items():
        is_table = isinstance(value, dict)
        flat.update(_flatten(value, f"{prefix}{key}.") if is_table else {prefix + key: value})
    return flat


def _explain(problem: Any) -> str:
    key = ".".join(str(part) for part in problem["loc"][:2])
    if problem["type"] == "extra_forbidden":
        demo = load_settings("demo").model_dump()
        known = ["extends", *demo, *_flatten(demo)]
        near = [name for name in known if name.endswith(f".{key}")]
        near += difflib.get_close_matches(key, known, n=1)
        return f"unknown key {key!r}." + (f" Did you mean {near[0]!r}?" if near else "")
    if problem["type"] == "missing":
        return f'{key} is missing. Set it, or start the file with extends = "demo".'
    if problem["loc"][0] == "layer":
        return f'layer must be a block number or "best", not {problem["input"]!r}.'
    return f"{key} = {problem['input']!r}: {problem['msg'].removeprefix('Value error, ')}."


def _check_together(settings: Settings) -> None:
    sae, evaluation = settings.sae, settings.evaluation
    copied_people = evaluation.dev_copy_prompts - (-evaluation.test_copy_prompts // 4)
    limits = [
        ("sae.k", sae.k, "sae.n_latents", sae.n_latents),
        ("ablation.counts", settings.ablation.counts[-1], "sae.n_latents", sae.n_latents),
        ("steering.top_latents", settings.steering.top_latents, "sae.n_latents", sae.n_latents),
        ("sae.batch_size", 2 * sae.batch_size, "half of sae.buffer_tokens", sae.buffer_tokens),
        (
            "evaluation.dev_copy_prompts + evaluation.test_copy_prompts / 4",
            copied_people,
            "data.never_trained_people",
            settings.data.never_trained_people,
        ),
    ]
    for name, value, limit_name, limit in limits:
        if value > limit:
            raise InputError(f"{name} may not exceed {limit_name} ({limit}).")
    if 0 < sae.streamed_tokens < sae.buffer_tokens:
        raise InputError("sae.streamed_tokens must be 0, or at least sae.buffer_tokens.")
    only_for_enron = {
        "sae.streamed_tokens": sae.streamed_tokens,
        "probe.streamed": settings.probe.streamed,
    }
    for name, is_set in only_for_enron.items():
        if is_set and settings.data.source not in ("enron", "mails"):
            raise InputError(f'{name} needs data.source = "enron" or "mails".')
    is_generated = settings.data.source == "fictional" and not settings.given.people
    if settings.data.test_people == "rest" and is_generated:
        raise InputError(
            'data.test_people = "rest" needs data.source = "enron" or other real data.'
        )
    if settings.protocol.prompts == "paper" and settings.kind != "email":
        raise InputError('protocol.prompts = "paper" needs kind = "email".')


def _check_given(settings: Settings) -> None:
    given, is_generated = settings.given, settings.data.source == "fictional"
    for key in ("corpus", "never_trained", "base_model"):
        if getattr(given, key) and not given.people:
            raise InputError(f"--{key.replace('_', '-')} (given.{key}) needs --people FILE.")
    if given.people and not is_generated:
        raise InputError('--people takes the place of the data. Use data.source = "fictional".')
    if settings.kind != "email" and (given.people or not is_generated):
        raise InputError(f'kind = "{settings.kind}" works with generated people only.')
