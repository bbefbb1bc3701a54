"""The parts of the newest vLLM that an eager engine on the CPU does not reach."""

import ast
from pathlib import Path
from unittest import mock

import pytest
import torch
import vllm
from test_options import configure
from vllm.v1.attention.backends import fa_utils
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from sfi_cuda._core.layout import HeadShape
from sfi_cuda._serving.sizes import LayerShape
from sfi_cuda.integrations.vllm._flash import flash_for


def test_a_later_version_warns_or_is_refused_with_what_it_lacks(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.40.1")
    with pytest.warns(UserWarning, match=r"0\.40\.1 has all that it relies on"):
        configure({})
    monkeypatch.delattr(GPUModelRunner, "prepare_inputs")
    with pytest.raises(ValueError, match=r"which lacks \S*GPUModelRunner\.prepare_inputs:"):
        configure({})


def test_the_flash_kernel_gets_arguments_that_it_has_and_is_checked():
    """Its module imports only on CUDA."""
    source = Path(vllm.__file__).parent / "vllm_flash_attn/flash_attn_interface.py"
    functions = (x for x in ast.parse(source.read_text()).body if isinstance(x, ast.FunctionDef))
    arguments = next(x.args for x in functions if x.name == "flash_attn_varlen_func")
    names, idle = [x.arg for x in arguments.args], mock.Mock()
    shape = LayerShape(4, HeadShape(2, 64, torch.bfloat16))
    with (
        mock.patch.object(fa_utils, "flash_attn_varlen_func", idle, create=True),
        mock.patch.object(fa_utils, "get_flash_attn_version", autospec=True, return_value=3),
        pytest.warns(UserWarning, match="flash kernel gives a wrong result"),
    ):
        assert flash_for(shape, True, torch.device("cpu")) is None
    assert set(names[: -len(arguments.defaults)]) <= set(idle.call_args.kwargs) <= set(names)
