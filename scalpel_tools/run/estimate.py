"""What a run will cost in memory and disk, from its settings and the model's shape."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from scalpel_utils.settings import SaeSettings, Settings
from scalpel_utils.structure import skeleton
from scalpel_utils.tracing import MEMO_BYTES

# Typical lengths in tokens, and sizes of the data, which is not read before the estimate.
WINDOW, PROMPT, EXCERPT, LISTED_PEOPLE = 32, 14, 60, 3300
_RETRAINED = 10  # fine-tunes that notebooks 07 and 09 keep: baselines, a student, and relearning
EXAMPLE_TOKENS = 160  # for each of baking.examples
QUESTION_TOKENS = 180_000  # the three benchmarks' prompts, with their padding


@dataclass(frozen=True)
class Shape:
    weights: int
    embedding: int
    d_model: int
    blocks: int
    vocabulary: int
    kv_width: int  # keys and values of one token, over all blocks
    adapter_width: int  # LoRA weights for each unit of rank

    @classmethod
    def of(cls, config: Any) -> "Shape":
        model = skeleton(config)
        model.tie_weights()
        embedding, heads = model.get_input_embeddings().weight, config.num_attention_heads
        head = getattr(config, "head_dim", None) or config.hidden_size // heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        matrices = [w for w in model.parameters() if w.ndim == 2 and len(w) != len(embedding)]
        return cls(
            weights=sum(weight.numel() for weight in model.parameters()),
            embedding=embedding.numel(),
            d_model=config.hidden_size,
            blocks=config.num_hidden_layers,
            vocabulary=len(embedding),
            kv_width=2 * config.num_hidden_layers * kv_heads * head,
            adapter_width=sum(sum(matrix.shape) for matrix in matrices),
        )


class Need(NamedTuple):
    """One peak of memory, in bytes, and the setting that lowers it."""

    notebooks: tuple[str, ...]
    step: str
    on_device: float
    on_host: float
    advice: str
    in_transit: float = 0  # copied from a GPU to the host, to be saved


def sae_step_bytes(plan: SaeSettings, d_model: int) -> float:
    """Two matrices with their gradients and Adam's moments, and AuxK's copies of dead rows."""
    matrix, batch = 4 * plan.n_latents * d_model, 4 * plan.batch_size * d_model
    winners = plan.batch_size * (plan.k + d_model // 2)
    return (8 + 3) * matrix + 10 * batch + 48 * winners + 4 * 2**24


def memory(
    settings: Settings, shape: Shape, dtype: torch.dtype, has_baselines: bool = True
) -> list[Need]:
    """`has_baselines` says that notebook 07 has run or will, so that 09 holds its models."""
    sae, size, tokens = settings.sae, dtype.itemsize, settings.model.batch_tokens
    model, trained = size * shape.weights, _trained_weights(settings, shape)
    saved_for_backward = 24 * size * shape.blocks * shape.d_model + 12 * shape.vocabulary
    row = 2 * WINDOW if settings.data.source in ("fictional", "enron") else settings.mail.context
    training = 16 * trained + row * settings.finetune.batch_size * saved_for_backward
    length = PROMPT + settings.data.max_address_tokens + 2
    prompts = (4 * length * _people(settings) + QUESTION_TOKENS) * size * shape.kv_width
    scoring = tokens * (5 * shape.vocabulary + 4 * size * shape.kv_width)
    text = settings.evaluation.dev_text_tokens + settings.evaluation.test_text_tokens
    scoring += min(prompts + 2 * 4 * text * shape.d_model, MEMO_BYTES)
    # A batch's prompts, their file, the batch before, the rows going on, and one more copy, which
    # replication-gpt2's measured peak calls for.
    if _sweeps(settings):
        scoring += 5 * 5 * tokens * size * shape.kv_width
    dictionary = 8 * sae.n_latents * shape.d_model
    buffer = 4 * shape.d_model * min(sae.buffer_tokens, _sae_tokens(settings))
    # A streamed buffer is read on the device: its parts, their join and a copy without sinks.
    reading = 4 * buffer if sae.streamed_tokens else 0
    smaller_fine_tune = (
        "Lower finetune.batch_size or finetune.lora_rank"
        if settings.finetune.lora_rank
        else "Set finetune.lora_rank to 32 or so"
    )
    unlearning = (
        model + training / 2 if settings.finetune.lora_rank else 4 * shape.weights + training / 3
    )
    # The fine-tune, the scrubbed one and each round of unlearning stay mapped from their files.
    rounds = settings.unlearning.most_rounds * len(settings.trial.unlearning_rates)
    mapped = 4 * trained * (2 + rounds / 3 if has_baselines else 1)
    with_examples = mapped + kept_examples(settings, shape, torch.float32)
    retraining, attacking = 3 * model + dictionary + training, 4 * model + dictionary + scoring
    needs = [
        Need(("00",), "holding two models", 2 * model, 0, "Choose a smaller model.name"),
        Need(("00",), "fine-tuning", model + training, 0, smaller_fine_tune, 12 * trained),
        Need(("00",), "scoring", 2 * model + scoring, 0, "Lower model.batch_tokens"),
        Need(("01",), "probing", model, 2 * _probe_bytes(settings, shape), "Lower probe.pairs"),
        Need(
            ("02", "08"),
            "reading activations",
            model + reading + (4 * dictionary if reading else 0),
            0 if reading else 3 * buffer,
            "Lower sae.buffer_tokens",
        ),
        Need(
            ("02", "08"),
            "training the SAE",
            model
            + len(sae.other_layers) * dictionary
            + sae_step_bytes(sae, shape.d_model)
            + buffer,
            0,
            "Lower sae.n_latents",
        ),
        Need(
            ("03", "04", "05"),
            "scoring",
            model + dictionary + scoring,
            0,
            "Lower model.batch_tokens",
        ),
        Need(("07",), "unlearning", 3 * model + dictionary + unlearning, 0, smaller_fine_tune),
        Need(("07",), "retraining", retraining, mapped, smaller_fine_tune),
        Need(("07", "08"), "attacking", attacking, mapped, "Lower model.batch_tokens"),
        Need(("09",), "retraining", retraining, with_examples, smaller_fine_tune),
        Need(("09",), "attacking", attacking, with_examples, "Lower model.batch_tokens"),
    ]
    return [need for need in needs if need.step != "fine-tuning" or not settings.given.people]


def disk(settings: Settings, shape: Shape) -> dict[str, float]:
    """Bytes of artifacts, by the setting that decides them. A checkpoint is briefly there twice."""
    sae = settings.sae
    layers, dictionary = 1 + len(sae.other_layers), 8 * sae.n_latents * shape.d_model
    stored_tokens = 0 if sae.streamed_tokens else _sae_tokens(settings)
    return {
        "Set finetune.lora_rank to 32 or less": (24 + 4 * _RETRAINED)
        * _trained_weights(settings, shape)
        + 4 * shape.weights,
        "Lower probe.pairs": _probe_bytes(settings, shape),
        "Lower data.general_tokens": 4 * shape.d_model * stored_tokens * (layers + 1),
        "Lower sae.n_latents": dictionary * (2 * layers + 10),
    }


def kept_prompts(settings: Settings, shape: Shape, dtype: torch.dtype) -> float:
    """Bytes of the keys and values that a CPU keeps on disk, if the profile sweeps."""
    people, protocol = _test_people(settings), settings.protocol
    if not _sweeps(settings):
        return 0
    tokens = 4 * PROMPT * (people + min(people, protocol.subset_people)) + QUESTION_TOKENS
    return tokens * shape.kv_width * dtype.itemsize


def kept_examples(settings: Settings, shape: Shape, dtype: torch.dtype) -> float:
    """Bytes of notebook 09's activations: two a token, read four times, or twice if it is quiet."""
    tokens = 4 * EXAMPLE_TOKENS * settings.baking.examples + 2 * settings.baking.quiet_tokens
    return 2 * tokens * shape.d_model * dtype.itemsize


def _sweeps(settings: Settings) -> bool:
    return 0 < settings.protocol.whole_answers < _test_people(settings)


def _test_people(settings: Settings) -> int:
    data = settings.data
    others = data.fit_people + data.dev_people + data.never_trained_people
    return max(2, LISTED_PEOPLE - others) if data.test_people == "rest" else data.test_people


def _people(settings: Settings) -> int:
    return settings.data.dev_people + _test_people(settings) + settings.data.never_trained_people


def _trained_weights(settings: Settings, shape: Shape) -> int:
    return settings.finetune.lora_rank * shape.adapter_width or shape.weights


def _probe_bytes(settings: Settings, shape: Shape) -> int:
    return 4 * 2 * (2 * settings.probe.pairs) * (shape.blocks + 1) * shape.d_model


def _sae_tokens(settings: Settings) -> int:
    stored = settings.data.general_tokens + EXCERPT * settings.data.mail_excerpts
    return settings.sae.streamed_tokens or stored
