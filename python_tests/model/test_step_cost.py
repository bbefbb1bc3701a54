"""What a fast step asks of the host, counted in calls."""

import sys
from collections import Counter

import pytest
import torch
from tiny import LIBRARY, SCOUTING, build, feed, patch, prompt
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DynamicCache

import sfi_cuda


class Ops(TorchDispatchMode):
    """Counts the ops that the library's own lines dispatch."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        frame = sys._getframe(1)
        while "/torch/" in frame.f_code.co_filename and "/nn/" not in frame.f_code.co_filename:
            frame = frame.f_back
        self.counts[op.name()] += frame.f_code.co_filename.startswith(LIBRARY)
        return op(*args, **(kwargs or {}))


def fast_step(layers, masked):
    """Python calls into the library, and ops by name."""
    model, cache, calls = build(num_hidden_layers=layers), DynamicCache(), []
    patch(model, SCOUTING)
    feed(model, cache, [prompt(100)])
    masks = [{"attention_mask": torch.ones(1, n).long()} if masked else {} for n in (101, 102)]
    sys.setprofile(
        lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_filename)
    )
    try:
        feed(model, cache, [[1]], **masks[0])
    finally:
        sys.setprofile(None)
    with Ops() as ops:
        feed(model, cache, [[1]], **masks[1])
    assert sfi_cuda.stats(model).fast_steps == 2
    return sum(name.startswith(LIBRARY) for name in calls), ops.counts


@pytest.mark.parametrize("masked", [False, True])
def test_a_layer_is_one_op_and_a_few_calls(masked):
    (calls, ops), (more_calls, more_ops) = fast_step(2, masked), fast_step(3, masked)
    outside = ops.total() - ops["sfi_cuda::_bound_layer_step"] - ops["sfi_cuda::_linear"]
    print(f"\n{more_calls - calls} calls for each layer, and {outside} ops outside them")
    assert 0 < more_calls - calls <= 12
    assert more_ops - ops == {"sfi_cuda::_bound_layer_step": 1, "sfi_cuda::_linear": 7}
    assert outside <= 20
