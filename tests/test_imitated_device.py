"""The imitated card of `kit.devices`. It changes its process for good, so the checks run in a child."""

import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from kit.devices import Refusal, install
from kit.models import tiny_model


@pytest.mark.slow
def test_the_imitated_card_refuses_counts_and_computes_as_it_says():
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    child = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stdout + child.stderr


@contextmanager
def refused(card, kind, error_type):
    card.violations.clear()
    with pytest.raises(error_type):
        yield
    assert [violation.kind for violation in card.violations] == [kind]
    card.violations.clear()


def check_refusals(card):
    values = torch.arange(4.0, device=card.device)
    for mix in (
        lambda: values + torch.ones(4),
        lambda: torch.cat([values, torch.ones(4)]),
        lambda: torch.ones(4)[values.long()],
        lambda: torch.tensor(1.0).add_(values.sum()),
        lambda: values.normal_(generator=torch.Generator()),
    ):
        with refused(card, Refusal.MIXED_DEVICES, RuntimeError):
            mix()
    with refused(card, Refusal.NUMPY, TypeError):
        values.numpy()
    with refused(card, Refusal.FLOAT64, TypeError):
        values.double()
    assert (values[torch.tensor([3, 1])] * torch.tensor(2.0) % 4).tolist() == [2, 2]

    with ThreadPoolExecutor(1) as other_thread:
        with refused(card, Refusal.SECOND_THREAD, RuntimeError):
            other_thread.submit(values.sum).result()
        card.allows_threads = True
        assert other_thread.submit(values.sum).result() == 6
        card.allows_threads = False


def check_accounting(card):
    assert card.allocated == 0
    card.reset_peak()
    matrix = torch.ones(10, 10, device=card.device)
    row = matrix.T[3]
    matrix.mul_(2)
    del matrix
    assert card.allocated == 400
    total = (row + row).bfloat16()
    assert (card.allocated, card.peak) == (420, 460)
    torch.cat([total, total], out=torch.empty(0, dtype=total.dtype, device=card.device))
    del row, total
    assert card.allocated == 0

    weight = torch.ones(100, device=card.device, requires_grad=True)
    loss = weight.exp().sum()
    assert card.allocated == 804, "autograd holds the result of exp"
    loss.backward()
    assert card.allocated == 804, "and then the gradient instead"


def check_running_out_of_memory(card):
    def allocate(size):
        return torch.empty(size, dtype=torch.uint8, device=card.device)

    card.capacity = 100
    held = allocate(60)
    allocate(40)
    with refused(card, Refusal.OVER_CAPACITY, torch.OutOfMemoryError):
        allocate(41)
    assert card.allocated == held.nbytes
    assert torch.get_device_module(card.device).recommended_max_memory() == 100
    card.capacity = None

    card.fail_next(2, after=1)
    allocate(1)
    for _ in range(2):
        with pytest.raises(torch.OutOfMemoryError):
            allocate(1)
    allocate(1)
    assert card.out_of_memory_errors == 3


def check_a_failed_backward_pass_holds_no_memory(card):
    weight = torch.ones(100, device=card.device, requires_grad=True)
    for allocations in range(5):
        loss = (weight.exp() * weight.sin()).sum()
        card.fail_next(after=allocations)
        with suppress(torch.OutOfMemoryError):
            loss.backward()
        del loss
        assert weight.grad is None
        assert card.allocated == weight.nbytes


def check_signatures(card):
    card.signatures.clear()
    for length in (2, 3, 2):
        torch.ones(length).to(card.device).view(1, -1).clone().exp().cpu()
    assert card.signatures == {("aten.exp.default", ((1, length),), (torch.float32,)) for length in (2, 3)}


def check_only_grouped_float32_attention_is_quadratic(card):
    length = 256

    def is_quadratic(key_heads, dtype):
        query = torch.ones(1, 4, length, 8, dtype=dtype, device=card.device, requires_grad=True)
        key = query[:, :key_heads]
        card.reset_peak()
        scaled_dot_product_attention(query, key, key, is_causal=True, enable_gqa=True).sum().backward()
        return card.peak > 4 * length**2 * dtype.itemsize

    assert is_quadratic(2, torch.float32)
    assert not is_quadratic(4, torch.float32)
    assert not is_quadratic(2, torch.bfloat16)


def check_a_model_has_the_bits_of_the_cpu(card):
    def logits_and_gradient(model, autocast):
        ids = torch.arange(24, device=model.device).view(2, 12)
        padding = (ids > 2).long()  # With a mask, transformers repeats the keys, so attention is fused.
        with torch.autocast(model.device.type, torch.bfloat16) if autocast else nullcontext():
            logits = model(input_ids=ids, attention_mask=padding).logits
        return logits, *torch.autograd.grad(logits.float().logsumexp(-1).sum(), list(model.parameters()))

    on_cpu = tiny_model("qwen3", tie_word_embeddings=True)
    on_card = copy.deepcopy(on_cpu).to(card.device)
    for autocast in (False, True):
        results = zip(
            logits_and_gradient(on_card, autocast), logits_and_gradient(on_cpu, autocast), strict=True
        )
        for actual, expected in results:
            assert actual.device == card.device
            torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    card = install()
    check_accounting(card)
    check_refusals(card)
    check_running_out_of_memory(card)
    check_a_failed_backward_pass_holds_no_memory(card)
    check_signatures(card)
    check_only_grouped_float32_attention_is_quadratic(card)
    check_a_model_has_the_bits_of_the_cpu(card)
    assert not card.violations
