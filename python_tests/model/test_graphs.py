"""`generate` replays its decode steps as a CUDA graph: on a GPU, or in the emulator."""

import threading
import warnings
from unittest import mock

import pytest
import torch
from backends import needs_emulator
from emulator import Graph, emulating
from tiny import SCOUTING, assert_follows_the_method, build, generate, patch, prompt
from tolerances import assert_logits

import sfi_cuda
from sfi_cuda._local import layers
from sfi_cuda._native import graphs
from sfi_cuda.integrations.transformers import _graph, _patch

pytestmark = pytest.mark.filterwarnings("error:sfi_cuda")


@pytest.fixture(autouse=True)
def _without_the_first_use_check(monkeypatch):
    monkeypatch.setattr(_patch, "check_once", lambda *arguments: None)


@pytest.fixture
def replays():
    """How often each captured graph has been replayed."""
    counts = []

    def capture(run, device):
        replay, result = graphs.capture(run, device)
        counts.append(0)

        def counted(number=len(counts) - 1):  # noqa: B008
            counts[number] += 1
            replay()

        return counted, result

    with mock.patch.object(_graph, "capture", capture):
        yield counts


def both_ways(model, prompts, count, device, warning=None, **options):
    """The default gives what eager steps give."""
    with patch(model.to(device), SCOUTING, cuda_graph=False):
        expected = generate(model, prompts, count, **options)[1], sfi_cuda.stats(model)
    with patch(model, SCOUTING), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(1 + bool(warning)):
            assert_logits(generate(model, prompts, count, **options)[1], expected[0])
            assert sfi_cuda.stats(model) == expected[1]
    ours = [str(x.message) for x in caught if "CUDA graph" in str(x.message)]
    assert len(ours) == bool(warning)
    assert not warning or warning in ours[0]


def test_replays_follow_the_method_as_rows_turn_long(cuda, replays):
    model, prompts = build(), [prompt(36), prompt(28)]
    stats = assert_follows_the_method(model, prompts, 28, device=cuda.device)
    assert min(stats.slow_steps, stats.fast_steps, stats.dense_steps) > 0
    # Selection begins at the 11th of 27 steps. Four steps warm up, and the fifth captures.
    assert replays == [10 - 5, 17 - 5]


@pytest.mark.parametrize("family", ["llama", "gpt2", "deepseek_v3"])
def test_replays_with_the_scout(cuda, replays, family):
    both_ways(build(family, first_k_dense_replace=2), [prompt(70), prompt(50)], 14, cuda.device)
    assert replays == [8]


def test_it_captures_again_when_the_cache_moves(cuda, replays, monkeypatch):
    monkeypatch.setattr(layers, "_SPARE_PAGES", 0)
    both_ways(build(), [prompt(120)], 18, cuda.device)
    assert replays == [8 - 5, 9 - 5]


def test_hidden_states_are_each_steps_own(cuda, replays):
    model, ids = build().to(cuda.device), torch.tensor([prompt(10)], device=cuda.device)
    options = {"max_new_tokens": 9, "output_hidden_states": True, "return_dict_in_generate": True}
    expected = model.generate(ids, **options).hidden_states
    with patch(model):
        assert_logits(model.generate(ids, **options).hidden_states, expected)
    assert replays == [3]


def test_a_hook_keeps_running(cuda, replays):
    model, calls = build(), []
    model.model.layers[1].mlp.register_forward_hook(lambda *_: calls.append(1))
    both_ways(model, [prompt(10)], 8, cuda.device, "layers.1.mlp has a hook")
    assert (replays, len(calls)) == ([], 2 * 2 + 3 * 8)


def test_a_hook_that_arrives_during_generation_runs(cuda, replays):
    model, calls = build().to(cuda.device), []

    def add_hook(ids, scores):
        if ids.shape[1] == 18:
            model.model.norm.register_forward_hook(lambda *_: calls.append(1))
        return scores

    with patch(model), pytest.warns(UserWarning, match="norm has a hook"):
        generate(model, [prompt(10)], 16, logits_processor=[add_hook])
    assert (replays, len(calls)) == ([3], 7)


def test_caches_that_change_shape_stay_eager(cuda, replays):
    both_ways(build("gemma3_text"), [prompt(10)], 12, cuda.device, "sliding-window")
    assert replays == []


def test_beams_replay_one_graph(cuda, replays):
    both_ways(build(), [prompt(124)], 14, cuda.device, num_beams=3)
    assert replays == [13 - 5]


class Reads(torch.nn.Module):
    def forward(self, x):
        return x / x.abs().max().item()


class UsesTheWidth(torch.nn.Module):
    """It takes a number from the host that changes with every step."""

    width = 0

    def forward(self, x):
        return x * (1 + self.width / 10)


def test_a_model_that_reads_the_device_stays_eager(cuda, replays):
    model = build()
    model.model.layers[1].mlp = Reads()
    both_ways(model, [prompt(10)], 8, cuda.device, "the host must read the device")
    assert replays == []


def test_a_graph_that_froze_a_number_is_dropped(cuda, replays):
    model = build()
    model.model.layers[0].mlp = module = UsesTheWidth()

    def tell(ids, scores):
        module.width = ids.shape[1] % 18  # The last step starts the next generation afresh.
        return scores

    both_ways(model, [prompt(10)], 9, cuda.device, "first replay differed", logits_processor=[tell])
    assert replays == [1, 1]


def test_autocast_keeps_no_cast_from_a_capture(cuda, replays):
    """accelerate wraps each forward pass like this."""
    model = build()
    model.forward = torch.autocast(cuda.device.type, torch.bfloat16)(model.forward)
    both_ways(model, [prompt(10)], 9, cuda.device)
    assert replays == [3]


def test_older_torch_does_not_capture_while_another_thread_may_sample(cuda, replays, monkeypatch):
    monkeypatch.setattr(graphs, "_CLAIMS_GENERATOR", True)
    both_ways(build(), [prompt(10)], 9, cuda.device)
    other = graphs.may_sample()
    (thread := threading.Thread(target=other.__enter__)).start(), thread.join()
    try:
        both_ways(build(), [prompt(10)], 9, cuda.device, "another thread is generating")
    finally:
        other.__exit__(None, None, None)
    assert replays == [3]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_sampling_works_after_a_capture_that_the_driver_refused():
    with pytest.raises(graphs.CaptureError, match="capturing it raised"):
        graphs.capture(torch.cuda.synchronize, torch.device("cuda", 0))
    assert torch.rand(64, device="cuda:0").std() > 0


@needs_emulator
@pytest.mark.emulated
def test_between_steps_no_address_shape_or_launch_changes():
    """Captures slow and fast steps of one graph's inputs, and compares all that they would run."""
    model, captures, record = build(), [], Graph.record

    def record_at_every_step(run, device):
        replay, result = record(run, device)
        captures.append(replay.__self__)
        return replay, result

    def capture_anew(self, shared, step, keywords, decoder, is_paged):
        graph = _graph._Graph(shared, step, keywords, decoder)
        own = [
            graph._position,
            *_graph._tensors(graph._keywords),
            *graph._step.plan._step_tensors(),
        ]
        captures[-1].inputs -= {x.untyped_storage().data_ptr() for x in own}

    with (
        emulating(),
        mock.patch.object(graphs, "record", record_at_every_step),
        mock.patch.object(_graph.Replays, "_graph_for", capture_anew),
        patch(model, SCOUTING),
    ):
        generate(model, [prompt(125), prompt(60)], 10)
        stats = sfi_cuda.stats(model)
    assert stats.fast_steps > stats.slow_steps > 0
    assert len(captures) == 9
    for later in captures[1:]:
        assert later.signature == captures[0].signature
        assert later.inputs == captures[0].inputs


def test_the_keyword_is_checked():
    with pytest.raises(TypeError, match="cuda_graph is 'no', but must be True or False"):
        patch(build(), cuda_graph="no")
