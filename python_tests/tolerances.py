"""Every tolerance of the suite."""

import torch

# The fp32 arithmetic of two correct programs differs by some units in the last place.
FP32_NOISE = 8 * torch.finfo(torch.float32).eps
# Relative, for the evidence and the key norms; absolute, for lse and z''.
EVIDENCE = 1e-4
KEY_NORM = 1e-6
LSE = 2e-5
SELECTOR = 1e-4
# Absolute and relative, for the fit of values to keys: sums of 512 products in fp32.
FIT = 2e-5
BF16_ROUNDING = 1.01 * 2**-8
# How far below a token that the scout misses one that it takes may be, in deviations of the scores.
SCOUT = 0.4
# Logits of whole models: absolute in fp32, and as a share of their range in 16 bits.
LOGITS = 5e-4
LOGITS_16_BIT = 0.05
# With an fp8 cache, as a share of their norm. Random weights amplify an error more than real ones.
LOGITS_FP8 = 0.1


def assert_as_accurate(actual, exact, plain):
    """At most twice the error of PyTorch in the same dtype, in the worst element and overall."""
    assert actual.shape == exact.shape
    assert actual.dtype == plain.dtype
    assert actual.isfinite().all()
    ours, theirs = (actual.double() - exact).abs(), (plain.double() - exact).abs()
    assert ours.max() <= 2 * theirs.max() + FP32_NOISE * exact.abs().max()
    assert ours.norm() <= 2 * theirs.norm() + FP32_NOISE * exact.norm()


def assert_lse(actual, exact):
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual.double(), exact, atol=LSE, rtol=FP32_NOISE)


def assert_evidence(actual, exact):
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual.double(), exact, atol=1e-20, rtol=EVIDENCE)


def assert_logits(actual, expected):
    torch.testing.assert_close(actual, expected, atol=LOGITS, rtol=0)
