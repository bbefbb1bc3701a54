"""`torch.save` and `save_cache`: a loaded cache goes on as the saved one does."""

import copy
import hashlib
import io
import json
import os
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
from oracle import cache_name
from peft import LoraConfig, get_peft_model
from second_device import DEVICE, SecondDevice
from tiny import SCOUTING, build, feed, generate, patch, prompt
from tolerances import LOGITS_FP8, assert_logits
from torch.nn.utils import prune
from transformers import AutoModelForCausalLM, Cache, DynamicCache, StaticCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

import sfi_cuda
from sfi_cuda._tools.ask import prompt_cache
from sfi_cuda._tools.driver import Driver
from sfi_cuda.integrations.transformers.reuse import checkpoints, file, identity

HERE = Path(__file__).parent
FAMILIES = ["llama", "gemma3_text", "deepseek_v2", "granitemoehybrid with mamba", "falcon_h1"]
FAMILIES += ["gemma4_text that shares keys", "mimo_v2_flash"]


def pickled(model, cache, folder, reader=None):
    torch.save(cache, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_a_file(model, cache, folder, reader=None):
    sfi_cuda.save_cache(model, cache, folder / "cache")
    return sfi_cuda.load_cache(reader or model, str(folder / "cache"))


both_forms = pytest.mark.parametrize("reloaded", [pickled, through_a_file])


def started(family="llama", length=140, static=False, **settings):
    model = build(family)
    cache = (
        StaticCache(config=model.config, max_cache_len=300)
        if static
        else DynamicCache(config=model.config)
    )
    patch(model, SCOUTING, **settings)
    feed(model, cache, [prompt(length), prompt(length)])
    return model, cache


@both_forms
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("settings", [{}, {"cache_dtype": "fp8"}, {"static": True}], ids=str)
def test_at_any_point_of_a_generation(reloaded, family, settings, tmp_path):
    model, cache = started(family, **settings)
    loaded = cache
    for number, tokens in enumerate([prompt(3), [1], [2], [5], [3], prompt(120), [4]]):
        if number in (0, 1, 3, 6):
            loaded = reloaded(model, loaded, tmp_path)
        # Any difference in rounding could change which tokens a later step selects.
        assert torch.equal(feed(model, loaded, [tokens] * 2), feed(model, cache, [tokens] * 2))


@both_forms
def test_shared_pages_stay_shared_and_rows_keep_their_selections(reloaded, tmp_path):
    model, cache = started(length=300)
    cache.reorder_cache(torch.tensor([1, 0]))
    cache.batch_repeat_interleave(2)
    cache.reorder_cache(torch.tensor([3, 0, 0, 1]))
    loaded = reloaded(model, cache, tmp_path)
    assert (loaded.layers[0].kv.layers.table.unique() >= 0).sum() == 2 * 2 + 4
    rows = [[1], [2], [3], [4]]
    assert torch.equal(feed(model, loaded, rows), feed(model, cache, rows))
    assert sfi_cuda.stats(model).fast_steps == 4


@both_forms
def test_padded_rows_and_the_default_settings(reloaded, tmp_path):
    model, cache, prompts = build(), DynamicCache(), [prompt(300), prompt(7)]
    patch(model, None)
    tokens, _ = generate(model, prompts, 2, cache)
    loaded, prompts = (
        reloaded(model, cache, tmp_path),
        [a + b for a, b in zip(prompts, tokens, strict=True)],
    )
    assert loaded.layers[0].kv.config == cache.layers[0].kv.config
    assert torch.equal(
        generate(model, prompts, 3, loaded)[1], generate(model, prompts, 3, cache)[1]
    )


@both_forms
def test_from_the_cpu_to_cuda(reloaded, cuda, tmp_path, monkeypatch):
    monkeypatch.setattr("sfi_cuda.integrations.transformers.support.check_once", lambda *_: None)
    cpu, cache = started(length=60, scout=0)
    model = copy.deepcopy(cpu).to(cuda.device)
    with mock.patch("torch.load", partial(torch.load, map_location=cuda.device)):
        loaded = reloaded(cpu, cache, tmp_path, model)
    with torch.no_grad():
        logits = model(
            torch.ones(2, 1, dtype=torch.long, device=cuda.device), **{cache_name(): loaded}
        ).logits
    assert_logits(logits[:, -1].cpu(), feed(cpu, cache, [[1]] * 2))


def test_each_layer_is_loaded_onto_its_own_device(tmp_path):
    model, cache = started()
    sfi_cuda.save_cache(model, cache, tmp_path / "cache")
    expected = feed(model, cache, [[1]] * 2)
    with SecondDevice() as device:
        device.place(model.model.layers[1])
        with (
            mock.patch.object(identity, "require_match"),
            mock.patch.object(identity, "origin_of"),
            mock.patch.object(checkpoints, "devices_of", return_value={"1": DEVICE}),
        ):
            loaded = sfi_cuda.load_cache(model, tmp_path / "cache")
        assert loaded.layers[0].kv.layers.by_number[1].device == DEVICE
        assert_logits(feed(model, loaded, [[1]] * 2), expected)


@pytest.mark.parametrize("cache_dtype", [None, "fp8"])
def test_a_file_holds_nothing_of_cropped_tokens(cache_dtype, tmp_path):
    files = []
    for token in (1, 2):
        torch.manual_seed(0)
        model, cache = started(cache_dtype=cache_dtype)
        feed(model, cache, [[token] * 9] * 2)
        cache.crop(-9)
        sfi_cuda.save_cache(model, cache, tmp_path / "cache")
        files.append((tmp_path / "cache").read_bytes())
    assert files[0] == files[1]


def test_plain_pickle_takes_an_fp8_cache():
    model, cache = started(cache_dtype="fp8")
    loaded = pickle.loads(pickle.dumps(cache))
    assert torch.equal(feed(model, loaded, [[1], [2]]), feed(model, cache, [[1], [2]]))


@both_forms
@pytest.mark.parametrize("family", FAMILIES)
def test_a_loaded_cache_goes_back_to_where_the_prompt_differs(reloaded, family, tmp_path):
    model, text = build(family), prompt(150)
    edited = [*text[:140], *prompt(30)]
    expected = generate(model, [edited], 3)[1]
    patch(model, budget=None)
    loaded = reloaded(model, sfi_cuda.prefill(model, torch.tensor([text])), tmp_path)
    assert_logits(generate(model, [edited], 3, loaded)[1], expected)
    assert 134 <= sfi_cuda.stats(model).reused_tokens <= 141


@pytest.mark.parametrize(
    ("family", "first"),
    [("gemma3_text", DynamicLayer), ("llama", partial(DynamicSlidingWindowLayer, 24))],
)
def test_layers_of_other_kinds_than_the_config_implies(family, first, tmp_path):
    model, cache = build(family), DynamicCache()
    cache.layers[:] = first(), DynamicLayer()
    patch(model, budget=None)
    feed(model, cache, [prompt(20)])
    loaded = through_a_file(model, cache, tmp_path)
    assert list(map(type, loaded.layers)) == list(map(type, cache.layers))
    assert torch.equal(feed(model, loaded, [[1]]), feed(model, cache, [[1]]))


@pytest.mark.parametrize("settings", [{"budget": 40}, {"budget": None}, {"scout": 0, "sink": 9}])
def test_settings_of_the_selection_need_not_match(saved, settings):
    model, cache, path = saved
    patch(model, SCOUTING, **settings)
    loaded = sfi_cuda.load_cache(model, path)
    for token in (1, 2):
        assert_logits(feed(model, loaded, [[token]] * 2), feed(model, cache, [[token]] * 2))


def one_number(model):
    model.model.layers[1].mlp.up_proj.weight.data[17, 5] *= 1.001


def swapped_rows(model):
    weight = model.model.embed_tokens.weight.data
    weight[[8, 9]] = weight[[9, 8]]


EDITS = [
    one_number,
    swapped_rows,
    lambda model: prune.l1_unstructured(model.model.layers[0].self_attn.k_proj, "weight", 3),
    lambda model: model.model.rotary_emb.inv_freq.mul_(1.01),
]


@pytest.mark.parametrize("edit", EDITS)
def test_every_weight_counts(saved, edit):
    model, cache, path = saved
    edit(model)
    with pytest.raises(ValueError, match=r"another model: the (weights|buffer) model"):
        sfi_cuda.load_cache(model, path)
    for own in (cache, copy.deepcopy(cache), pickled(model, cache, None)):
        with pytest.raises(ValueError, match="filled with other weights"):
            sfi_cuda.save_cache(model, own, path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("edit", [torch.neg, torch.fliplr, torch.flipud, lambda x: x.roll(2, 1)])
def test_the_sums_that_stand_for_a_weight_on_a_gpu(dtype, edit):
    weight = torch.randn(8, 16).to(dtype)
    for part in ((slice(None), slice(1, None, 2)), (slice(2, 4), slice(None))):
        other = weight.clone()
        other[part] = edit(weight[part])
        assert not torch.equal(identity._sums(other), identity._sums(weight))


@pytest.mark.parametrize("is_edited", [False, True])
@pytest.mark.parametrize("form", ["offloaded", "compiled"])
def test_weights_are_checked_wherever_they_are(saved, tmp_path, form, is_edited):
    model, _, path = saved
    if is_edited:
        one_number(model)
    model.save_pretrained(tmp_path / "model")
    places = dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    options = {"device_map": places | {"model.layers": "disk"}, "offload_folder": tmp_path / "disk"}
    other = AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", **options if form == "offloaded" else {}
    )
    patch(other, SCOUTING)
    if form == "compiled":
        other.model.layers[1] = torch.compile(other.model.layers[1], backend="eager")
    if is_edited:
        with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj\.weight differ"):
            sfi_cuda.load_cache(other, path)
    else:
        assert sfi_cuda.load_cache(other, path).get_seq_length() == 140


def test_the_drafts_of_a_killed_save_go_with_the_next_but_not_those_of_a_running_one(saved):
    model, cache, path = saved
    code = "import sys, pathlib; from sfi_cuda._files import replacing\n"
    code += "with replacing(pathlib.Path(sys.argv[1])): print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, path], **pipes) as writer:
        writer.stdout.readline()
        sfi_cuda.save_cache(model, cache, path)
        assert len(os.listdir(path.parent)) == 2
        writer.kill()
        writer.wait()
    sfi_cuda.save_cache(model, cache, path)
    assert os.listdir(path.parent) == [path.name]


@pytest.fixture
def saved(tmp_path):
    model, cache = started()
    sfi_cuda.save_cache(model, cache, tmp_path / "cache")
    return model, cache, tmp_path / "cache"


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda m: build("qwen2"), {}, "another model: model_type was 'llama', and is now 'qwen2'"),
        (lambda m: build(num_hidden_layers=3), {}, "another model: num_hidden_layers was 2"),
        (lambda m: build(rope_theta=5e5), {}, "another model: rope_parameters.rope_theta was"),
        (lambda m: build(), {}, "another model: the weights"),
        (lambda m: m.bfloat16(), {}, "another model: dtype was 'float32'"),
        (lambda m: m, {"cache_dtype": "fp8"}, "other settings: cache_dtype was None"),
    ],
)
def test_a_wrong_model_or_setting_is_named(saved, change, settings, message):
    model = change(saved[0])
    patch(model, SCOUTING, **settings)
    with pytest.raises(ValueError, match=message):
        sfi_cuda.load_cache(model, saved[2])


def test_an_adapter_that_was_off_is_named(tmp_path):
    model = get_peft_model(
        build(), LoraConfig(target_modules=["k_proj"], init_lora_weights=False)
    ).eval()
    patch(model)
    with model.disable_adapter():
        feed(model, cache := DynamicCache(), [prompt(9)])
        sfi_cuda.save_cache(model, cache, tmp_path / "cache")
    with pytest.raises(ValueError, match="active adapters was"):
        sfi_cuda.load_cache(model, tmp_path / "cache")


@pytest.mark.parametrize("kept", [0, 5, 300, -1, -5000])
def test_a_truncated_file(saved, kept):
    model, _, path = saved
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match="truncated"):
        sfi_cuda.load_cache(model, path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda header, tensors: header.update(format=3),
            "format 3, but this release reads 1 to 2",
        ),
        (lambda header, tensors: header.pop("layers"), "damaged"),
        (lambda header, tensors: header["settings"].update(new=1), "damaged"),
        (lambda header, tensors: tensors.pop("1.v_cache"), "damaged"),
        (
            lambda header, tensors: tensors.update({"0.k_cache": tensors["0.k_cache"][:1]}),
            "0.k_cache",
        ),
        (lambda header, tensors: tensors["table"].fill_(10**9), "its table does not fit"),
    ],
)
def test_a_damaged_or_later_file(saved, damage, message):
    model, _, path = saved
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["sfi_cuda"])
    tensors = safetensors.torch.load(path.read_bytes())
    del header["checksum"]
    damage(header, tensors)
    safetensors.torch.save_file(tensors, path, {"sfi_cuda": json.dumps(header)})
    with pytest.raises(ValueError, match=message):
        sfi_cuda.load_cache(model, path)


def test_one_changed_byte(saved):
    model, _, path = saved
    data = bytearray(path.read_bytes())
    data[-3000] ^= 1
    path.write_bytes(data)
    with pytest.raises(ValueError, match="checksum is wrong"):
        sfi_cuda.load_cache(model, path)


def test_only_what_filled_a_cache_can_save_it(tmp_path):
    def tuned(alpha):
        config = LoraConfig(target_modules=["k_proj"], init_lora_weights=False, lora_alpha=alpha)
        torch.manual_seed(0)
        patch(model := get_peft_model(build(), config).eval())
        return model

    model, louder = tuned(8), tuned(64)
    feed(model, cache := DynamicCache(), [prompt(9)])
    with pytest.raises(ValueError, match="filled with other weights, settings or adapters"):
        sfi_cuda.save_cache(louder, cache, tmp_path / "cache")
    with model.disable_adapter(), pytest.raises(ValueError, match="or adapters"):
        sfi_cuda.save_cache(model, cache, tmp_path / "cache")
    sfi_cuda.save_cache(model, cache, tmp_path / "cache")
    with pytest.raises(ValueError, match="scaling was"):
        sfi_cuda.load_cache(louder, tmp_path / "cache")


def test_saving_keeps_a_link_and_makes_the_file_private(saved):
    model, cache, path = saved
    path.chmod(0o644)
    (link := path.with_name("link")).symlink_to(path)
    sfi_cuda.save_cache(model, cache, link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600


def test_other_files_and_other_caches(saved):
    model, cache, path = saved
    safetensors.torch.save_file({"weight": torch.ones(1)}, path)
    with pytest.raises(ValueError, match="no cache of sfi_cuda"):
        sfi_cuda.load_cache(model, path)
    torch.save(cache, path)
    with pytest.raises(ValueError, match="no saved cache"):
        sfi_cuda.load_cache(model, path)
    with pytest.raises(FileNotFoundError):
        sfi_cuda.load_cache(model, path.with_name("missing"))
    with pytest.raises(ValueError, match="the cache is empty"):
        sfi_cuda.save_cache(model, DynamicCache(), path)
    with pytest.raises(ValueError, match="model is not patched"):
        sfi_cuda.load_cache(build(), path)


def test_a_failed_write_leaves_the_old_file(saved):
    model, cache, path = saved
    old = path.read_bytes()

    def half(tensors, draft, metadata):
        draft.write_bytes(old[:100])
        raise KeyboardInterrupt

    with mock.patch.object(file, "save_file", half), pytest.raises(KeyboardInterrupt):
        sfi_cuda.save_cache(model, cache, path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (old, [path])


def format_1_model(family="llama"):
    """Its weights come from a formula, since no generator of random numbers is fixed for good."""
    shape = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = build(family, **shape)
    for _, weight in sorted(model.named_parameters()):
        steps = torch.arange(weight.numel()) + weight.numel()
        weight.data = ((steps * steps * 7919 % 1009 - 504) / 2048 + (weight.dim() == 1)).view_as(
            weight
        )
    patch(model, SCOUTING, cache_dtype="fp8")
    return model, [[7 * i % 120 + 6 for i in range(70)]]


@pytest.mark.parametrize("name", ["1.safetensors", "1.pt", "2.safetensors"])
def test_the_files_of_each_format_still_open(name):
    name = f"cache_format_{name}"
    model, text = format_1_model()
    if name.endswith(".pt"):
        cache = Cache(layers=torch.load(HERE / name, weights_only=False))
    else:
        cache = sfi_cuda.load_cache(model, HERE / name)
    feed(model, fresh := DynamicCache(), text)
    expected, actual = feed(model, fresh, [[1]]), feed(model, cache, [[1]])
    assert sfi_cuda.stats(model).fast_steps == 1
    assert (actual - expected).norm() < LOGITS_FP8 / 10 * expected.norm()


@pytest.mark.parametrize(
    "path",
    [
        *("_layer.Shared", "_layer.PagedLayer", "_hybrid.PagedHybridLayer"),
        *(f"_host_layers.{x}Layer" for x in ("Plain", "Window", "Linear", "LinearWindow")),
        *(f"_host_layers.Static{x}Layer" for x in ("Window", "LinearWindow")),
        *("cache.paged.CacheState", "cache.paged.PagedLayer", "cache.edits.new_cache"),
        "models.hybrid.PagedHybridLayer",
    ],
)
def test_the_paths_that_pickles_name_still_import(path):
    module, _, name = f"sfi_cuda.integrations.transformers.{path}".rpartition(".")
    assert callable(pickle.loads(f"c{module}\n{name}\n.".encode()))


def test_a_pickle_of_release_0_2_with_a_sliding_window():
    model, text = format_1_model("gemma3_text")
    cache = Cache(layers=torch.load(HERE / "cache_format_2.pt", weights_only=False))
    feed(model, fresh := DynamicCache(config=model.config), text)
    for own in (fresh, cache):
        feed(model, own, [[1]])
        own.batch_repeat_interleave(2)
    expected, actual = (feed(model, own, [[2], [3]]) for own in (fresh, cache))
    assert sfi_cuda.stats(model).fast_steps == 3
    assert (actual - expected).norm() < LOGITS_FP8 / 10 * expected.norm()


def test_a_plain_pass_hashes_no_weights(saved):
    model, _, path = saved
    with mock.patch.object(identity, "_mapped", wraps=identity._mapped) as hashed:
        feed(model, cache := DynamicCache(), [prompt(520)])
        generate(model, [prompt(520)], 1)
        assert not hashed.called
        sfi_cuda.save_cache(model, cache, path)
        assert hashed.called


def test_format_1_checks_the_samples_of_its_weights(tmp_path):
    with safetensors.safe_open(HERE / "cache_format_1.safetensors", "pt") as file:
        header = json.loads(file.metadata()["sfi_cuda"])
        tensors = {name: file.get_tensor(name) for name in header["tensors"]}
    name = "the digest of the weights model.layers.0.self_attn.k_proj.weight"
    header["model"][name] = "79ece9b9"  # as release 0.1.0 computes it
    safetensors.torch.save_file(tensors, tmp_path / "cache", {"sfi_cuda": json.dumps(header)})
    model, _ = format_1_model()
    assert sfi_cuda.load_cache(model, tmp_path / "cache").get_seq_length() == 70
    EDITS[2](model)
    with pytest.raises(ValueError, match=r"k_proj\.weight differ"):
        sfi_cuda.load_cache(model, tmp_path / "cache")


def test_a_prompt_cache_of_format_1_still_opens(tmp_path):
    """It knows its tokens only by their digest."""
    model, (ids,) = format_1_model()
    with safetensors.safe_open(HERE / "cache_format_1.safetensors", "pt") as file:
        header = json.loads(file.metadata()["sfi_cuda"])
        tensors = {name: file.get_tensor(name) for name in header["tensors"]}
    header["prompt"] = hashlib.sha256(repr(ids).encode()).hexdigest()
    safetensors.torch.save_file(
        tensors, path := tmp_path / "cache", {"sfi_cuda": json.dumps(header)}
    )
    stored, driver = path.read_bytes(), Driver(model, SCOUTING)
    prompt_cache.read_through(path, driver, ids, ids, prompt_cache.saved_date(path))
    assert (driver.cache.get_seq_length(), path.read_bytes()) == (70, stored)
    with pytest.raises(ValueError, match="another document"):
        prompt_cache.read_through(path, driver, ids[1:], ids, None)
