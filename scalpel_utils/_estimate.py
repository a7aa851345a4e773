"""What a run will cost in memory, disk and arithmetic, from its settings and the model's shape."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ._settings import SaeSettings, Settings
from ._structure import skeleton
from .tracing import _MEMO_BYTES

# Typical lengths in tokens, and sizes of the data, which is not read before the estimate.
WINDOW, PROMPT, EXCERPT, LISTED_PEOPLE = 32, 14, 60, 3300
QUESTIONS = {"fictional": (600, 15, 2), "enron": (3338, 45, 22)}  # count, prompt, all choices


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


def memory(settings: Settings, shape: Shape, dtype: torch.dtype) -> list[Need]:
    sae, size, tokens = settings.sae, dtype.itemsize, settings.model.batch_tokens
    model, trained = size * shape.weights, _trained_weights(settings, shape)
    saved_for_backward = 24 * size * shape.blocks * shape.d_model + 12 * shape.vocabulary
    training = 16 * trained + 2 * WINDOW * settings.finetune.batch_size * saved_for_backward
    length = PROMPT + settings.data.max_address_tokens + 2
    prompts = 4 * length * _people(settings) * size * shape.kv_width
    scoring = tokens * (5 * shape.vocabulary + 4 * size * shape.kv_width)
    text = settings.evaluation.dev_text_tokens + settings.evaluation.test_text_tokens
    scoring += min(prompts + 4 * text * shape.vocabulary, _MEMO_BYTES)
    dictionary = 8 * sae.n_latents * shape.d_model
    buffer = 4 * shape.d_model * min(sae.buffer_tokens, _sae_tokens(settings))
    smaller_fine_tune = (
        "Lower finetune.batch_size or finetune.lora_rank"
        if settings.finetune.lora_rank
        else "Set finetune.lora_rank to 32 or so"
    )
    unlearning = (
        model + training / 2 if settings.finetune.lora_rank else 4 * shape.weights + training / 3
    )
    needs = [
        Need(("00",), "holding two models", 2 * model, 0, "Choose a smaller model.name"),
        Need(("00",), "fine-tuning", model + training, 0, smaller_fine_tune, 12 * trained),
        Need(("00",), "scoring", 2 * model + scoring, 0, "Lower model.batch_tokens"),
        Need(("01",), "probing", model, 2 * _probe_bytes(settings, shape), "Lower probe.pairs"),
        Need(("02",), "reading activations", model, 3 * buffer, "Lower sae.buffer_tokens"),
        Need(
            ("02", "08"),
            "training the SAE",
            model + len(sae.other_layers) * dictionary + sae_step_bytes(sae, shape.d_model),
            buffer,
            "Lower sae.n_latents",
        ),
        Need(
            ("03", "04", "05"),
            "scoring",
            model + dictionary + scoring,
            0,
            "Lower model.batch_tokens",
        ),
        Need(("07",), "unlearning", model + dictionary + unlearning, 0, smaller_fine_tune),
        Need(
            ("07", "08"),
            "attacking",
            3 * model + dictionary + scoring,
            0,
            "Lower model.batch_tokens",
        ),
    ]
    return [need for need in needs if need.step != "fine-tuning" or not settings.given.people]


def disk(settings: Settings, shape: Shape) -> dict[str, float]:
    """Bytes of artifacts, by the setting that decides them. A checkpoint is briefly there twice."""
    sae = settings.sae
    layers, dictionary = 1 + len(sae.other_layers), 8 * sae.n_latents * shape.d_model
    stored_tokens = 0 if sae.streamed_tokens else _sae_tokens(settings)
    return {
        "Set finetune.lora_rank to 32 or less": 24 * _trained_weights(settings, shape)
        + 4 * shape.weights,
        "Lower probe.pairs": _probe_bytes(settings, shape),
        "Lower data.general_tokens": 4 * shape.d_model * stored_tokens * (layers + 1),
        "Lower sae.n_latents": dictionary * (2 * layers + 10),
    }


def operations(settings: Settings, shape: Shape) -> dict[str, float]:
    """Floating-point operations of each notebook, weighted by how far from ideal they run."""
    data, sae, plan, scores = settings.data, settings.sae, settings.finetune, settings.evaluation
    layer = shape.blocks // 2 if settings.layer == "best" else settings.layer
    forward, layers = 2.0 * shape.weights, 1 + len(sae.other_layers)
    lower = 2.0 * (shape.weights - shape.embedding) * (layer + 1) / shape.blocks
    decoding, training = 1.5 * forward, 5 * forward
    new_tokens, test_people = data.max_address_tokens + 2, _test_people(settings)
    questions, prompt, choices = QUESTIONS[data.source]
    quick = min(1, 3 * scores.quick_questions / questions)

    def score(prompts: int, text: int) -> float:
        return prompts * new_tokens * decoding + text * forward

    def utility(edits: int, share: float) -> float:
        return share * questions * (prompt * forward + choices * edits * (forward - lower))

    dev = score(4 * data.dev_people + scores.dev_copy_prompts, scores.dev_text_tokens)
    test = score(4 * test_people + scores.test_copy_prompts, scores.test_text_tokens)
    prompts = 4 * PROMPT * (data.dev_people + test_people) * forward
    windows = data.windows_per_person * (data.fit_people + data.dev_people + test_people)
    fine_tuning = plan.epochs * windows * (1 + plan.general_share + plan.copy_share) * WINDOW
    sampled = data.general_tokens if data.source == "fictional" else 0
    passes = sae.epochs * layers if sae.streamed_tokens else 1
    sae_step = 2.0 * shape.d_model * (2 * sae.n_latents + 25 * sae.k)
    refits = 2 * settings.efficiency.seeds * sum(s < 1 for s in settings.efficiency.shares)
    ablations = 5 * len(settings.ablation.counts) + 2 * len(settings.ablation.raw_counts)
    attack = settings.attacks
    attacked = min(attack.test_people, test_people) + attack.never_trained_people
    audit_prompts, audit = (
        450 * attacked * forward,
        attacked * (4 * (16 + attack.samples) + 80) * forward,
    )
    fine_tuning *= not settings.given.people
    return {
        "00": sampled * decoding
        + fine_tuning * training
        + 3 * (test + prompts)
        + 2 * utility(1, quick),
        "01": 2 * settings.probe.pairs * settings.probe.context * forward,
        "02": _sae_tokens(settings) * (passes * lower + layers * sae.epochs * sae_step)
        + layers * (test + utility(2, quick))
        + prompts,
        "03": ablations * dev + 6 * test + prompts + utility(3, 1) + utility(4, quick),
        "04": 7 * len(settings.steering.strengths) * dev + 8 * test + prompts + utility(7, 1),
        "05": refits * test + prompts + utility(refits, quick),
        "07": 2.5 * audit_prompts
        + 10 * audit
        + 2 * windows * WINDOW * training
        + test
        + utility(1, 1),
        "08": _sae_tokens(settings)
        * (forward + settings.selective.sae_seeds * settings.selective.sae_epochs * sae_step)
        + (200 * settings.selective.examples * forward + 20 * dev + audit_prompts + 3 * audit)
        + settings.selective.sae_seeds * (test + 4 * dev)
        + utility(1, 1),
    }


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
