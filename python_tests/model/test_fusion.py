"""A CUDA graph's small ops are fused, and the graph starts before the host has planned its step."""

import copy
import gc
from collections import Counter
from unittest import mock

import pytest
import torch
from backends import needs_emulator
from emulator import emulating, projection
from oracle import cache_name
from tiny import HYBRIDS, SCOUTING, build, generate, patch, prompt
from tolerances import assert_logits
from transformers import DynamicCache

import sfi_cuda
from sfi_cuda._local.cache import LocalCache
from sfi_cuda._native import graphs, kernels, patterns
from sfi_cuda._native.dataflow import Dataflow
from sfi_cuda._native.fusion import Fusion
from sfi_cuda.integrations.transformers import replay, support

pytestmark = pytest.mark.filterwarnings("error:sfi_cuda")

# Each has two layers. The counts are of norms, rotations and gated activations.
FAMILIES = {
    "llama": (5, 4, 2),
    "qwen3": (9, 4, 2),
    "qwen3_5_text": (7, 2, 3),  # An eighth norm reads a tensor that is written in place.
    "gemma3_text": (13, 4, 2),
    "deepseek_v3": (9, 4, 2),
}
EAGER = 7  # Six steps precede the first replay, and one more checks the fused graph.


@pytest.fixture(autouse=True)
def _sooner(monkeypatch):
    monkeypatch.setattr(support, "check_once", lambda *arguments: None)
    monkeypatch.setattr(replay, "_FUSED_AFTER", 2)


def with_real_norms(family):
    """A new model's norms multiply by one, which would hide a weight that is left out."""
    options = {"first_k_dense_replace": 2} if family == "deepseek_v3" else HYBRIDS.get(family, {})
    model = build(family, **options)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data += 0.3 * torch.randn_like(weight)
    return model


def forced(model, prompts, text, config=SCOUTING, **switches):
    """The logits along a given text, so that no near tie can change it."""

    def force(ids, scores):
        token = text[ids.shape[1] - len(prompts[0])]
        return scores.masked_fill(torch.arange(len(scores[0]), device=ids.device) != token, -1e9)

    with patch(model, config, **switches):
        logits = generate(model, prompts, len(text), logits_processor=[force])[1]
        return logits.float(), sfi_cuda.stats(model)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("family", FAMILIES)
def test_fused_replays_equal_eager_steps(cuda, family, mode):
    model, prompts, text = (
        with_real_norms(family).to(cuda.device),
        [prompt(70), prompt(50)],
        prompt(13),
    )
    fusions = []
    expected, eager = forced(model, prompts, text, replay=False)
    with (
        mock.patch.object(replay, "Fusion", lambda x: fusions.append(Fusion(x)) or fusions[0]),
        mode(),
    ):
        logits, stats = forced(model, prompts, text)
    assert_logits(logits, expected)
    assert (stats, stats.replayed_steps) == (eager, 2 * (12 - EAGER))
    kinds = Counter(x.run.__qualname__.partition(".")[0] for x in fusions[0].replaced.values())
    assert (kinds["_norm_of"], kinds["_rotation"], kinds["_gated"]) == FAMILIES[family]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_in_16_bits_they_are_as_near_to_fp32_as_eager_steps(cuda, family, dtype):
    model, text = with_real_norms(family).to(cuda.device, dtype), prompt(14)
    arguments = [prompt(40), prompt(30)], text, sfi_cuda.Config(budget=None)
    exact, _ = forced(copy.deepcopy(model).float(), *arguments, replay=False)
    (eager, _), (fused, stats) = (forced(model, *arguments, replay=x) for x in (False, True))
    assert stats.replayed_steps == 2 * (13 - EAGER)
    assert not torch.equal(fused[:, -5:], eager[:, -5:])
    assert (fused - exact)[:, -5:].norm() < 1.5 * (eager - exact)[:, -5:].norm()


@pytest.mark.parametrize(("family", "launches"), [("llama", 1), ("gemma3_text", 2)])
def test_a_16_bit_norm_loses_its_casts(family, launches):
    norm, x = build(family).bfloat16().model.norm, torch.randn(2, 1, 96).bfloat16()
    with torch.no_grad():
        with Dataflow() as flow:
            _kept_alive = norm(x)
        with projection.Launches() as counted, Fusion(flow):
            norm(x)
    assert counted.count == launches


def test_a_linear_state_advances_once_if_the_model_changes(cuda):
    """Its graph changes that state in place, so it must not start before the model is checked."""
    model, prompts = with_real_norms("qwen3_5_text").to(cuda.device), [prompt(60)]

    def change(ids, scores):
        model.model.norm.note = ids.shape[1] // 71
        return scores

    logits = []
    for replays in (False, True):
        with patch(model, SCOUTING, replay=replays):
            logits.append(generate(model, prompts, 14, logits_processor=[change])[1])
    assert_logits(*logits)


def test_a_wrong_fusion_gives_way_to_the_plain_graph(cuda, monkeypatch):
    monkeypatch.setattr(patterns, "_GELU", 1.0)
    model, prompts, text = build("gemma3_text").to(cuda.device), [prompt(70)], prompt(13)
    with pytest.warns(UserWarning, match="without fused ops.* differed from an eager step"):
        logits, stats = forced(model, prompts, text)
    assert_logits(logits, forced(model, prompts, text, replay=False)[0])
    assert stats.replayed_steps == 12 - EAGER


def norm(x, weight, eps=1e-6):
    return weight * (x * (x.pow(2).mean(-1, keepdim=True) + eps).rsqrt())


def keeps_the_variance(x, weight):
    variance = x.pow(2).mean(-1, keepdim=True)
    return weight * (x * (variance + 1e-6).rsqrt()), variance


def reads_the_variance(x, weight):
    out, variance = keeps_the_variance(x, weight)
    return out + variance


def changes_its_input(x, weight):
    inverse = ((x := x.clone()).pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()
    return x.add_(1) * inverse


NEAR_MISSES = {
    "another axis": lambda x, w: x * (x.pow(2).mean(0, keepdim=True) + 1e-6).rsqrt(),
    "another power": lambda x, w: x * (x.pow(4).mean(-1, keepdim=True) + 1e-6).rsqrt(),
    "another input": lambda x, w: (x + 1) * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt(),
    "a weight for each row": lambda x, w: norm(x, x + w),
    "another offset": lambda x, w: norm(x, w + 2),
    "a scaled offset": lambda x, w: norm(x, torch.add(w, 1, alpha=3)),
    "a kept variance": keeps_the_variance,
    "a variance that is read": reads_the_variance,
    "a changed input": changes_its_input,
    "a rotation of two tensors": lambda x, w: x * x[:, :1].cos() + x.sin() * x[:, :1].sin(),
    "an exact GELU": lambda x, w: torch.nn.functional.gelu(x) * x,
    "a broadcast gate": lambda x, w: torch.nn.functional.silu(x) * w,
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_only_resembles_a_pattern_keeps_its_result(name):
    x, weight = torch.randn(2, 3, 1, 16), torch.randn(16)
    with Dataflow() as flow:
        expected = NEAR_MISSES[name](x, weight)
    empty = torch.empty_strided
    poisoned = mock.patch("torch.empty_strided", lambda *a, **k: empty(*a, **k).fill_(torch.nan))
    with poisoned, Fusion(flow):
        result = NEAR_MISSES[name](x, weight)
    torch.testing.assert_close(result, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("is_gelu", [False, True])
def test_the_activation_against_float64(cuda, dtype, is_gelu):
    both = (6 * torch.randn(3, 2 * 1030 + 1)).to(cuda.device, dtype)
    both[0, 1:3] = torch.tensor([-200, 200])
    gate, up = both[:, 1:].chunk(2, 1)
    polynomial = (patterns._GELU, 0.044715 * patterns._GELU) if is_gelu else (1.0, 0.0)
    kernels._gated_activation(gate, up, *polynomial, out := torch.full_like(gate, torch.nan))
    functional, wide = torch.nn.functional, gate.double()
    exact = up * (functional.gelu(wide, approximate="tanh") if is_gelu else functional.silu(wide))
    rounding = max(torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(out.double(), exact, rtol=rounding, atol=1e-6)
    with pytest.raises(ValueError, match="like out"):
        kernels._gated_activation(gate, up[:2], *polynomial, out)


@needs_emulator
@pytest.mark.emulated
def test_a_step_of_qwen3_4b_has_at_most_700_launches():
    model = projection.describe("benchmarks/qwen3-4b")
    assert model.launches <= 700 < 1900 < model.unfused


def test_the_graph_starts_before_the_host_plans_and_watches(cuda):
    model, events = build().to(cuda.device), []

    def noting(owner, name):
        own = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *a: events.append(name) or own(*a))

    with (
        noting(replay._Recording, "launch"),
        noting(LocalCache, "plan"),
        noting(replay.Watch, "has_changed"),
    ):
        forced(model, [prompt(60)], prompt(13))
    assert events[-9:] == ["launch", "plan", "has_changed"] * 3


@pytest.mark.parametrize("failing", range(10, 17, 2))
def test_a_step_that_is_launched_but_never_planned_leaves_no_trace(cuda, failing):
    """Its token ends a sentence, so its graph may have selected for a token that never came."""
    model, text = build().to(cuda.device), torch.tensor([prompt(80)], device=cuda.device)

    def run(failure, **switches):
        with patch(model, SCOUTING, **switches), torch.no_grad():
            cache, logits = sfi_cuda.prefill(model, text[:, :60]), []
            with sfi_cuda.decoding(model):
                for number, token in enumerate(text[:, 60:].split(1, 1)):
                    if number == failing:
                        interrupt = mock.patch.object(*failure, side_effect=KeyboardInterrupt)
                        with interrupt, pytest.raises(KeyboardInterrupt):
                            model(torch.full_like(token, 5), **{cache_name(): cache})
                    logits.append(model(token, **{cache_name(): cache}).logits)
            return torch.cat(logits)

    # An eager step that fails in its last layer has selected too, and is rolled back.
    assert_logits(run((LocalCache, "plan")), run((model.model.norm, "forward"), replay=False))


def test_a_changed_mask_spoils_a_launched_step_too(cuda):
    model, cache = build().to(cuda.device), DynamicCache()
    ids = torch.tensor([prompt(42)] * 2, device=cuda.device)
    patch(model)
    sfi_cuda.prefill(model, ids[:, :30], cache)
    with sfi_cuda.decoding(model), torch.no_grad():
        for end in range(31, 43):
            mask = torch.ones_like(ids[:, :end])
            mask[1, 7] = end < 42
            logits = model(
                ids[:, end - 1 : end], attention_mask=mask, **{cache_name(): cache}
            ).logits
    assert logits.isfinite().all(2).flatten().tolist() == [True, False]
    with pytest.raises(ValueError, match="attention_mask"):
        sfi_cuda.stats(model)


@needs_emulator
@pytest.mark.emulated
def test_no_garbage_is_collected_during_a_capture():
    with emulating():
        assert graphs.capture(gc.isenabled, torch.device("cpu"))[1] is False
    assert gc.isenabled()
