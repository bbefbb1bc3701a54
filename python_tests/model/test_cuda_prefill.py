"""A prompt's attention off the CPU, on stand-ins for torch's CUDA kernels."""

from unittest import mock

import pytest
import second_device
import torch
from second_device import Elsewhere, SecondDevice

from sfi_cuda._core import cudnn
from sfi_cuda._core.dense import causal_attention
from sfi_cuda._core.layer import AttentionOptions


@pytest.fixture(autouse=True)
def _first_use(monkeypatch):
    monkeypatch.setattr(cudnn, "_FEWEST_QUERIES", 16)
    cudnn._check.cache_clear()


def attend(dim, queries, prefers_cudnn, is_ragged=False):
    """A chunk after 30 cached tokens. Checks it against float64, and returns the kernels' names."""
    q, (k, v) = torch.randn(1, 4, queries, dim), torch.randn(2, 1, 2, 30 + queries, dim)
    seen, options = list(range(31, 31 + queries)), AttentionOptions(0.1, is_ragged=is_ragged)
    with SecondDevice(prefers_cudnn) as device:
        out = causal_attention(*map(Elsewhere, (q, k, v)), seen, options).held
    mask = torch.ones(queries, 30 + queries, dtype=torch.bool).tril(30)
    wide = (x.double() for x in (q, k, v))
    exact = torch.nn.functional.scaled_dot_product_attention(
        *wide, mask, scale=0.1, enable_gqa=True
    )
    torch.testing.assert_close(out, exact.float())
    return {x.split("_")[4] for x in device.ops if x.startswith("_scaled")}


@pytest.mark.parametrize(
    ("queries", "prefers_cudnn", "kernels"),
    [(20, True, {"cudnn"}), (8, True, {"cudnn", "efficient"}), (20, False, {"efficient"})],
)
def test_it_takes_the_kernel_that_stock_would(queries, prefers_cudnn, kernels):
    assert attend(32, queries, prefers_cudnn) == kernels


def test_the_rows_of_a_ragged_batch_get_no_plan_each():
    assert attend(32, 20, True, is_ragged=True) == {"efficient"}


def test_heads_are_padded_to_a_multiple_of_8():
    assert attend(100, 20, False) == {"efficient"}


def test_a_wrong_log_sum_exp_is_refused_at_first_use():
    right = second_device._cudnn_attention

    def in_base_2(*args, **kwargs):
        out, lse, *rest = right(*args, **kwargs)
        return out, lse * 1.4427, *rest

    with (
        mock.patch.object(second_device, "_cudnn_attention", in_base_2),
        pytest.raises(RuntimeError, match="cuDNN's attention gives a wrong result"),
    ):
        attend(32, 20, True)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dim", [100, 128])
def test_on_a_gpu(dim):
    q, k, v = (torch.randn(1, n, 1500, dim).bfloat16() for n in (8, 2, 2))
    arguments = list(range(301, 1501)), AttentionOptions(dim**-0.5)
    exact = causal_attention(q[:, :, 300:].float(), k.float(), v.float(), *arguments)
    out = causal_attention(q[:, :, 300:].cuda(), k.cuda(), v.cuda(), *arguments).cpu()
    assert (out - exact).norm() < 0.01 * exact.norm()
