"""llama.cpp or ik_llama.cpp on the CPU, as an engine for `sfi-cuda bench request` and `decode`.

Runs llama_cpp_engine.cpp on a GGUF file, with the back end that GGML_BACKEND_PATH names, if any.
Needs the `gguf` package and a C++ compiler.

Without --gguf it writes a Llama or Granite model itself. Only the speed is then the model's: rotary
channels keep the order of transformers, and Granite's four scalars are left out.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import torch
from transformers import AutoModelForCausalLM, logging

_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


def write(model: Any, kind: Any, path: Path) -> None:
    c, writer = model.config, gguf.GGUFWriter(path, "llama")
    if c.model_type != "llama" and not hasattr(model.model.layers[0], "shared_mlp"):
        raise SystemExit(f"{c.model_type} is neither Llama nor Granite 4")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(c.vocab_size)
    writer.add_context_length(c.max_position_embeddings)
    writer.add_embedding_length(c.hidden_size)
    writer.add_feed_forward_length(c.intermediate_size)
    writer.add_block_count(c.num_hidden_layers)
    writer.add_head_count(c.num_attention_heads)
    writer.add_head_count_kv(c.num_key_value_heads)
    writer.add_layer_norm_rms_eps(c.rms_norm_eps)

    weights = {}
    for name, weight in model.named_parameters():  # a tied head is not among them
        name = name.replace("shared_mlp.output_linear", "mlp.down_proj")
        if "shared_mlp" in name:
            for part, half in zip(("gate", "up"), weight.chunk(2), strict=True):
                weights[name.replace("shared_mlp.input_linear", f"mlp.{part}_proj")] = half
        else:
            weights[name] = weight
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, c.num_hidden_layers)
    for name, weight in weights.items():
        own = kind if weight.dim() > 1 else gguf.GGMLQuantizationType.F32
        data = gguf.quantize(weight.detach().float().numpy(), own)
        writer.add_tensor(names.get_name(name, [".weight"]), data, raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="where include/llama.h and lib/libllama.so are")
    parser.add_argument("--ik", action="store_true", help="it is ik_llama.cpp")
    parser.add_argument("--flash", action="store_true", help="use its flash attention")
    parser.add_argument("--gguf", type=Path, help="the model, from llama.cpp's own converter")
    parser.add_argument("--weights", choices=["F16", "Q8_0"], help="default: the benchmark's dtype")
    parser.add_argument("--cache", choices=_TYPES.values(), help="default: the benchmark's dtype")
    args, job = parser.parse_args(), json.loads(input())
    if job["device"] != "cpu":
        parser.error("this engine runs on the CPU")
    logging.disable_progress_bar()
    lib, types = args.prefix / "lib", gguf.GGMLQuantizationType
    kind, cache = (types[name or _TYPES[job["dtype"]]] for name in (args.weights, args.cache))
    with tempfile.TemporaryDirectory() as folder:
        program, weights = Path(folder, "engine"), args.gguf or Path(folder, "model.gguf")
        source = Path(__file__).with_suffix(".cpp")
        # Unlike the newer RUNPATH, an RPATH also serves the libraries that libllama itself needs.
        flags = [f"-I{args.prefix}/include", f"-L{lib}", f"-Wl,--disable-new-dtags,-rpath,{lib}"]
        libraries = ["-lllama", "-lggml", "-Wl,--allow-shlib-undefined"]
        libraries.append("-DSFI_IK" if args.ik else "-lggml-base")
        subprocess.run(["c++", "-O2", "-w", source, "-o", program, *flags, *libraries], check=True)
        if not args.gguf:
            model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
            write(model, kind, weights)
            del model
        sizes = (job[x] for x in ("prompt", "context", "batch", "threads"))
        numbers = (cache, args.flash, *sizes, job.get("bench") == "request")
        sys.exit(subprocess.run([program, weights, *(str(int(x)) for x in numbers)]).returncode)


if __name__ == "__main__":
    main()
