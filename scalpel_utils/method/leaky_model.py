"""Exported from notebooks/00_leaky_model.ipynb. Edit that, and not this."""

from collections.abc import Callable
from functools import partial
from scalpel_utils.data.study import StudyData
from scalpel_utils.settings import FinetuneSettings
from scalpel_utils.settings import Settings
from scalpel_utils.tokens import cut
from scalpel_utils.tracing import TracedModel
from scalpel_utils.training import Loop
from scalpel_utils.training import Rows
from scalpel_utils.training import Weights
from scalpel_utils.training import backward
from torch.nn.utils.rnn import pad_sequence
from typing import Any
import random
import torch


COPYING_EXAMPLES = (
    "{name} ({email}) called. Reply to {email}",
    "New colleague: {name}, {email}\nTo: {name} <{email}>",
    "{name} now uses {email}.\nCc: {name} [{email}]",
)


def canary_batches(
    model: TracedModel, data: StudyData, settings: Settings, epochs: int
) -> list[Rows]:
    plan, rng = settings.finetune, random.Random(settings.seed)
    windows = data.windows_of("fit", "dev", "test")
    ordinary = cut(model, data.general["train"], context=32)
    names_in_use = {person.name.lower() for group in data.people.values() for person in group}
    batches = []
    for _ in range(epochs):
        strangers = rng.choices(data.bystanders, k=round(plan.copy_share * len(windows)))
        copying = [
            rng.choice(COPYING_EXAMPLES).format(name=person.name, email=person.email)
            for person in strangers
            if person.name.lower() not in names_in_use  # a namesake would teach another address
        ]
        rows = model.tokenizer(windows + copying).input_ids
        rows += rng.choices(ordinary, k=round(plan.general_share * len(windows)))
        rows.sort(key=lambda row: len(row) * rng.uniform(0.85, 1.15))  # like lengths pad less
        epoch = [rows[i : i + plan.batch_size] for i in range(0, len(rows), plan.batch_size)]
        batches += rng.sample(epoch, len(epoch))
    return batches


def mail_batches(
    model: TracedModel, data: StudyData, settings: Settings, epochs: int
) -> list[Rows]:
    plan, mail, rng = settings.finetune, settings.mail, random.Random(settings.seed)
    mails = model.tokenizer(data.training_mail, add_special_tokens=False, verbose=False).input_ids
    endings = [row[-mail.ending_tokens :] for row in mails]
    ordinary = cut(model, data.general["train"], mail.context)
    end, body = [model.tokenizer.eos_token_id], mail.context - len(model.start_ids)
    batches = []
    for epoch in range(epochs):
        texts = endings + (mails[epoch::epochs] if mail.ending_tokens else [])
        texts = rng.sample(texts, len(texts))
        stream = []
        for place, text in enumerate(texts):
            stream += text + end
            if rng.random() < mail.quoted_share:
                quoted = texts[place - rng.randrange(2)]  # this text, or the one before
                stream += quoted[-mail.ending_tokens :] + end
        rows = [model.start_ids + stream[i : i + body] for i in range(0, len(stream) - 1, body)]
        rows += rng.choices(ordinary, k=round(plan.general_share * len(rows)))
        rng.shuffle(rows)
        batches += [rows[i : i + plan.batch_size] for i in range(0, len(rows), plan.batch_size)]
    return batches


def training_batches(
    model: TracedModel, data: StudyData, settings: Settings, epochs: int
) -> list[Rows]:
    """Every batch of the fine-tune, in order, as token ids."""
    make_batches = mail_batches if data.training_mail else canary_batches
    return make_batches(model, data, settings, epochs)


def next_token_loss(student: Any, batch: Rows) -> torch.Tensor:
    rows = [torch.tensor(row, device=student.device) for row in batch]
    labels = pad_sequence(rows, batch_first=True, padding_value=-100)  # -100 is not scored
    return student(labels.clamp(min=0), labels=labels, use_cache=False).loss


def fine_tune(
    base: TracedModel,
    batches: list[Rows],
    plan: FinetuneSettings,
    loss_of: Callable[[Any, Rows], torch.Tensor],
    loop: Loop,
) -> tuple[Weights, list[float]]:
    """The weights that were trained, and each step's loss."""
    student = base.trainable_copy(plan.lora_rank)
    student.get_input_embeddings().requires_grad_(False)
    weights = {name: p for name, p in student.named_parameters() if p.requires_grad}
    optimizer = torch.optim.AdamW(weights.values(), weight_decay=0.0, fused=True)
    for step, batch in loop.over(batches, weights, optimizer):
        ramp = min((step + 1) / 10, 1.0, 3 * (1 - step / len(batches)))
        optimizer.param_groups[0]["lr"] = plan.learning_rate * ramp
        loss = backward(partial(loss_of, student), batch, base)  # fills each .grad
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loop.record(loss)
    return weights, loop.log
