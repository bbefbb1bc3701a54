"""What a benchmark can be asked for. The command's help reads this, so it needs no torch."""

# Query heads, KV heads and channels, and for MLA the channels of a value.
SHAPES: dict[str, tuple[int, ...]] = {
    "llama-3-8b": (32, 8, 128),
    "llama-3-70b": (64, 8, 128),
    "qwen2.5-7b": (28, 4, 128),
    "gemma-2-9b": (16, 8, 256),
    "gpt-oss-20b": (64, 8, 64),
    "granite-4-350m": (16, 4, 64),
    "smollm2-135m": (9, 3, 64),
    "deepseek-v2-lite": (16, 1, 576, 512),
    "deepseek-v3": (128, 1, 576, 512),
}
WHOLE = ("dense_decode", "scored_decode", "sketch_tokens", "append_tokens", "schedule_step")
KEEPING = ("sparse_decode:packed", "sparse_decode:indices", "mixed_decode", "scout_tokens")
OPS = (*WHOLE, *KEEPING, "select_tokens", "topk_blocks", "pack_tokens", "layer_step")
STEPS = ("layer_step:fast", "layer_step:slow", "layer_step:dense")

MODES = ("stock", "dense", "sfi", "paper", "static", "paged")
SHAPE_HELP = f"Q,KV,DIM or for MLA Q,1,DIM,V_DIM, or one of: {', '.join(SHAPES)} "
