"""`--int8`, on small random models."""

import io
import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from huggingface_hub import snapshot_download
from torchao import quantization as torchao
from transformers import AutoModelForCausalLM

import sfi_cuda
from sfi_cuda._native import kernels
from sfi_cuda._tools import int8, loading
from sfi_cuda._tools.cli import main

KINDS = {
    "int8": torchao.Int8WeightOnlyConfig,
    "int8-dynamic": torchao.Int8DynamicActivationInt8WeightConfig,
}


def load(folder, kind):
    return loading.Source(folder, folder, torch.float32, torch.device("cpu"), quantized=kind).load()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_tied", [False, True])
def test_it_makes_what_torchao_makes(make_talker, monkeypatch, kind, is_tied):
    monkeypatch.setattr(int8, "_PIECE", 1000)
    folder, ids = make_talker("model", tie_word_embeddings=is_tied), torch.arange(40)[None]
    meant = AutoModelForCausalLM.from_pretrained(folder)
    torchao.quantize_(meant if kind == "int8" else meant.model, KINDS[kind]())
    assert torch.equal(load(folder, kind).stock(ids).logits, meant(ids).logits)


@pytest.mark.parametrize("command", ["generate", "compare", "chat"])
def test_a_command_multiplies_in_integers(talker, document, command, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Who?\n"))
    question = [] if command == "chat" else ["Who?"]
    with mock.patch.object(kernels, "_linear", wraps=kernels._linear) as kernel:
        assert main([command, talker, document, *question, "--max-new-tokens=3", "--int8"]) == 0
    assert {x.args[4] for x in kernel.call_args_list if len(x.args[1]) != 257} == {
        True
    }  # not the head


def test_a_prompt_cache_serves_only_its_own_kind_of_model(talker, document, tmp_path, capsys):
    command = ["generate", talker, document, "Who?", "--max-new-tokens=5", "--json"]
    command += ["--prompt-cache", str(path := tmp_path / "cache")]
    results = []
    for word in ("Saved", "Loaded"):
        assert main([*command, "--int8"]) == 0
        out, err = capsys.readouterr()
        results.append(json.loads(out))
        assert word in err
    assert results[0]["quantized"] == "int8-dynamic"
    assert results[0]["answers"][0]["text"] == results[1]["answers"][0]["text"]
    assert main(command) == 2
    with pytest.raises(ValueError, match="quantize activations was 14, and is now 0"):
        sfi_cuda.load_cache(load(talker, "int8").driver(sfi_cuda.Config()).model, path)


def test_eval_keeps_the_two_kinds_of_results_apart(talker, document, tmp_path, capsys):
    Path(document).write_text(Path(document).read_text() * 9)
    command = ["eval", talker, document, "--length=1500", "--questions=1", "--budget=64"]
    command += ["--reasoning-tokens=0", "--out", str(tmp_path / "out.json")]
    command += ["--skip", "hard", "paper", "window"]
    assert main([*command, "--int8"]) == 0
    assert main(command) == 2
    assert "whose quantized is 'int8-dynamic', not None" in capsys.readouterr().err


def test_it_names_the_missing_package(talker, document, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao.quantization", None)
    assert main(["generate", talker, document, "Who?", "--int8"]) == 2
    assert "pip install '.[int8]'" in capsys.readouterr().err


def test_a_quantized_checkpoint_is_refused(talker):
    config = json.loads((path := Path(talker, "config.json")).read_text())
    path.write_text(json.dumps(config | {"quantization_config": {"quant_method": "gptq"}}))
    with pytest.raises(ValueError, match="quantized already"):
        load(talker, "int8-dynamic")


def test_it_is_refused_on_a_gpu(talker):
    source = loading.Source(
        talker, talker, torch.float16, torch.device("cuda"), quantized="int8-dynamic"
    )
    with pytest.raises(ValueError, match="only for the CPU"):
        source.load()


def test_the_baseline_is_not_quantized(talker):
    stock = load(talker, "int8-dynamic").stock_driver(1, 1).model
    assert {type(x) for x in stock.parameters()} == {torch.nn.Parameter}


@pytest.mark.parametrize("family", ["deepseek_v3", "granitemoehybrid with mamba", "gemma3_text"])
def test_other_families_replay(make_talker, document, capsys, family):
    dense = {"first_k_dense_replace": 2} if family == "deepseek_v3" else {}
    command = ["generate", make_talker("model", family, **dense), document, "Who?", "--json"]
    assert main([*command, "--max-new-tokens=12", "--int8"]) == 0
    assert json.loads(capsys.readouterr().out)["answers"][0]["stats"]["replayed_steps"]


def test_it_says_when_most_weights_stay_as_they_are(make_talker, capsys):
    load(make_talker("model", "gpt2"), "int8-dynamic")
    assert "--int8 covers only" in capsys.readouterr().err


@pytest.mark.real_model
def test_loading_takes_little_more_than_the_int8_weights(tmp_path):
    """This model has 672 MiB in bf16. All but its embedding take 238 in int8.

    Libraries and temporaries add 80 to 120. Keeping the file's pages, or freed memory, adds 450.
    """
    files = snapshot_download(
        "ibm-granite/granite-4.0-350m", allow_patterns=["*.json", "*.safetensors"]
    )
    # Linux keeps the pages of a file that another test has mapped too, so this one takes a copy.
    folder = shutil.copytree(files, tmp_path / "model")
    program = """
import sys, torch, torchao.quantization, sfi_cuda._tools.driver
from transformers import GraniteMoeHybridForCausalLM
from sfi_cuda._tools import loading, memory
name, cpu = sys.argv[1], torch.device("cpu")
tokenizer, before = loading.tokenizer(name), memory.start_over(cpu)
loading.tokenizer = lambda _: tokenizer
loading.Source(name, name, torch.bfloat16, cpu, quantized="int8-dynamic").load()
print((memory.peak(cpu) - before) >> 20)
"""
    assert 238 < int(subprocess.check_output([sys.executable, "-c", program, folder])) < 450
