"""What `sfi-cuda bench` reports, and what it refuses. No test here judges a speed."""

import json
import sys
from unittest import mock

import pytest
import torch
import transformers
from tiny import build
from tokenizers import Tokenizer, models, pre_tokenizers

import sfi_cuda
from sfi_cuda import _native
from sfi_cuda._tools import stock
from sfi_cuda._tools.bench import peers
from sfi_cuda._tools.bench.names import OPS
from sfi_cuda._tools.bench.prompt import Prompt
from sfi_cuda._tools.bench.static import time_backends
from sfi_cuda._tools.cli import main
from sfi_cuda._tools.driver import Driver, Models

SMALL = ["--device", "cpu", "--batch", "2", "--context", "512"]
SETTINGS = ["--set=budget=32", "--set=recent=16", "--set=min_fast_steps=2"]


def counted_linear():
    return mock.patch.object(_native.kernels, "_linear", wraps=_native.kernels._linear)


def bench(capsys, *arguments):
    assert main(["bench", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.fixture
def folder(tmp_path):
    build().save_pretrained(tmp_path)
    tokenizer = Tokenizer(models.WordLevel({"word": 0, ".": 1}, unk_token="word"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    (tmp_path / "text").write_text("a b c d e f g . " * 100)
    return tmp_path


def test_kernels_sweeps_every_op(capsys):
    shapes = ["smollm2-135m", "16,1,288,256"]
    options = ["--shape", *shapes, "--dtype", "float32", "--keep", 0.125, 0.5, "--rounds", 1]
    result = bench(capsys, "kernels", *SMALL, *options)
    assert "threads" in result["hardware"]
    assert result["commit"]
    rows = {(x["shape"], x["op"], x["kept"]): x for x in result["rows"]}
    assert {op.split(":")[0] for _, op, _ in rows} == set(sfi_cuda._native.OP_NAMES)
    dense, half = (
        rows[shapes[0], "dense_decode", None],
        rows[shapes[0], "sparse_decode:packed", 0.5],
    )
    assert dense["us"] * dense["gb_s"] * 1e3 == pytest.approx(2 * 512 * 2 * 3 * 64 * 4)
    assert half["us"] * half["gb_s"] == pytest.approx(dense["us"] * dense["gb_s"] / 2)
    assert rows[shapes[0], "topk_blocks", 0.5]["limit"] == "memory"
    assert "SDPA flash, folded" in dense["over_peers"]
    assert list(rows[shapes[1], "dense_decode", None]["over_peers"]) == ["torch.matmul"]


def test_a_peer_with_another_result_is_left_out(capsys, monkeypatch):
    monkeypatch.setattr(peers, "_sdpa", lambda backend, q, k, v: lambda: q)
    assert main(["bench", "kernels", *SMALL, "--ops=dense_decode", "--rounds=1"]) == 0
    table, errors = capsys.readouterr()
    assert "| dense_decode |" in table
    assert "SDPA" not in table
    assert "its result differs" in errors


@pytest.mark.parametrize("op", OPS)
def test_profile_records_one_op(capsys, op):
    assert main(["bench", "profile", op, *SMALL]) == 0
    (line,) = [x.split() for x in capsys.readouterr().out.splitlines() if "sfi_cuda::" in x]
    assert (line[0], line[-1]) == (f"sfi_cuda::{op.split(':')[0]}", "1")


def test_layer_follows_the_text(capsys, folder):
    options = ["--tokenizer", folder, "--text", folder / "text", "--steps", 16]
    options += ["--set", "recent=256"]  # The paper's mode takes it too.
    _, paper = bench(capsys, "layer", *SMALL, *SETTINGS, *options)["rows"]
    assert (paper["mode"], paper["slow"]) == ("paper", 1 / 8)
    assert paper["fewer_bytes"] == pytest.approx(504 / (504 / 8 + 292 * 7 / 8), rel=0.02)


@pytest.mark.parametrize("synthetic", [[], ["--synthetic"]])
def test_decode(capsys, folder, synthetic):
    options = ["--text", folder / "text", "--steps", 16, "--modes", "stock", "dense", "paper"]
    result = bench(capsys, "decode", folder, *SMALL, *SETTINGS, *options, *synthetic)
    assert result["cache"] == ("synthetic" if synthetic else "prefilled")
    stock, dense, paper = result["rows"]
    assert paper["over_stock"] == pytest.approx(stock["ms"] / paper["ms"])
    assert paper["over_dense"] == pytest.approx(min(stock["ms"], dense["ms"]) / paper["ms"])
    assert paper["slow"] == 1 / 8
    assert 0 < paper["controller"] < 1


def test_stock_is_the_faster_of_its_caches(capsys, folder):
    options = ["--text", folder / "text", "--steps", 8, "--modes", "stock", "static", "dense"]
    stock, dense, static = bench(capsys, "decode", folder, *SMALL, *options)["rows"]
    assert static["mode"] == "static"
    assert dense["over_stock"] == pytest.approx(min(stock["ms"], static["ms"]) / dense["ms"])


def test_the_paged_mode_keeps_torchs_linear_layers(capsys, folder):
    counts = []
    for mode in ("paged", "dense"):
        with counted_linear() as kernel:
            bench(capsys, "decode", folder, *SMALL, "--steps", 2, "--modes", mode, "--synthetic")
        counts.append(kernel.call_count)
    assert counts[0] == 3 * 15 < counts[1]  # Dense mode is probed, and reads the prompt.


@pytest.mark.parametrize(
    ("flags", "named"), [([], None), (["--int8-weights"], "int8"), (["--int8"], "int8-dynamic")]
)
def test_linear(capsys, folder, flags, named):
    with counted_linear() as kernel:
        options = ["--device=cpu", "--batch=3", "--rounds=1", *flags]
        result = bench(capsys, "linear", folder, *options)
    (row,), form = result["rows"], (torch.int8 if named else torch.float32, flags == ["--int8"])
    assert result.get("quantized") == named
    head = (torch.float32, False) if flags == ["--int8"] else form
    assert [(x.args[1].dtype, x.args[4]) for x in kernel.call_args_list] == (
        [form] * 14 + [head]
    ) * 2
    assert row["over_torch"] == pytest.approx(row["share"] / row["torch_share"])


def test_a_static_stepper_holds_the_prompt():
    stock = Driver(build(), None)
    prompt = Prompt(Models(stock.model, None), torch.arange(1, 41), 40, 5, synthetic=False)
    growing, static = prompt.fill(stock, 3).cache, prompt.fill_static(stock, 3).cache
    assert (static.get_seq_length(), static.layers[1].keys.shape[2]) == (40, 45)
    assert torch.equal(static.layers[1].keys[:, :, :40], growing.layers[1].keys)


def test_each_back_end_of_sdpa_is_compiled_anew(capsys):
    """The CPU has only flash. The others would seem to run if they reused its code."""
    prompt = Prompt(Models(build(), None), torch.arange(1, 41), 40, 5, synthetic=False)
    assert list(time_backends(prompt.fill_static(Driver(build(), None), 2))) == ["flash"]
    assert "cuDNN is left out" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["llama", "gemma2", "deepseek_v2"])
def test_a_synthetic_prompt_has_its_length(family):
    model = build(family)
    prompt = Prompt(Models(model, None), torch.arange(1, 17), 300, 0, synthetic=True)
    cache = prompt.fill(Driver(model, None), 3).cache
    assert [layer.get_seq_length() for layer in cache.layers] == [300, 300]
    assert len(cache.layers[1].keys) == 3


def engine(folder, body):
    """The value of --engine, for a program that has its `job` and then runs `body`."""
    (folder / "engine.py").write_text(
        "import json, sys\n"
        "job = json.loads(input())\n"
        "print(json.dumps({'dense': True}), flush=True)\n" + body
    )
    return f"x={sys.executable} {folder}/engine.py"


def test_another_engine_takes_turns(capsys, folder):
    other = engine(
        folder, "for line in sys.stdin: print(job['prompt'] * len(line.split()), flush=True)\n"
    )
    options = ["decode", folder, *SMALL, "--steps", 2, "--modes", "sfi", "--synthetic", "--engine"]
    ours, theirs = bench(capsys, *options, other)["rows"]
    assert theirs["ms"] == 490 * 2 * 1000
    assert ours["over_dense"] == pytest.approx(theirs["ms"] / ours["ms"])
    assert main(["bench", *map(str, options), "x=false"]) == 2
    assert "`false` ended with status 1" in capsys.readouterr().err


def test_requests_beside_stock_and_another_engine(capsys, folder):
    other = engine(
        folder,
        "assert job['bench'] == 'request'\n"
        "for new, *prompt in map(str.split, sys.stdin):\n"
        "    print(len(prompt) / 1e9, (len(prompt) + 2 * int(new)) / 1e9, flush=True)\n",
    )
    options = ["--text", folder / "text", "--prompt", 100, "--new-tokens", 5, "--rounds", 2]
    options += ["--engine", other, "--device=cpu"]
    stock, dense, sfi, theirs = bench(capsys, "request", folder, *options, *SETTINGS)["rows"]
    assert (theirs["first_s"], theirs["last_s"]) == (100e-9, 110e-9)
    assert theirs["step_ms"] == pytest.approx(10e-6 / 4)
    for row in (stock, dense, sfi):
        assert 0 < row["first_s"] < row["last_s"]
        assert row["follow_up_s"] > 0
        assert row["last_over_peer"] == pytest.approx(110e-9 / row["last_s"])


def test_a_batch_of_requests_and_its_memory(capsys, folder):
    other = engine(
        folder,
        "assert job['batch'] == 3\n"
        "for line in sys.stdin: print(len(line.split()) - 1, len(b'x' * 2**27), flush=True)\n",
    )
    options = ["--text", folder / "text", "--prompt", 100, "--batch", 3, "--new-tokens", 5]
    options += ["--engine", other, "--device=cpu"]
    with mock.patch.object(Driver, "generate", autospec=True, side_effect=Driver.generate) as run:
        ours, theirs = bench(capsys, "request", folder, *options, "--modes=dense")["rows"]
    assert [torch.tensor(x.args[1]).shape for x in run.call_args_list[-2:]] == [(3, 100), (3, 137)]
    assert (ours["batch"], theirs["first_s"], theirs["prompt_tokens_s"]) == (3, 300, 1)
    assert 128 < theirs["peak_mib"] < 160 < ours["peak_mib"]


@pytest.mark.parametrize("text", ["greedy", "unlikely", "repetitive"])
def test_an_engines_text_is_checked(capsys, folder, text):
    is_sensible = text == "greedy"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = torch.tensor([[0] * 7 + [1]])
    for _ in range(6):
        logits = model(ids).logits[:, -1:]
        ids = torch.cat([ids, logits.argmin(2) if text == "unlikely" else logits.argmax(2)], 1)
    answer = [int(ids[0, 8])] * 64 if text == "repetitive" else ids[0, 8:].tolist()
    other = engine(folder, f"for line in sys.stdin: print(1, 2, *{answer}, flush=True)\n")
    options = ["--text", folder / "text", "--prompt=8", "--new-tokens=6", "--modes", "--device=cpu"]
    options += ["--engine", other]
    assert main(["bench", "request", *map(str, [folder, *options])]) == (0 if is_sensible else 2)
    assert ("Likely tokens: 100%" if is_sensible else "is unlikely") in capsys.readouterr().err


@pytest.mark.parametrize("faster", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "command", ["request --prompt 8 --new-tokens 2", "decode --context 40 --steps 4"]
)
def test_stock_runs_in_its_fastest_dtype(capsys, folder, monkeypatch, command, faster):
    build().bfloat16().save_pretrained(folder)
    monkeypatch.setattr(stock, "_estimate", lambda *x: x[-1].dtype is not getattr(torch, faster))
    name, *options = command.split()
    rows = bench(capsys, name, folder, *options, "--device=cpu", "--modes", "stock", "sfi")["rows"]
    assert [row["dtype"] for row in rows[:2]] == [faster, "bfloat16"]


def test_memory_is_the_cache(capsys, folder):
    options = ["--device=cpu", "--batch=8", "--context=32768", "--modes=dense"]
    (row,) = bench(capsys, "memory", folder, *options)["rows"]
    assert 128 <= row["mib"] < 160  # 2 layers, 2 heads, K and V of 16 floats


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("kernels --shape llama", "--shape is 'llama'"),
        ("kernels --shape 8,0,64", "--shape is"),
        ("profile dense_decode --shape 8,2,24 --context 512", "multiple of 16"),
        ("profile dense_decode --context 1000000000 --batch 64", "cannot grow"),
        ("kernels --keep 2", "--keep is 2"),
        ("kernels --context 64", "must keep from 32"),
        ("kernels --batch 1 0", "--batch is 0"),
        ("decode {} --context 100", "--context is 100"),
        ("decode {} --engine x", "NAME=COMMAND"),
        ("decode {} --engine x=y", "needs --synthetic"),
        ("decode {0} --text {0}/text", "has 800 tokens"),
        ("request {} --prompt 400", "688 tokens, but the model's context is 512"),
        ("request {} --modes", "there must be an --engine"),
        ("request {} --new-tokens 1", "--new-tokens is 1"),
        ("request {} --modes static", "only for `bench decode`"),
        ("layer --set budget=None", "budget"),
    ],
)
def test_bad_input(capsys, folder, arguments, message):
    assert main(["bench", *arguments.format(folder).split()]) == 2
    assert message in capsys.readouterr().err
