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


def steps(layers, masked):
    """A replayed step's Python calls, and an eager step's ops by name."""
    model, cache, calls = build(num_hidden_layers=layers), DynamicCache(), []
    patch(model, SCOUTING, max_fast_steps=20, linear=False)
    feed(model, cache, [prompt(100)])

    def step():
        mask = torch.ones(1, cache.get_seq_length() + 1).long()
        feed(model, cache, [[1]], **{"attention_mask": mask} if masked else {})

    for _ in range(8):
        step()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    try:
        step()
    finally:
        sys.setprofile(None)
    with Ops() as ops:
        step()
    assert (sfi_cuda.stats(model).fast_steps, sfi_cuda.stats(model).replayed_steps) == (10, 3)
    return Counter(x.co_name for x in calls if "/transformers/models/" in x.co_filename), ops.counts


@pytest.mark.parametrize("masked", [False, True])
def test_a_layer_is_one_op_and_in_a_replay_no_call(masked):
    (calls, ops), (more_calls, more_ops) = steps(2, masked), steps(3, masked)
    assert calls == more_calls == {"forward": 1}  # the one around the decoder and the head
    assert more_ops - ops == {"sfi_cuda::_bound_layer_step": 1}
    assert ops.total() - ops["sfi_cuda::_bound_layer_step"] <= 20
