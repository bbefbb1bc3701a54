"""How the ops behave inside torch: its checker, its compiler and its threads."""

import os
import subprocess
import sys

import pytest
import torch
from cases import Case
from test_bad_input import arguments
from test_layer_step import everything, prefilled
from torch.utils._python_dispatch import TorchDispatchMode

from sfi_cuda import _C, Config, ops
from sfi_cuda._native import OP_NAMES


class Record(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "sfi_cuda":
            self.call = (op, args)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", OP_NAMES)
def test_opcheck(name):
    values = everything(prefilled()) if name == "layer_step" else arguments(name)
    with Record() as record:
        getattr(ops, name)(**values)
    op, args = record.call
    assert op.name() == f"sfi_cuda::{name}"
    args = [x.nan_to_num(0) if torch.is_tensor(x) else x for x in args]
    assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


def slow_then_fast(q, k, v, table, lens, norms):
    out, _, scores = ops.scored_decode(q, k, v, table, lens, 4, 16)
    indices = ops.select_tokens(scores, norms, table, lens, CONFIG)
    packed = ops.pack_tokens(k, v, table, lens, indices)
    records = table.new_empty(len(k), k.shape[2], ops.sketch_words(k.shape[3]))
    sketch = ops.Sketch(records, table)
    ops.sketch_tokens(k, table, lens, sketch)
    scouted = ops.scout_tokens(q, k, table, lens, sketch, lens - 16, 48, selected=indices)
    fast, _ = ops.sparse_decode(q, k, v, table, lens, scouted, lens - 16, packed=packed)
    return out, scores, indices, scouted, fast


CONFIG = Config(recent=16, budget=64)


def test_ops_compile_as_one_graph():
    case = Case([300, 200])
    compiled = torch.compile(slow_then_fast, fullgraph=True, backend="aot_eager")
    args = (*case.args, case.norms)
    assert all(map(torch.equal, compiled(*args), slow_then_fast(*args)))


def test_results_depend_neither_on_threads_nor_on_other_rows():
    case = Case([5000, 300, 2500, 3000])
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 7):
            torch.set_num_threads(count)
            results.append(slow_then_fast(*case.args, case.norms))
    finally:
        torch.set_num_threads(threads)
    solo = slow_then_fast(case.q[2:3], case.k, case.v, case.table[2:3], case.lens[2:3], case.norms)
    for one, two, seven, alone in zip(*results, solo, strict=True):
        assert torch.equal(one, two)
        assert torch.equal(one, seven)
        assert torch.equal(one[2:3], alone)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("", _C.available_isas()[0]), ("portable", "portable"), ("mmx", "SFI_CPU_ISA is 'mmx'")],
)
def test_instruction_set_from_the_environment(name, expected):
    code = "import sys, sfi_cuda.ops; assert 'transformers' not in sys.modules\n"
    code += "print(sfi_cuda._C.get_isa())"
    env = os.environ | {"SFI_CPU_ISA": name}
    run = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert expected in (run.stdout if run.returncode == 0 else run.stderr.splitlines()[-1])
