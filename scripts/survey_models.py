"""Tries `patch` on a small random model of every causal-LM architecture in transformers.

Prints the table of docs/models.md. Exits with 1 if any architecture is wrong or crashes.
"""

from __future__ import annotations

import argparse
import contextlib
import re
import signal
import sys
import warnings
from collections import defaultdict
from typing import Any
from unittest import mock

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import sfi_cuda

# Whichever of these a config has are replaced.
SIZES = {
    128: "adapter_in_dim adapter_out_dim "
    "hidden_size hidden_size_global d_model n_embd embed_dim emb_dim word_embed_proj_dim",
    4: "num_attention_heads n_head n_heads decoder_attention_heads num_local_experts num_experts "
    "n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads linear_num_value_heads",
    2: "num_key_value_heads num_experts_per_tok num_experts_per_token "
    "moe_topk moe_k linear_num_key_heads",
    1: "n_group num_expert_group topk_group n_groups mamba_n_groups",
    0: "pad_token_id num_kv_shared_layers",
    16: "rotary_dim qk_rope_head_dim qk_nope_head_dim mamba_chunk_size chunk_size "
    "mamba_d_state state_size",
    32: "head_dim global_head_dim v_head_dim kv_lora_rank q_lora_rank sliding_window",
    64: "intermediate_size moe_intermediate_size ffn_dim decoder_ffn_dim shared_intermediate_size "
    "shared_expert_intermediate_size ffn_hidden_size expert_ffn_hidden_size mamba_d_head "
    "mamba_head_dim intermediate_size_mlp",
    256: "vocab_size vocab_size_per_layer_input mamba_d_ssm",
}
DEPTHS = (
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "decoder_layers",
    "encoder_layers",
)
# What the defaults of these leave unset, or cannot shrink to.
HYBRID = {"layer_types": ["mamba", "attention"] * 3}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 32, "budget": 16, "compress_ratio": 4}
EXTRA: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": HYBRID,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
    "dots1": {"n_shared_experts": 1},
    # Without a depth of its own, blt's config makes no cache.
    "blt": {"encoder_hash_byte_group_vocab": 256, "num_hidden_layers": 6},
    "dots3_note_vision_encoder": {"pyramid_num_routed": [-1] * 6},
    "dots3_note_audio_encoder": {"adapter_input_size": 128},
    "gemma3n_text": {"activation_sparsity_pattern": [0.0] * 6},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE, "sliding_attention": ROPE}},
    "qwen4_exp_text": {f"indexer_{name}": size for name, size in INDEXER.items()},
    "inkling2_loop_text": {"vocab_size": 256000},
    "inkling2_text": {"vocab_size": 256000},
    "kolibri1_1": {"index_num_heads": 2},
    "mamba2": {"num_heads": 8},
    "reformer": {"axial_pos_embds_dim": [64, 64], "axial_pos_embds": False},
    "zaya": {"num_experts_per_tok": 1},
    "xmod": {"default_language": "en_XX"},
}
PER_LAYER_INPUTS_OFF = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
NOT_TRIED = "Not tried: this script builds no small stock model that generates"


class Tokenizer:
    def get_vocab(self) -> dict[str, int]:
        return {str(i): i for i in range(100)}

    def decode(self, ids: list[int]) -> str:
        return "." if ids[0] % 10 == 5 else "a"


def shrunk(config: Any, depth: int | None) -> Any:
    fields = config.to_dict()
    small: dict[str, Any] = {n: size for size, names in SIZES.items() for n in names.split()}
    if "kv_lora_rank" in fields:
        small |= {"num_key_value_heads": 4, "head_dim": 16}
    small |= {"is_decoder": True, "initializer_range": 0.1} | dict.fromkeys(
        DEPTHS if depth else (), depth
    )
    changes = {name: value for name, value in small.items() if name in fields}
    if fields.get("sliding_window") is None:
        changes.pop("sliding_window", None)
    changes |= EXTRA.get(config.model_type, {})
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            changes[name] = shrunk(part, depth).to_dict()
    if config.model_type == "gemma4_assistant":
        changes["text_config"] |= PER_LAYER_INPUTS_OFF
    return type(config)(**changes)


def without_timm() -> Any:
    """Leaves out Gemma 3n's vision tower, which needs timm, and which text never reaches."""
    build = transformers.AutoModel.from_config

    def part(config: Any, **options: Any) -> Any:
        unused = config.model_type == "gemma3n_vision"
        return torch.nn.Identity() if unused else build(config, **options)

    return mock.patch.object(transformers.AutoModel, "from_config", part)


def default_config(name: str) -> Any:
    if name == "gemma4_assistant":
        return transformers.Gemma4AssistantConfig(text_config=PER_LAYER_INPUTS_OFF)
    if name.startswith("musicgen"):  # listed under the whole model's config, not the decoder's
        return getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[name]).config_class()
    return transformers.AutoConfig.for_model(name)


def generate(model: Any, ids: torch.Tensor) -> torch.Tensor:
    mask = torch.ones_like(ids)
    mask[1, :9] = 0
    options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    output = model.generate(ids, attention_mask=mask, max_new_tokens=8, do_sample=False, **options)
    return torch.stack(output.logits)


def small_model(name: str, ids: torch.Tensor) -> tuple[Any, torch.Tensor | None]:
    """Six layers reach the first full one in most patterns; some configs insist on all theirs."""
    model = None
    for depth in (6, None):
        try:
            config = shrunk(default_config(name), depth)
            if name == "dbrx":
                config.attn_config.update({"rope_theta": 1e4, "clip_qkv": 8.0})
            kind = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[name])
            build = (
                kind._from_config
                if name.startswith("musicgen")
                else transformers.AutoModelForCausalLM.from_config
            )
            with torch.device("meta"):
                if build(config).num_parameters() > 2e8:
                    continue
            model = build(config, attn_implementation="eager")
            stock = generate(model.float().eval(), ids)
            if stock.isfinite().all():
                return model, stock
        except Exception as error:
            print(f"  stock {name}: {error!r:.150}", file=sys.stderr)
    return model, None


def verdict(name: str) -> str:
    torch.manual_seed(0)
    ids = torch.randint(3, 100, (2, 60))
    model, stock = small_model(name, ids)
    if model is None:
        return NOT_TRIED
    try:
        sfi_cuda.patch(model, Tokenizer())
    except ValueError as error:
        if error.__cause__ is not None and not isinstance(error.__cause__, ValueError):
            return NOT_TRIED if stock is None else f"CRASH in patch: {error.__cause__!r}"
        cause = str(error).removeprefix("model cannot be patched: ")
        return "Refused: " + re.sub(r"^\w+[A-Z]\w+", "it", cause.split(": sfi_cuda supports")[0])
    if stock is None:
        return NOT_TRIED
    try:
        ours = generate(model, ids)
        sfi_cuda.patch(model, Tokenizer(), budget=16, recent=16)
        sparse = generate(model, ids)
    except Exception as error:
        return f"CRASH: {error!r}"
    if not (ours - stock).abs().max() <= 1e-3 * stock.std():
        return f"WRONG by {(ours - stock).abs().max() / stock.std():.2g} of the logits' deviation"
    return (
        "Works"
        if sfi_cuda.stats(model).fast_steps and sparse.isfinite().all()
        else "WRONG: no fast step"
    )


def give_up(*_: object) -> None:
    raise TimeoutError


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    signal.signal(signal.SIGALRM, give_up)
    groups = defaultdict(list)
    for name in parser.parse_args().names:
        signal.setitimer(signal.ITIMER_REAL, 60, 60)
        with without_timm(), contextlib.redirect_stdout(sys.stderr):  # some models print
            groups[result := verdict(name)].append(name)
        print(name, result, file=sys.stderr, flush=True)
    print(f"transformers {transformers.__version__}\n")
    print("| Result | Count | Architectures |\n|---|---|---|")
    for result, names in sorted(groups.items(), key=lambda item: (item[0] != "Works", item[0])):
        print(f"| {result} | {len(names)} | {', '.join(names)} |")
    return any(result.startswith(("WRONG", "CRASH")) for result in groups)


if __name__ == "__main__":
    sys.exit(main())
