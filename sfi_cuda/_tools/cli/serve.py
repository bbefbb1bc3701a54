"""`sfi-cuda serve`: a patched model behind the OpenAI API."""

from __future__ import annotations

import argparse
import socket

from sfi_cuda._extras import require
from sfi_cuda._native import device as _device
from sfi_cuda._tools import loading
from sfi_cuda._tools.ask.template import Template
from sfi_cuda._tools.cli import options
from sfi_cuda._tools.terminal import note


def run(args: argparse.Namespace) -> int:
    config = options.config(args, budget=args.budget, recent=args.recent, sink=args.sink)
    options.at_least(args, prefix_cache=0, port=1)
    if args.port > 65535:
        raise ValueError(f"--port is {args.port}, but must be at most 65535")
    variables, device = options.template_variables(args), _device.choose(args.device)
    for module in ("fastapi", "llguidance", "uvicorn"):
        require(module, "serve")
    try:  # The server itself would find out only after loading the model.
        family = socket.AF_INET6 if ":" in args.host else socket.AF_INET
        socket.create_server((args.host, args.port), family=family).close()
    except OSError as error:
        raise OSError(f"cannot listen on {args.host}, port {args.port}: {error}") from error
    name, model_config = args.model, loading.model_config(args.model)
    template = Template(loading.tokenizer(name), None, model_config, variables)
    dtype = options.dtype(args, model_config, device)
    note(f"Loading {name}, for {_device.describe(device)}")
    models = loading.Source(name, name, dtype, device, quantized=args.quantized).load()
    import uvicorn

    from sfi_cuda._tools.serve.app import make_app
    from sfi_cuda._tools.serve.model import Model

    app = make_app(name, Model(models.stock, template, config, args.prefix_cache))
    uvicorn.run(app, host=args.host, port=args.port, timeout_graceful_shutdown=1)
    return 0
