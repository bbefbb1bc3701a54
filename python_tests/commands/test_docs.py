"""The docs' commands and Python run here at a small size, and their links lead somewhere."""

import io
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sfi_cuda
from sfi_cuda._tools.cli import main
from sfi_cuda._tools.cli.parser import make_parser

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(?:<!-- (needs .*?) -->\n)?```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# These cannot run inside a test. The scripts among them must exist.
ELSEWHERE = {
    "python benchmarks/(outside|throughput)": "it needs a large model and data; test_outside.py",
    r"ncu |nsys |scripts/gpu|PYTHONPATH=\S+ python -m emulator": "it needs a GPU; scripts/gpu",
    r"vllm serve|vllm=": "it needs vLLM; scripts/test-vllm",
    r"sfi-cuda serve": "it runs until it is stopped; test_serve.py",
    r"ov=": "it needs OpenVINO",
    r"llama=|ik=|GGML_BACKEND_PATH|curl |cmake .*llama.cpp": "it needs llama.cpp",
    r"pip install": "scripts/check-install runs it",
    r"cmake |build/example": "python_tests/package runs it",
    r"(python )?scripts/": "it is a script of the checkout",
}
SMALL = {
    "generate": "--max-new-tokens 2",
    "chat": "--max-new-tokens 2",
    "compare": "--max-new-tokens 2",
    "eval": "--length 1500 --documents 1 --questions 1 --reasoning-tokens 0 --skip hard paper",
    "kernels": "--context 256 --batch 1 --rounds 1 --ops dense_decode",
    "linear": "--rounds 1",
    "layer": "--context 256 --steps 2 --budget 32 --set recent=16 --tokenizer MODEL",
    "request": "--prompt 40 --new-tokens 2 --rounds 1 --tokenizer MODEL",
    "decode": "--context 64 --batch 1 --steps 2 --tokenizer MODEL",
}


def blocks(language):
    for page in PAGES:
        for mark, kind, code in BLOCK.findall(page.read_text()):
            if kind == language:
                yield page.name, mark, code


COMMANDS = [x for *_, code in blocks("sh") for x in code.replace("\\\n", "").splitlines()]


@pytest.mark.parametrize("line", COMMANDS, ids=lambda line: line[:50])
def test_a_command(line, talker, document, tmp_path, monkeypatch):
    for script in re.findall(r"\b(?:scripts|benchmarks)/[\w.-]+", line):
        assert (ROOT / script).exists()
    if not re.match("sfi-cuda (?!serve)", line):
        pytest.skip(next(why for start, why in ELSEWHERE.items() if re.match(start, line)))
    words = [word for word in shlex.split(line, comments=True)[1:] if not word.startswith(">")]
    make_parser().parse_args(words)
    # The other engines are not installed here.
    words = [
        x for x, before in zip(words, ["", *words], strict=False) if "--engine" not in (x, before)
    ]
    words += SMALL[words[words[0] == "bench"]].split()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Who?\n"))
    Path("prompts.jsonl").write_text(next(blocks("json"))[2])
    Path("text").write_text(Path(document).read_text() * 9)
    stand_ins = {r"MODEL|[\w-]+/[\w.-]+": talker, r"TEXT|.*\.txt": "text", "DOCUMENT": document}
    assert not main(
        [next((y for p, y in stand_ins.items() if re.fullmatch(p, x)), x) for x in words]
    )


@pytest.mark.parametrize(("page", "mark", "code"), list(blocks("python")), ids=lambda x: x[:16])
def test_python(page, mark, code, talker, tmp_path, monkeypatch):
    if mark:
        pytest.skip(mark)
    monkeypatch.chdir(tmp_path)
    model, tok = (x.from_pretrained(talker) for x in (AutoModelForCausalLM, AutoTokenizer))
    sfi_cuda.patch(model)
    names = {
        "sfi_cuda": sfi_cuda,
        "model": model,
        "tok": tok,
        "inputs": tok("Hi.", return_tensors="pt"),
    }
    for name, heads in {"q": 16, "k": 8, "v": 8}.items():
        names[name], names[f"prompt_{name}"] = torch.randn(1, 2401, heads, 128).split([1, 2400], 1)
    names |= {"seq_lens": torch.tensor([2400]).int(), "block_table": torch.arange(19).int()[None]}
    names |= {x: torch.zeros(1).int() for x in ("fast_left", "ids")}
    names["boundaries"] = torch.zeros(1).bool()
    exec(code, names)
    assert page != "ops.md" or (names["plan"].fast.all() and names["out"].isfinite().all())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings
        ]
