"""Decode steps are recorded once and replayed: as a tape on the CPU, and as a graph on CUDA."""

import contextlib
import copy
import functools
import threading
import warnings
from unittest import mock

import pytest
import torch
import transformers
from backends import needs_emulator
from emulator import Graph, emulating
from oracle import cache_name
from tiny import HYBRIDS, SCOUTING, build, feed, generate, interrupt_at, patch, prompt
from tolerances import assert_logits
from transformers import DynamicCache
from transformers.models.llama import modeling_llama

import sfi_cuda
from sfi_cuda._local import layers
from sfi_cuda._native import graphs, tape
from sfi_cuda.integrations.transformers import replay, shortcuts, support

pytestmark = pytest.mark.filterwarnings("error:sfi_cuda")

EAGER = 6  # Four steps warm up, the fifth is recorded, and the sixth checks the recording.
PLAIN = ["llama", "qwen3", "phi3", "granitemoehybrid", "gpt2"]


@pytest.fixture(autouse=True)
def _without_the_first_use_check(monkeypatch):
    monkeypatch.setattr(support, "check_once", lambda *arguments: None)


@pytest.fixture(
    params=[
        "tape",
        pytest.param("emulated graph", marks=[needs_emulator, pytest.mark.emulated]),
        pytest.param(
            "graph",
            marks=[
                pytest.mark.gpu,
                pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
            ],
        ),
    ]
)
def device(request):
    with emulating() if request.param == "emulated graph" else contextlib.nullcontext():
        yield torch.device("cuda:0" if request.param == "graph" else "cpu")


@pytest.fixture
def trusted(monkeypatch):
    """This file's modules then pass for a library's, and reach the later lines of defence."""
    monkeypatch.setattr(shortcuts, "why_not_skip", lambda *_, **__: None)


def quantize(model, group=None, kind="Int8WeightOnlyConfig"):
    """To int8. A machine that only runs the GPU's tests needs no torchao."""
    torchao = pytest.importorskip("torchao.quantization")
    options = {"granularity": torchao.PerGroup(group)} if group else {}
    torchao.quantize_(model, getattr(torchao, kind)(**options))


def both_ways(model, prompts, count, device, reason=None, change=None, **options):
    """Checks that the default gives what eager steps give. Returns a row's replayed steps.

    `change` is called with the model, in the middle of the generation.
    """

    def run(**switches):
        own = copy.deepcopy(model).to(device)

        def midway(ids, scores):
            if change and ids.shape[1] == len(prompts[0]) + 10:
                torch.manual_seed(1)
                change(own)
            return scores

        with patch(own, SCOUTING, **switches):
            logits = generate(own, prompts, count, logits_processor=[midway], **options)[1]
            return logits, sfi_cuda.stats(own)

    expected, eager = run(replay=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        logits, stats = run()
    assert_logits(logits, expected)
    assert stats == eager
    assert list(eager.eager_steps) == ["replay is turned off"]
    assert stats.replayed_steps + sum(stats.eager_steps.values()) == len(logits) * (count - 1)
    assert reason is None or any(reason in x for x in stats.eager_steps), stats.eager_steps
    said = [str(x.message) for x in caught if "CUDA graph" in str(x.message)]
    is_graph = replay._device.is_async_device(torch.empty(0, device=device))
    assert [reason in x for x in said] == [True] * bool(reason and is_graph)
    return stats.replayed_steps // len(logits)


@pytest.mark.parametrize("family", [*PLAIN, *HYBRIDS])
def test_a_replayed_generation_equals_an_eager_one(device, family):
    # With a padding token, GPT-2 looks for it in each step's input.
    model = build(family, pad_token_id=None if family == "gpt2" else 0, **HYBRIDS.get(family, {}))
    assert both_ways(model, [prompt(70), prompt(50)], 14, device) == 13 - EAGER


def test_mla_replays(device):
    model = build("deepseek_v3", first_k_dense_replace=2)
    assert both_ways(model, [prompt(70), prompt(50)], 12, device) == 11 - EAGER


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        torch.bfloat16,
        torch.float16,
        "Int8WeightOnlyConfig",
        "Int8DynamicActivationInt8WeightConfig",
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "family", ["llama", "gemma3_text", "qwen3_5_text", "gemma4_text that shares keys"]
)
def test_a_tape_gives_the_same_bits(family, dtype):
    model = build(family, **HYBRIDS.get(family, {}))
    model.to(torch.bfloat16 if isinstance(dtype, str) else dtype)
    if isinstance(dtype, str):
        quantize(model, kind=dtype)
    prompts = [prompt(70) for _ in range(3)]
    with patch(model, SCOUTING, replay=False):
        expected = generate(model, prompts, 20)[1]
    with patch(model, SCOUTING):
        assert torch.equal(generate(model, prompts, 20)[1], expected)
        assert sfi_cuda.stats(model).replayed_steps == 3 * (19 - EAGER)


@pytest.mark.parametrize("family", PLAIN[:4])
def test_a_tape_runs_no_python_between_layers(family):
    model = build(family).bfloat16()
    with patch(model, SCOUTING), mock.patch.object(tape, "_call", wraps=tape._call) as call:
        generate(model, [prompt(70)], 9)
        assert sfi_cuda.stats(model).replayed_steps
    assert [x.args[0]._opname for x in call.call_args_list] == ["embedding", "_to_copy"] * 3


def test_it_records_again_as_rows_turn_long(device):
    # Selection begins at the 11th of 27 steps. The second recording waits twice as long.
    assert both_ways(build(), [prompt(36), prompt(28)], 28, device) == (10 - EAGER) + (17 - 10)


def test_it_records_again_when_the_cache_moves(device, monkeypatch):
    monkeypatch.setattr(layers, "_SPARE_PAGES", 0)
    assert both_ways(build(), [prompt(120)], 22, device) == (8 - EAGER) + (13 - 10)


def test_a_window_replays_once_it_is_full(device):
    assert 0 < both_ways(build("gemma3_text"), [prompt(18)], 20, device) < 19 - EAGER


def test_beams_replay(device):
    assert both_ways(build(), [prompt(124)], 14, device, num_beams=3) >= 12 - EAGER


def test_hidden_states_are_each_steps_own(device):
    model, ids = build().to(device), torch.tensor([prompt(10)], device=device)
    options = {"max_new_tokens": 10, "output_hidden_states": True, "return_dict_in_generate": True}
    expected = model.generate(ids, **options).hidden_states
    with patch(model):
        assert_logits(model.generate(ids, **options).hidden_states, expected)
        assert sfi_cuda.stats(model).replayed_steps == 9 - EAGER


def new_parameter(model):
    layer = model.model.layers[0].mlp.up_proj
    layer.weight = torch.nn.Parameter(layer.weight * 2)


def new_data(model):
    model.model.norm.weight.data = model.model.norm.weight.data * 2


def edited_in_place(model):
    model.model.layers[1].self_attn.o_proj.weight.data.neg_()


def transposed(model):
    weight = model.model.layers[1].self_attn.o_proj.weight
    weight.data = weight.data.T


def swapped(model):
    torch.utils.swap_tensors(*(layer.mlp.up_proj.weight for layer in model.model.layers))


def new_number(model):
    model.model.layers[1].self_attn.scaling *= 3


def new_module(model):
    model.model.layers[0].mlp.act_fn = torch.nn.Tanh()


def fewer_layers_of_mlp(model):
    model.model.layers[1].mlp = model.model.layers[0].mlp


def new_frequencies(model):
    model.model.rotary_emb.inv_freq = model.model.rotary_emb.inv_freq / 2


def new_adapter(model):
    peft = pytest.importorskip("peft")
    peft.inject_adapter_in_model(
        peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False), model
    )
    model.eval()


@pytest.mark.parametrize(
    "change",
    [
        new_parameter,
        new_data,
        edited_in_place,
        transposed,
        swapped,
        new_number,
        new_module,
        fewer_layers_of_mlp,
        new_frequencies,
        new_adapter,
    ],
)
def test_a_change_in_the_middle_of_a_call_is_followed(device, change, request):
    if change is swapped and request.node.get_closest_marker("emulated"):
        pytest.skip("the emulated graph holds views of the weights, so torch refuses to swap them")
    assert both_ways(build(), [prompt(60)], 24, device, change=change) > 10 - EAGER


def new_scale(model):
    weight = model.model.layers[0].mlp.up_proj.weight
    weight.scale = weight.scale * 3


@pytest.mark.parametrize("change", [swapped, new_scale])
def test_so_is_one_of_quantized_weights(change):
    quantize(model := build())
    assert both_ways(model, [prompt(60)], 24, "cpu", change=change) > 10 - EAGER


def test_so_is_one_inside_the_config():
    def change(model):
        model.config.rope_parameters["llama_4_scaling_beta"] = 2.0

    model = build("ministral3", head_dim=16, sliding_window=None)
    model.config.rope_parameters["original_max_position_embeddings"] = 16
    assert both_ways(model, [prompt(60)], 24, "cpu", change=change) > 10 - EAGER


def test_a_tape_holds_no_widened_copy_of_the_weights(monkeypatch):
    monkeypatch.setattr(replay, "_TAPE_BYTES", 100_000)
    model = build()
    assert both_ways(model, [prompt(10)], 9, "cpu")
    quantize(model, group=32)
    assert not both_ways(model, [prompt(10)], 9, "cpu", "too much memory")


@pytest.mark.parametrize("failing", [4, 5])
def test_a_step_that_fails_neither_ends_replay_nor_skips_the_check(failing):
    patch(model := build())
    feed(model, cache := DynamicCache(), [prompt(20)])
    with mock.patch.object(replay, "_agree", wraps=replay._agree) as check:
        for number in range(9):
            if number == failing:
                with pytest.raises(IndexError):
                    feed(model, cache, [[9999]])
            feed(model, cache, [[3]])
    assert check.called
    assert sfi_cuda.stats(model).replayed_steps == 9 - EAGER


def test_an_adapter_that_is_switched_off_is_followed(device):
    def switch_off(model):
        for layer in model.model.layers:
            layer.mlp.up_proj.enable_adapters(False)

    new_adapter(model := build())
    assert both_ways(model, [prompt(60)], 14, device, change=switch_off) == 10 - EAGER


def test_a_hook_keeps_steps_eager(device):
    def add_hook(model):
        model.model.norm.register_forward_hook(lambda _, __, out: out * 2)

    replayed = both_ways(build(), [prompt(60)], 24, device, "norm has a hook", add_hook)
    assert replayed == 10 - EAGER


class Reads(torch.nn.Module):
    def forward(self, x):
        return x / x.abs().max().item()


class UsesTheWidth(torch.nn.Module):
    """It takes a number that changes with every step, from where nothing watches."""

    def __init__(self, ask):
        super().__init__()
        self.ask = ask

    def forward(self, x):
        return x * (1 + self.ask() / 10)


def test_the_users_own_module_stays_eager(device):
    (model := build()).model.layers[1].mlp = Reads()
    assert not both_ways(model, [prompt(10)], 9, device, "layers.1.mlp has code of its own")


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (modeling_llama, "rotate_half"),
        (torch.nn.functional, "silu"),
        (torch, "rsqrt"),
        (transformers.GradientCheckpointingLayer, "__call__"),
        (transformers.Cache, "update"),
    ],
)
def test_so_does_a_function_that_the_user_has_replaced(monkeypatch, owner, name):
    """Whatever it does at a later position, a recording would miss."""
    own = getattr(owner, name)
    monkeypatch.setattr(owner, name, functools.wraps(own)(lambda *x, **k: own(*x, **k)))
    assert not both_ways(build(), [prompt(10)], 9, "cpu", f"{name} has been replaced")


def test_a_model_that_reads_a_tensor_stays_eager(device, trusted):
    (model := build()).model.layers[1].mlp = Reads()
    assert not both_ways(model, [prompt(10)], 9, device, "must read")


def test_a_recording_that_froze_a_number_is_dropped(device, trusted):
    model, widths = build(), []
    model.model.layers[0].mlp = UsesTheWidth(lambda: widths[-1])
    model.model.register_forward_pre_hook(
        lambda _, __, kwargs: widths.append(
            kwargs[cache_name()].get_seq_length() if kwargs[cache_name()] else 0
        ),
        with_kwargs=True,
    )
    assert not both_ways(model, [prompt(10)], 10, device, "first replay differed")


def test_autocast_keeps_no_cast_from_a_recording(device):
    model = build().to(device)
    prompts = [prompt(10)]
    with torch.autocast(device.type, torch.bfloat16):
        assert both_ways(model, prompts, 10, device) == 9 - EAGER


def test_a_loop_of_the_users_replays_on_the_cpu():
    model, text, results = build("gemma3_text"), prompt(80), []
    for replays in (False, True):
        with patch(model, SCOUTING, replay=replays), torch.inference_mode():
            feed(model, cache := DynamicCache(config=model.config), [text[:60]])
            results.append(torch.cat([feed(model, cache, [[token]]) for token in text[60:]]))
            assert sfi_cuda.stats(model).replayed_steps == replays * (20 - EAGER)
    assert_logits(*results)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "lfm2"])
def test_after_an_interrupted_replay_the_next_step_is_right_or_refused(family):
    model, text = build(family, **HYBRIDS.get(family, {})), prompt(40)
    patch(model, budget=None)

    def replaying():
        feed(model, cache := DynamicCache(config=model.config), [text[:30]])
        for token in text[30:38]:
            feed(model, cache, [[token]])
        return cache

    cache = replaying()
    with interrupt_at(None) as lines:
        feed(model, cache, [text[38:39]])
    assert sfi_cuda.stats(model).replayed_steps == 9 - EAGER
    expected, right = feed(model, cache, [text[39:]]), 0
    for when in range(0, len(lines), len(lines) // 30):
        cache = replaying()
        with pytest.raises(KeyboardInterrupt), interrupt_at(when):
            feed(model, cache, [text[38:39]])
        try:
            for token in text[cache.get_seq_length() :]:
                logits = feed(model, cache, [[token]])
        except ValueError as error:
            assert "reset the cache" in str(error)  # noqa: PT017
        else:
            assert_logits(logits, expected)
            right += 1
    assert right >= (3 if family == "lfm2" else 20)


def test_older_torch_does_not_capture_while_another_thread_may_sample(cuda, monkeypatch):
    monkeypatch.setattr(graphs, "_CLAIMS_GENERATOR", True)
    assert both_ways(build(), [prompt(10)], 9, cuda.device)
    other = graphs.may_sample()
    (thread := threading.Thread(target=other.__enter__)).start(), thread.join()
    try:
        assert not both_ways(build(), [prompt(10)], 9, cuda.device, "another thread is generating")
    finally:
        other.__exit__(None, None, None)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_sampling_works_after_a_capture_that_the_driver_refused():
    with pytest.raises(graphs.CaptureError, match="capturing it raised"):
        graphs.capture(torch.cuda.synchronize, torch.device("cuda", 0))
    assert torch.rand(64, device="cuda:0").std() > 0


@needs_emulator
@pytest.mark.emulated
def test_between_steps_no_address_shape_or_launch_changes():
    """Captures slow and fast steps, and compares all that they would run."""
    model, captures, record = build(), [], Graph.record

    def keep(run, device):
        replay, result = record(run, device)
        captures.append(replay.__self__)
        return replay, result

    def record_anew(self, decode, step, inputs, found, is_launched):
        keywords = inputs.kwargs | {"attention_mask": None}
        made = replay._Recording(model.model, decode, step, inputs._replace(kwargs=keywords), found)
        own = [made._position, *replay._tensors(made._keywords), *made.step.plan._step_tensors()]
        captures[-1].inputs -= {x.untyped_storage().data_ptr() for x in own}
        return decode(step, inputs.kwargs), "it is a test"

    with (
        emulating(),
        mock.patch.object(graphs, "record", keep),
        patch(model, SCOUTING),
        mock.patch.object(replay._Replay, "run", record_anew),
    ):
        generate(model, [prompt(125), prompt(60)], 10)
        stats = sfi_cuda.stats(model)
    assert stats.fast_steps > stats.slow_steps > 0
    assert len(captures) == 9
    for later in captures[1:]:
        assert later.signature == captures[0].signature
        assert later.inputs == captures[0].inputs


def test_cuda_graph_turns_off_only_the_graph(cuda):
    model = build().to(cuda.device)
    with patch(model, cuda_graph=False):
        generate(model, [prompt(10)], 9)
        assert sfi_cuda.stats(model).eager_steps == {"replay is turned off": 8}


@pytest.mark.parametrize("name", ["replay", "cuda_graph"])
def test_the_keyword_is_checked(name):
    with pytest.raises(TypeError, match=f"{name} is 'no', but must be True or False"):
        patch(build(), **{name: "no"})
