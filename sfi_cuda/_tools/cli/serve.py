"""`sfi-cuda serve`: `transformers serve`, with its model patched."""

from __future__ import annotations

import argparse
import json
import socket

from sfi_cuda._extras import require
from sfi_cuda._native import device as _device
from sfi_cuda._tools import loading
from sfi_cuda._tools.cli import options


def run(args: argparse.Namespace) -> int:
    config = options.config(args, budget=args.budget, recent=args.recent, sink=args.sink)
    options.at_least(args, prefix_cache=0, port=1)
    if args.port > 65535:
        raise ValueError(f"--port is {args.port}, but must be at most 65535")
    variables, device = options.template_variables(args), _device.choose(args.device)
    dtype = options.dtype(args, loading.model_config(args.model), device)
    loading.Source(args.model, args.model, dtype, device, quantized=args.quantized).check()
    for module in ("accelerate", "fastapi", "openai", "uvicorn"):
        require(module, "serve")
    try:  # The server itself would find out only after loading the model.
        family = socket.AF_INET6 if ":" in args.host else socket.AF_INET
        socket.create_server((args.host, args.port), family=family).close()
    except OSError as error:
        raise OSError(f"cannot listen on {args.host}, port {args.port}: {error}") from error
    from transformers.cli.serve import Serve
    from transformers.cli.serving import model_manager

    from sfi_cuda._tools.served import STOCK_LOADER, PatchingLoader

    PatchingLoader.settings = {"config": config, "prefix_cache": args.prefix_cache}
    PatchingLoader.is_int8 = bool(args.quantized)
    setattr(model_manager, STOCK_LOADER.__name__, PatchingLoader)
    try:
        Serve(
            args.model,
            device=str(device),
            dtype=loading.name_of(dtype),
            chat_template_kwargs=json.dumps(variables),
            host=args.host,
            port=args.port,
        )
    except RuntimeError as error:  # What went wrong in the model's process comes as text.
        raise OSError(str(error)) from error
    return 0
