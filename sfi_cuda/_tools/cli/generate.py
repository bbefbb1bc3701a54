"""`sfi-cuda generate`: answers a question about a document."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

import sfi_cuda
from sfi_cuda._core.defaults import dense_limit
from sfi_cuda._extras import require_transformers
from sfi_cuda._native import device as _device
from sfi_cuda._tools.cli import options
from sfi_cuda._tools.cli.document import read_document


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("generate", help="answer a question about a document")
    parser.set_defaults(run=run)
    options.add_model(parser)
    add = parser.add_argument
    add("document", help="a text file in UTF-8 or UTF-16, or - for standard input")
    add("question")
    add("--compare", action="store_true", help="also run the stock model, with dense attention")
    add("--max-new-tokens", type=int, default=128, metavar="N", help="default: %(default)s")
    for name, meaning in {"budget": "chosen", "recent": "last", "sink": "first"}.items():
        text = (
            f"{meaning} tokens that a fast step reads (default: {getattr(sfi_cuda.Config, name)})"
        )
        add(f"--{name}", type=int, metavar="N", help=text)


def run(args: argparse.Namespace) -> int:
    config = options.config(args, budget=args.budget, recent=args.recent, sink=args.sink)
    options.at_least(args, max_new_tokens=1)
    device, dtype = options.placement(args)
    document = read_document(args.document)
    require_transformers()
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, logging

    logging.disable_progress_bar()
    _note(f"Loading {args.model}")
    model_config = AutoConfig.from_pretrained(args.model).get_text_config()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = _prompt(tokenizer, document, args.question).to(device)
    length, context = ids.shape[1], getattr(model_config, "max_position_embeddings", None)
    if context is not None and length + args.max_new_tokens > context:
        raise ValueError(
            f"the document and the question have {length} tokens and the answer may have "
            f"{args.max_new_tokens} (--max-new-tokens), but the model's context is {context}"
        )
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)

    with sfi_cuda.patch(model, tokenizer, config):
        _note(f"\nSlow-Fast Inference, on {_device.describe(device)}")
        speed = _answer(model, tokenizer, ids, args.max_new_tokens)
        stats = sfi_cuda.stats(model)
    _note(
        f"{_rate(speed)}, read {stats.kv_read_fraction:.0%} of the KV cache "
        f"({stats.fast_steps} fast, {stats.slow_steps} slow, {stats.dense_steps} dense steps)"
    )
    if stats.dense_steps and not stats.fast_steps:
        _note(f"Up to {dense_limit(config)} tokens all steps are dense: --budget changes that.")
    if args.compare:
        _note("\nStock transformers, dense")
        stock = _answer(model, tokenizer, ids, args.max_new_tokens)
        _note(f"{_rate(stock)}, read 100% of the KV cache")
        if speed and stock:
            _note(f"\nSlow-Fast Inference decoded at {speed / stock:.2f}x the stock speed.")
    return 0


def _prompt(tokenizer: Any, document: str, question: str) -> Tensor:
    chat = tokenizer.chat_template is not None
    text = f"{document}\n\nQuestion: {question}"
    if chat:
        turn = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    else:
        text += "\nAnswer:"
    return torch.tensor([tokenizer.encode(text, add_special_tokens=not chat, verbose=False)])


def _answer(model: Any, tokenizer: Any, ids: Tensor, limit: int) -> float | None:
    """Streams the greedy answer, and returns the tokens/s of its decode steps."""
    from transformers import TextStreamer

    arrivals: list[float] = []

    class Streamer(TextStreamer):
        def put(self, value: Tensor) -> None:
            arrivals.append(time.perf_counter())
            super().put(value)

    with _prefill_progress(model, ids.shape[1]):
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=limit,
            do_sample=False,
            pad_token_id=tokenizer.eos_token_id,
            streamer=Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
        )
    steps = len(arrivals) - 2  # the prompt arrives first, then the token that prefill gave
    return steps / (arrivals[-1] - arrivals[1]) if steps else None


@contextmanager
def _prefill_progress(model: Any, tokens: int) -> Iterator[None]:
    from tqdm import tqdm
    from transformers.modeling_layers import GradientCheckpointingLayer

    layers = [m for m in model.get_decoder().modules() if isinstance(m, GradientCheckpointingLayer)]
    style = "{desc} {percentage:3.0f}% |{bar:20}| {elapsed}"
    bar = tqdm(total=len(layers), desc=f"Reading {tokens} tokens", bar_format=style)

    def advance(*_: object) -> None:
        bar.update()
        if bar.n == len(layers):
            finish()

    def finish() -> None:
        bar.close()
        for hook in hooks:
            hook.remove()

    hooks = [layer.register_forward_hook(advance) for layer in layers]
    try:
        yield
    finally:
        finish()


def _rate(speed: float | None) -> str:
    return "No decode step" if speed is None else f"{speed:.1f} tokens/s"


def _note(text: str) -> None:
    """Only answers go to standard output."""
    print(text, file=sys.stderr, flush=True)
