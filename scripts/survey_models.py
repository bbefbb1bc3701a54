"""Tries `patch` on a small random model of every causal-LM architecture in transformers.

Each keeps its head sizes, its kinds of layers, its windows and its sharing of keys. Only the depth,
the width and the vocabulary shrink. An attention scale of 1 becomes the usual one, since with
random weights it amplifies rounding. Prints the table of docs/models.md.
Exits with 1 if any architecture is wrong or crashes.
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

WIDTHS = ["hidden_size", "d_model", "n_embd", "embed_dim", "emb_dim", "hidden_size_global"]
WIDTHS += ["word_embed_proj_dim", "adapter_in_dim", "adapter_out_dim"]
HEADS = ("num_attention_heads", "n_head", "n_heads", "decoder_attention_heads")
# Whichever of these a config has are replaced.
SIZES = {
    4: " ".join(HEADS) + " num_local_experts num_experts "
    "n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads linear_num_value_heads",
    2: "num_key_value_heads num_experts_per_tok num_experts_per_token "
    "moe_topk moe_k linear_num_key_heads",
    1: "n_group num_expert_group topk_group n_groups mamba_n_groups",
    0: "pad_token_id",
    16: "mamba_chunk_size chunk_size mamba_d_state state_size",
    64: "intermediate_size moe_intermediate_size ffn_dim decoder_ffn_dim shared_intermediate_size "
    "shared_expert_intermediate_size ffn_hidden_size expert_ffn_hidden_size q_lora_rank "
    "intermediate_size_mlp",
    256: "vocab_size vocab_size_per_layer_input",
}
# The small model must have these as the real one does.
KEPT = ("global_head_dim", "v_head_dim", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim")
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
INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 256, "budget": 16, "compress_ratio": 4}
EXTRA: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": HYBRID,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "gemma3n_text": {"num_hidden_layers": 10, "num_kv_shared_layers": 5},
    **{name: {"head_dim": 128} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    # The released config selects blocks in all but its first three layers.
    "minimax_m3_vl_text": {"layer_types": ["full_attention"] * 3 + ["indexed_attention"] * 3},
    "minicpm3": {"v_head_dim": 64},
    "nemotron": {"num_key_value_heads": 2},
    "zamba": {"num_hidden_layers": 12},
    # Without a depth of its own, blt's config makes no cache.
    "blt": {"encoder_hash_byte_group_vocab": 256, "num_hidden_layers": 6},
    "dots3_note_vision_encoder": {"pyramid_num_routed": [-1] * 6},
    "dots3_note_audio_encoder": {"adapter_input_size": 256},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE, "sliding_attention": ROPE}},
    "qwen4_exp_text": {f"indexer_{name}": size for name, size in INDEXER.items()},
    "inkling2_loop_text": {"vocab_size": 256000},
    "inkling2_text": {"vocab_size": 256000},
    "kolibri1_1": {"index_num_heads": 2},
    "mamba2": {"num_heads": 8},
    "reformer": {"axial_pos_embds_dim": [128, 128], "axial_pos_embds": False},
    "zaya": {"num_experts_per_tok": 1},
    "xmod": {"default_language": "en_XX"},
}
# Where released checkpoints differ from the default config in what matters here.
VARIANTS: dict[str, dict[str, Any]] = {
    "gemma4_text with shared keys": {"num_hidden_layers": 12, "num_kv_shared_layers": 6},
    "mistral without a window": {"sliding_window": None},
}
# The first pattern that a refusal matches gives its reason.
REASONS = {
    "sparse attention of its own": "It has a sparse attention of its own",
    "has no attention": "It has no attention",
    "no full-attention layer": "All its attention has a sliding window",
    "ALiBi": "It adds a bias to its logits",
    "uses (position_)?bias|uses rel": "It adds a bias to its logits",
    "mask of its own|mask by itself": "It has a mask of its own, or applies its mask by itself",
    "attention code of its own": "It does not use transformers' attention interface",
    "something other than|does not call its attention": "It attends to keys that it does not cache",
    "cross-attention|EncoderDecoderCache": "It has cross-attention",
    "cache of its own": "It has a cache of its own",
    "single vocabulary|no text decoder|shared_kv_states": "It is not a standalone text decoder",
}
PER_LAYER_INPUTS_OFF = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
NOT_TRIED = "Not tried: no small stock model generates"


class Tokenizer:
    def get_vocab(self) -> dict[str, int]:
        return {str(i): i for i in range(100)}

    def decode(self, ids: list[int]) -> str:
        return "." if ids[0] % 10 == 5 else "a"


def first_of(fields: dict[str, Any], names: Any) -> Any:
    return next((fields[name] for name in names if isinstance(fields.get(name), int)), None)


def head_size(fields: dict[str, Any]) -> int:
    width, heads = first_of(fields, WIDTHS), first_of(fields, HEADS)
    return int(fields.get("head_dim") or (width // heads if width and heads else 32))


def features(config: Any) -> tuple[object, ...]:
    fields = config.get_text_config().to_dict()
    kinds = set(fields.get("layer_types") or fields.get("layers_block_type") or ())
    shares = bool(fields.get("num_kv_shared_layers"))
    return head_size(fields), *map(fields.get, (*KEPT, "sliding_window")), kinds, shares


def shrunk(config: Any, depth: int | None, variant: dict[str, Any]) -> Any:
    fields = config.to_dict()
    width = 4 * head_size(fields)
    small: dict[str, Any] = {n: size for size, names in SIZES.items() for n in names.split()}
    small |= dict.fromkeys(WIDTHS, width) | {"mamba_d_ssm": 2 * width}
    small |= dict.fromkeys(("mamba_d_head", "mamba_head_dim"), width // 2)
    if "kv_lora_rank" in fields or fields.get("num_key_value_heads") == first_of(fields, HEADS):
        small["num_key_value_heads"] = 4
    small |= {"is_decoder": True, "initializer_range": width**-0.5}
    small |= dict.fromkeys(DEPTHS if depth else (), depth)
    # A size that is unset turns its feature off.
    changes = {name: value for name, value in small.items() if fields.get(name) is not None}
    changes |= {name: small[name] for name in ("pad_token_id", "mamba_d_ssm") if name in fields}
    changes |= EXTRA.get(config.model_type, {}) | variant
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            changes[name] = shrunk(part, depth, {}).to_dict()
    for part in (changes[name] for name in config.sub_configs if name in changes):
        if "adapter_out_dim" in part:
            part["adapter_out_dim"] = changes["text_config"]["hidden_size"]
        if "hidden_size_global" in part:
            part["hidden_size_global"] = changes["global_config"]["hidden_size"]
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


def default_config(name: str, variant: dict[str, Any]) -> Any:
    if name == "gemma4_assistant":
        return transformers.Gemma4AssistantConfig(text_config=PER_LAYER_INPUTS_OFF)
    if name.startswith("musicgen"):  # listed under the whole model's config, not the decoder's
        return getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[name]).config_class()
    pattern = EXTRA.get(name, {}).get("layer_types")  # The default has no attention at all.
    unset = {"layer_types": pattern, "num_hidden_layers": len(pattern)} if pattern else {}
    return transformers.AutoConfig.for_model(name, **unset, **variant)


def generate(model: Any, ids: torch.Tensor, count: int = 8) -> torch.Tensor:
    mask = torch.ones_like(ids)
    mask[1, :9] = 0
    options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    output = model.generate(
        ids, attention_mask=mask, max_new_tokens=count, do_sample=False, **options
    )
    return torch.stack(output.logits)


def small_model(name: str, ids: torch.Tensor) -> tuple[Any, torch.Tensor | None]:
    """Six layers hold every kind in most patterns. The others keep all their layers."""
    model, variant, name = None, VARIANTS.get(name, {}), name.split()[0]
    for depth in (6, None):
        try:
            real = default_config(name, variant)
            config = shrunk(real, depth, variant)
            if features(config) != features(real):
                raise ValueError(f"it has {features(config)} in place of {features(real)}")
            if name == "dbrx":
                config.attn_config.update({"rope_theta": 1e4, "clip_qkv": 8.0})
            kind = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[name])
            build = (
                kind._from_config
                if name.startswith("musicgen")
                else transformers.AutoModelForCausalLM.from_config
            )
            with torch.device("meta"):
                if build(config).num_parameters() > 4e8:
                    continue
            model = build(config, attn_implementation="eager")
            for module in model.modules():
                # Trained weights make up for a scale of 1. With random ones it amplifies rounding.
                if getattr(module, "scaling", None) == 1 and hasattr(module, "head_dim"):
                    module.scaling = module.head_dim**-0.5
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
        reasons = (text for pattern, text in REASONS.items() if re.search(pattern, str(error)))
        return next((f"Refused. {text}" for text in reasons), f"UNEXPLAINED: {error}")
    if stock is None:
        return NOT_TRIED
    try:
        ours = generate(model, ids)
        # A sliding window replays once it is full.
        text = model.config.get_text_config()
        context = getattr(text, "max_position_embeddings", 0)
        for size in ("sliding_window", "attention_chunk_size"):
            if 0 < (getattr(text, size, None) or 0) < context:
                setattr(text, size, 48)
        sfi_cuda.patch(model, Tokenizer(), budget=16, recent=16, replay=False)
        eager = generate(model, ids, 11)
        sfi_cuda.patch(model, Tokenizer(), budget=16, recent=16)
        replayed, stats = generate(model, ids, 11), sfi_cuda.stats(model)
    except Exception as error:
        return f"CRASH: {error!r}"
    for got, expected in (ours, stock), (replayed, eager):
        if not (error_size := (got - expected).abs().max() / expected.std()) <= 1e-3:
            return f"WRONG by {error_size:.2g} of the logits' deviation"
    if not stats.fast_steps:
        return "WRONG: no fast step"
    reason = list(stats.eager_steps)[-1]
    return "Works, and replays" if stats.replayed_steps else f"Works, without replay: {reason}"


def give_up(*_: object) -> None:
    raise TimeoutError


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=sorted([*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *VARIANTS])
    )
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
    for result, names in sorted(groups.items(), key=lambda item: (item[0][:5] != "Works", item[0])):
        print(f"| {result} | {len(names)} | {', '.join(names)} |")
    return any(result.startswith(("WRONG", "CRASH", "UNEXPLAINED")) for result in groups)


if __name__ == "__main__":
    sys.exit(main())
