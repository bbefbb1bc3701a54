"""`transformers serve`, an OpenAI-compatible server, with each model patched as it loads.

usage: python examples/serve.py MODEL [the options of transformers serve]
"""

import sys
from typing import Any

from transformers import PreTrainedModel
from transformers.cli.transformers import main

import sfi_cuda

load = PreTrainedModel.from_pretrained.__func__


def load_and_patch(kind: type, *args: Any, **kwargs: Any) -> Any:
    model = load(kind, *args, **kwargs)
    sfi_cuda.patch(model)
    print(f"sfi_cuda has patched {model.name_or_path}", flush=True)
    return model


# The server loads its models in a process of its own, which imports this file again.
PreTrainedModel.from_pretrained = classmethod(load_and_patch)

if __name__ == "__main__":
    sys.argv.insert(1, "serve")
    main()
