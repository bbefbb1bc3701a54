"""Decodes with quantized weights. The cache and its kernels do not depend on them.

usage: python examples/quantized.py MODEL torchao | bitsandbytes | FILE.gguf
"""

import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import sfi_cuda


def load(name: str, kind: str) -> Any:
    if kind == "torchao":
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        quantize_(model, Int8WeightOnlyConfig())
        return model
    if kind == "bitsandbytes":
        four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        return AutoModelForCausalLM.from_pretrained(name, quantization_config=four_bits)
    print(
        "transformers expands GGUF to full size. docs/llama-cpp.md keeps it small.", file=sys.stderr
    )
    try:
        return AutoModelForCausalLM.from_pretrained(name, gguf_file=kind)
    except ValueError as error:  # It knows only some architectures.
        sys.exit(f"{error}\nRun this file in llama.cpp, as docs/llama-cpp.md shows.")


if __name__ == "__main__":
    model, tokenizer = load(*sys.argv[1:]), AutoTokenizer.from_pretrained(sys.argv[1])
    sfi_cuda.patch(model, tokenizer, budget=64, recent=32)  # small, so that this prompt selects
    inputs = tokenizer("One, two, three, four. " * 30, return_tensors="pt").to(model.device)
    output = model.generate(**inputs, max_new_tokens=8, min_new_tokens=8, do_sample=False)
    print(tokenizer.decode(output[0, -8:]), sfi_cuda.stats(model), sep="\n")
