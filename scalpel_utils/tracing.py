"""Reading and editing a layer with nnsight. Layer N is the output of 0-based block N."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy, deepcopy
from functools import cached_property
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from accelerate import init_empty_weights
from nnsight import TransformersModel
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig

from .artifacts import content_digest
from .errors import InputError
from .fingerprint import fingerprint
from .halves import second_face
from .models import with_adapters
from .products import speed_up
from .structure import path_of_blocks

# nnsight reports a loop that generation cut short. The notebooks' live cells allow for that.
warnings.filterwarnings("ignore", message=".*was never reached: the loop asked for a step")

Edit = Callable[[Tensor], Tensor]  # [tokens, d_model] -> [tokens, d_model], in float32

MEMO_BYTES = 1_500_000_000  # for all models together
_TOKENS_IN_A_PASS = 40  # one more forward pass costs a CPU about as much as this many tokens


class _Alive(WeakSet["TracedModel"]):
    cache_key = None  # which models exist changes no result


_MODELS = _Alive()


def no_edit(a: Tensor) -> Tensor:
    return a


class TracedModel:
    """A frozen language model under nnsight. `hf` is the plain one; `traced` is nnsight's."""

    def __init__(
        self, hf: Any, tokenizer: Any, batch_tokens: int = 2048, made_of: str = ""
    ) -> None:
        """An SAE's file names its model by `made_of`, which is the same in every precision."""
        self.hf, self.tokenizer, self.batch_tokens = hf, tokenizer, batch_tokens
        self.made_of = made_of
        speed_up(hf.eval().requires_grad_(False))
        if getattr(hf.config, "attn_logit_softcapping", None):
            hf.set_attn_implementation("eager")  # the fused kernels skip the soft cap
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        self.blocks_path = path_of_blocks(hf)
        # A replaced `forward`, such as nnsight's own, would lead a copy back to these modules.
        is_plain = not any("forward" in vars(module) for module in hf.modules())
        self._second_face = second_face(hf) if is_plain else None
        self._modules = list(hf.modules())
        self._trace()
        # A checkpoint's own sampling settings or repetition penalty would change what leaks.
        hf.generation_config = GenerationConfig(
            eos_token_id=tokenizer.eos_token_id, pad_token_id=tokenizer.pad_token_id
        )
        self.d_model: int = hf.config.hidden_size
        self.device: torch.device = hf.device
        self.start_ids: list[int] = tokenizer("").input_ids  # BOS, if this model wants one
        self._memo: dict[str, list[Tensor]] = {}
        _MODELS.add(self)

    def _trace(self) -> None:
        self.traced = TransformersModel(
            self.hf, tokenizer=self.tokenizer, task="text-generation", device=self.hf.device
        )
        self.blocks = self.traced.get(self.blocks_path)

    @property
    def twin(self) -> "TracedModel | None":
        """This model for a second thread, since a trace takes over the modules that it runs."""
        is_as_it_was = self._second_face and self._modules == list(self.hf.modules())
        return self._twin if is_as_it_was else None

    @cached_property
    def _twin(self) -> "TracedModel":
        twin = copy(self)
        twin.hf, twin._second_face = self._second_face, None
        twin._trace()
        return twin

    @cached_property
    def cache_key(self) -> str:
        """A digest of the weights and the vocabulary."""
        vocabulary = sorted(self.tokenizer.get_vocab().items())
        weights = sorted(self.hf.named_parameters())
        return content_digest([weights, vocabulary, self.start_ids])

    def trainable_copy(self, lora_rank: int = 0) -> Any:
        """A plain `transformers` copy to train in float32, with dropout off.

        With a rank, only adapters train, and the frozen weights are shared with this model.
        """
        with init_empty_weights():
            student = AutoModelForCausalLM.from_config(deepcopy(self.hf.config))
        weights = self.hf.state_dict()
        if not lora_rank:
            weights = {name: w.to(torch.float32, copy=True) for name, w in weights.items()}
        student.load_state_dict(weights, assign=True)
        if self.hf.get_output_embeddings().weight is self.hf.get_input_embeddings().weight:
            student.tie_weights()
        elif getattr(self.hf.config, "tie_word_embeddings", False):
            # Centring the logits has parted the two. A checkpoint has no place for a trained head.
            student.get_output_embeddings().requires_grad_(False)
        speed_up(student)
        if self.device.type == "cpu" and self.hf.dtype == torch.bfloat16:
            student.set_attn_implementation("eager")  # the fused backward pass is slow there
        student = with_adapters(student, lora_rank) if lora_rank else student
        for module in student.modules():
            if hasattr(module, "cast_input_dtype_enabled"):
                # An adapter would copy its input to float32, for mixed precision to copy it back.
                module.cast_input_dtype_enabled = False
        return student.to(self.device).eval()

    def mixed_precision(self) -> torch.autocast:
        """For training: float32 weights, with matmuls in this model's own precision."""
        enabled = self.hf.dtype == torch.bfloat16
        return torch.autocast(self.device.type, torch.bfloat16, enabled)

    def pad(self, rows: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        """Left-pad token ids. Positions count from each row's first real token."""
        width = max(1, *map(len, rows))
        pad_id = self.tokenizer.pad_token_id
        ids = torch.tensor([[pad_id] * (width - len(row)) + list(row) for row in rows])
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
        return {name: tensor.to(self.device) for name, tensor in inputs.items()}

    def remember(self, key: Any, make: Callable[[], list[Tensor]]) -> list[Tensor]:
        """Keep tensors that no edit changes, so that a sweep computes them once."""
        name = fingerprint(key, id(self))  # generation writes to its prompts, so a twin has its own
        if name in self._memo:
            return list(self._memo[name])
        tensors = make()
        others = [model._memo for model in _MODELS if model._memo is not self._memo]
        if not _has_room(tensors, self._memo, *others):
            for memo in others:
                memo.clear()
        if _has_room(tensors, self._memo):
            self._memo[name] = tensors
        return tensors

    @cached_property
    def blocks_return_tuples(self) -> bool:
        found = []
        with self.traced.trace(**self.pad([[0]])) as tracer:
            found.append(isinstance(self.blocks[0].output, tuple | list))
            tracer.stop()
        return found[0]


def _has_room(tensors: list[Tensor], *memos: dict[str, list[Tensor]]) -> bool:
    kept = [each for memo in memos for each in list(memo.values())]  # another thread may add one
    return sum(x.nbytes for each in [tensors, *kept] for x in each) <= MEMO_BYTES


def hidden(output: Any) -> Tensor:
    """A block's [batch, position, d_model] output. Some architectures wrap it in a tuple."""
    tensor: Tensor = output[0] if isinstance(output, tuple | list) else output
    if tensor.ndim != 3:
        raise InputError(f"A block gave shape {tuple(tensor.shape)}, not [batch, position, width].")
    return tensor


def block_output(block: Any) -> Tensor:
    return hidden(block.output)


@torch.no_grad()
def read_layers(
    model: TracedModel,
    inputs: dict[str, Any],
    layers: Sequence[int],
    read: Callable[[Any], Tensor] = block_output,
) -> list[Tensor]:
    """One batch's activations at these layers, which must rise. Later blocks are not run."""
    activations = []
    # A stopped trace holds on to its keys and values until Python next collects garbage.
    with model.traced.trace(**{"use_cache": "cache" in inputs, **inputs}) as tracer:
        for layer in layers:
            activations.append(read(model.blocks[layer]).float().clone())
        tracer.stop()
    return activations


def read_activations(
    model: TracedModel,
    rows: Sequence[Sequence[int]],
    layers: Sequence[int],
    keep: Callable[[Tensor], Tensor] = no_edit,
    read: Callable[[Any], Tensor] = block_output,
) -> list[list[Tensor]]:
    """By layer and then by row, the row's [tokens, d_model] activations, on the CPU.

    `keep` can sum each one up at once, where all of them would not fit in memory. `read` can take
    something else from a traced block, such as its MLP's input.
    """
    found: list[dict[int, Tensor]] = [{} for _ in layers]
    for batch in batches([len(row) for row in rows], model.batch_tokens):
        inputs = model.pad([rows[i] for i in batch])
        for by_row, a in zip(found, read_layers(model, inputs, layers, read), strict=True):
            for i, padded in zip(batch, a, strict=True):
                by_row[i] = keep(padded[-len(rows[i]) :]).cpu()
    return [[by_row[i] for i in range(len(rows))] for by_row in found]


@torch.no_grad()
def next_logits(model: TracedModel, inputs: dict[str, Any], edit: Edit, layer: int) -> Tensor:
    """One step of generation: the last position is edited, and gives these logits."""
    if edit is no_edit:
        return _finite(model.hf(**inputs).logits[:, -1].float())
    results = []
    with model.traced.trace(**inputs):
        a = hidden(model.blocks[layer].output)
        a[:, -1] = edit(a[:, -1].float()).to(a.dtype)
        results.append(model.traced.output.logits)
    return _finite(results.pop()[:, -1].float())


def logits_from(model: TracedModel, inputs: dict[str, Any], layer: int, a: Tensor) -> Tensor:
    """Logits, in the model's precision, when `a` is put in at this layer. No lower block runs."""
    output: Any = a.to(model.hf.dtype)
    if model.blocks_return_tuples:
        output = (output, None)
    results = []
    with model.traced.trace(**inputs):
        for block in range(layer + 1):
            model.blocks[block].skip(output)
        results.append(model.traced.output.logits)
    return _finite(results.pop())


def batches(
    lengths: Sequence[int] | Sequence[tuple[int, int]],
    budget: int,
    order: Iterable[int] | None = None,
) -> Iterator[list[int]]:
    """Indices in batches of similar length, each at most `budget` tokens once padded.

    A row may have two parts that are padded separately. Every edit pays for the second, so it gets
    little padding. The default order is shortest first.
    """
    sizes = [np.atleast_1d(length) for length in lengths]
    batch, widest, real = list[int](), np.zeros(1, int), 0
    for i in sorted(range(len(sizes)), key=lengths.__getitem__) if order is None else order:
        widest, real = np.maximum(widest, sizes[i]), real + sizes[i][1:].sum()
        too_large = (len(batch) + 1) * widest.sum() > budget
        wasteful = (len(batch) + 1) * widest[1:].sum() > 1.2 * real + _TOKENS_IN_A_PASS
        if batch and (too_large or wasteful or sizes[i][0] < sizes[batch[-1]][0] / 2):
            yield batch
            batch, widest, real = [], sizes[i], sizes[i][1:].sum()
        batch.append(i)
    if batch:
        yield batch


def _finite(logits: Tensor) -> Tensor:
    if not logits.amax(dim=-1).isfinite().all():  # a NaN anywhere makes the largest NaN
        raise InputError(
            "The model's logits are not finite, and its empty output would pass for privacy. "
            "Weaken the edit, or use fp32 (model.precision, or the audit's --precision)."
        )
    return logits
