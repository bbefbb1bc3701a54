"""The other engines' caches, as the views that docs/c-api.md gives for them."""

import pytest
import torch
from cases import Case

P, S, H, D = 9, 16, 2, 64
VIEWS = {
    "FlashAttention": ((2, P, S, H, D), lambda x: x.unbind(0)),
    "FlashInfer NHD": ((P, 2, S, H, D), lambda x: x.unbind(1)),
    "FlashInfer HND": ((P, 2, H, S, D), lambda x: x.transpose(2, 3).unbind(1)),
    "vLLM": ((P, H, S, 2 * D), lambda x: x.transpose(1, 2).split(D, 3)),
}


@pytest.mark.parametrize("engine", VIEWS)
def test_a_view_needs_no_copy(backend, engine):
    case, (shape, view) = Case([70, 20]), VIEWS[engine]
    memory = torch.full(shape, torch.nan, dtype=torch.bfloat16, device=backend.device)
    k, v = view(memory)
    k.copy_(case.k)
    v.copy_(case.v)
    out, _ = backend.ops.dense_decode(case.q, k, v, case.table, case.lens)
    assert torch.equal(out, backend.ops.dense_decode(*case.args)[0])
