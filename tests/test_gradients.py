"""Training on two halves of a batch at once, against one plain pass."""

import threading
from functools import partial

import pytest
import torch
from conftest import tiny

from scalpel_utils.training import backward

ROWS = [[5, 9, 4, 7, 8, 3, 6], [4, 4, 9], [7, 5, 6, 8, 9], [3, 8]]  # halves of unequal weight


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def flat_gradient(student):
    gradient = torch.cat([weight.grad.flatten() for weight in student.parameters()])
    student.zero_grad()
    return gradient


@pytest.mark.parametrize("rows", [ROWS, ROWS[:1], [ROWS[0], [4]]], ids=["4", "1", "unscored"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_loss_and_gradients_are_those_of_one_pass(dtype, rows, notebook, two_threads):
    model, callers = tiny("llama"), []
    model.hf.to(dtype)
    student = model.trainable_copy()
    loss_of = partial(notebook("00").next_token_loss, student)

    def watched(part):
        callers.append(threading.current_thread())
        return loss_of(part)

    loss, gradient = backward(watched, rows, model), flat_gradient(student)
    assert torch.get_num_threads() == 2
    assert len(callers) == (2 if dtype == torch.bfloat16 and rows is ROWS else 1)

    assert backward(loss_of, rows, model).equal(loss) and flat_gradient(student).equal(gradient)
    with torch.enable_grad():
        with model.mixed_precision():
            plain = loss_of(rows)
        plain.backward()
    expected, tolerance = flat_gradient(student), 0.05 if len(callers) == 2 else 0
    assert (loss - plain).abs() <= tolerance
    assert (gradient - expected).norm() <= tolerance * expected.norm()
