"""llama.cpp's own tools, and the logits of whole models."""

import re
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from ggml import LLAMA_CPP, Path
from programs import PROGRAMS, counts_in, granite, run
from transformers import AutoModelForCausalLM, AutoTokenizer

import sfi_cuda

pytestmark = pytest.mark.programs
TEXT = topics["execmodel"] + topics["types"]  # from Python's manual, which changes little


@pytest.fixture(scope="module")
def logits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logits")
    includes = (f"-I{LLAMA_CPP}/source/{x}" for x in ("include", "ggml/include"))
    libraries = (f"-L{PROGRAMS}", f"-Wl,-rpath,{PROGRAMS}", "-lllama", "-lggml")
    run("c++", *includes, Path(__file__).with_name("logits.cpp"), *libraries, "-o", folder / "run")

    def logits(model, tokens, prompt, settings):
        np.array(tokens, np.int32).tofile(folder / "in")
        log = run(folder / "run", model, prompt, folder / "in", folder / "out", settings=settings)
        rows = np.fromfile(folder / "out", np.float32).reshape(len(tokens) - prompt + 1, -1)
        return torch.from_numpy(rows), log

    return logits


def kl(dense, other):
    p, q = dense.log_softmax(-1), other.log_softmax(-1)
    return (p.exp() * (p - q)).sum(-1).mean().item()


def test_its_own_comparison_of_back_ends():
    """Its masks hold random biases, so this covers only what is handed back to ggml."""
    log = run(PROGRAMS / "test-backend-ops", "-b", "SFI", "-o", "FLASH_ATTN_EXT", settings="")
    passed, claimed = map(int, re.search(r"(\d+)/(\d+) tests passed", log).groups())
    assert passed == claimed > 100


@pytest.mark.parametrize("architecture", ["gemma2", "gemma3", "gpt-oss", "deepseek2"])
def test_dense_mode_gives_the_stock_logits(logits, tmp_path, architecture):
    """These have sliding windows, with a softcap or sinks, or MLA."""
    run(PROGRAMS / "test-llama-archs", "-a", f"^{architecture}$", "-s", 1, "-o", tmp_path)
    model, tokens = next(tmp_path.glob("*.gguf")), [i * i % 101 for i in range(200)]
    (stock, _), (ours, log) = (logits(model, tokens, 120, x) for x in (None, "budget=none"))
    assert (ours - stock).norm() < 0.003 * stock.norm()
    assert counts_in(log)["dense"] >= 2 * 80


def test_dense_mode_is_within_rounding_of_stock(tmp_path):
    """The rounding is what llama.cpp's two kinds of attention differ by."""
    common = (PROGRAMS / "llama-perplexity", "-m", granite("BF16"), "-c", 512, "-b", 512)
    common += ("--kl-divergence-base", tmp_path / "base")
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    run(*common, "-fa", "on", "-f", tmp_path / "text", "--chunks", 1)
    logs = (
        run(*common, "--kl-divergence", "-fa", fa, settings=settings)
        for fa, settings in (("off", None), ("on", "budget=none"))
    )
    rounding, ours = (float(re.search(r"Mean +KLD: +(\S+)", log)[1]) for log in logs)
    print(f"KL from stock: {ours} with the back end, {rounding} with -fa off")
    assert ours < 1.5 * rounding


def test_sparse_steps_lose_about_as_much_as_under_patch(logits):
    name, prompt, settings = "ibm-granite/granite-4.0-350m", 1500, {"budget": 128, "recent": 32}
    tokens = AutoTokenizer.from_pretrained(name)(TEXT).input_ids[: prompt + 200]
    whole = granite("BF16")
    dense, _ = logits(whole, tokens, prompt, "budget=none")
    sparse, log = logits(whole, tokens, prompt, ",".join(f"{k}={v}" for k, v in settings.items()))
    assert counts_in(log)["fast"] > 40 * counts_in(log)["slow"]

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    patched = []
    for own in ({"budget": None}, settings, settings | {"min_fast_steps": 64}):
        sfi_cuda.patch(model, **own)
        with torch.no_grad():
            first = model(torch.tensor([tokens[:prompt]]), logits_to_keep=1)
            with sfi_cuda.decoding(model):
                rest = model(torch.tensor([tokens[prompt:]]), past_key_values=first.past_key_values)
        patched.append(torch.cat([first.logits[0], rest.logits[0]]).float())
    ours, sentences, period = kl(dense, sparse), *(kl(patched[0], x) for x in patched[1:])
    print(f"KL from dense: {ours}; under patch {sentences}, or {period} at a fixed period")
    assert 0 < ours < 1.5 * sentences
