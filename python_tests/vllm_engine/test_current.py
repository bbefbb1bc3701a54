"""The parts of the newest vLLM that an eager engine on the CPU does not reach."""

import ast
from dataclasses import fields
from pathlib import Path
from unittest import mock

import pytest
import torch
import vllm
from test_options import configure
from vllm.config import KVTransferConfig
from vllm.platforms import current_platform
from vllm.v1.attention.backends import fa_utils
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from sfi_cuda._core.layout import HeadShape
from sfi_cuda._serving.sizes import LayerShape
from sfi_cuda.integrations.vllm._engine import turn_on
from sfi_cuda.integrations.vllm._flash import flash_for
from sfi_cuda.integrations.vllm._support import check


def test_a_later_version_warns_or_is_refused_with_what_it_lacks(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.40.1")
    with pytest.warns(UserWarning, match=r"0\.40\.1 has all that it relies on"):
        configure({})
    monkeypatch.delattr(GPUModelRunner, "prepare_inputs")
    with pytest.raises(ValueError, match=r"which lacks \S*GPUModelRunner\.prepare_inputs\("):
        configure({})


def test_a_tested_version_is_refused_if_a_signature_differs(monkeypatch):
    monkeypatch.setattr(GPUModelRunner, "prepare_inputs", lambda self, batch_desc, output: None)
    with pytest.raises(ValueError, match=r"which lacks \S*prepare_inputs\(scheduler_output"):
        configure({})


def test_every_field_of_vllms_config_has_been_reviewed():
    """A new one may be a feature that our layers would silently ignore. Refuse it, or list it."""
    reviewed = Path(__file__).with_name("reviewed_fields.txt").read_text().split()
    kinds = ("Vllm", "Cache", "Parallel", "Attention", "Scheduler", "KVTransfer")
    names = {x.name for kind in kinds for x in fields(getattr(vllm.config, f"{kind}Config"))}
    assert {name for name in names if not name.startswith("_")} <= set(reviewed)


@pytest.mark.parametrize(
    ("connector", "extra", "message"),
    [
        ("ExampleConnector", {}, "the KV connector ExampleConnector"),
        ("OffloadingConnector", {"spec_name": "FSOffloadingSpec"}, "with FSOffloadingSpec"),
        ("OffloadingConnector", {"canonical_layout": True}, "canonical_layout"),
        ("NixlConnector", {"enforce_handshake_compat": False}, "enforce_handshake_compat"),
    ],
)
def test_connectors_that_could_mix_layouts_are_refused(connector, extra, message):
    transfer = KVTransferConfig(connector, kv_role="kv_both", kv_connector_extra_config=extra)
    with pytest.raises(ValueError, match=f"sfi_cuda.* {message}"):
        configure({}, kv_transfer_config=transfer)


def test_fp8_keeps_room_for_the_requests_that_the_scheduler_admits():
    limits = {"max_num_seqs": 1024, "max_num_batched_tokens": 1024, "max_num_active_seqs": 512}
    config = configure(None, additional_config={}, **limits)
    config.additional_config = {"sfi_cuda": {"cache_dtype": "fp8"}}
    turn_on(config, has_own_limit=False)
    assert config.scheduler_config.max_num_seqs == 512


def test_the_runner_without_triton_is_refused():
    config = configure({})
    with (
        mock.patch.object(current_platform, "uses_standalone_cpu_model_runner", return_value=True),
        pytest.raises(ValueError, match="runner that needs no Triton"),
    ):
        check(config)


@pytest.mark.parametrize(
    ("dtype", "is_own", "limit"), [("fp8", False, 256), ("fp8", True, 1024), ("auto", False, 1024)]
)
def test_fp8_lowers_only_the_default_number_of_requests(dtype, is_own, limit):
    limits = {"max_num_seqs": 1024, "max_num_batched_tokens": 1024}
    config = configure(None, additional_config={}, **limits)
    config.additional_config, config.cache_config.cache_dtype = {"sfi_cuda": {}}, dtype
    turn_on(config, is_own)
    assert config.scheduler_config.max_num_seqs == limit


@pytest.mark.parametrize("is_fp8", [False, True])
def test_the_flash_kernel_gets_arguments_that_it_has_and_is_checked(is_fp8):
    """Its module imports only on CUDA."""
    source = Path(vllm.__file__).parent / "vllm_flash_attn/flash_attn_interface.py"
    functions = (x for x in ast.parse(source.read_text()).body if isinstance(x, ast.FunctionDef))
    arguments = next(x.args for x in functions if x.name == "flash_attn_varlen_func")
    names, idle = (
        [x.arg for x in arguments.args],
        mock.Mock(return_value=(None, torch.zeros(4, 40))),
    )
    shape = LayerShape(4, HeadShape(2, 64, torch.bfloat16, is_fp8=is_fp8))
    with (
        mock.patch.object(fa_utils, "flash_attn_varlen_func", idle, create=True),
        mock.patch.object(fa_utils, "get_flash_attn_version", autospec=True, return_value=3),
        pytest.warns(UserWarning, match="flash kernel gives a wrong result"),
    ):
        assert flash_for(shape, True, torch.device("cpu")) is None
    assert idle.call_count == 1 + is_fp8
    for call in idle.call_args_list:
        assert set(names[: -len(arguments.defaults)]) <= set(call.kwargs) <= set(names)
