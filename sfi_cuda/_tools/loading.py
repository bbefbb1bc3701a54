"""Loads a model's parts. What is wrong with a folder or a name becomes one plain error."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from sfi_cuda._extras import require, require_transformers
from sfi_cuda._tools import int8

if TYPE_CHECKING:
    from sfi_cuda._tools.driver import Models

_GGUF = "run it in llama.cpp with this library's back end, as docs/llama-cpp.md shows"


class Source(NamedTuple):
    """All that it takes to load a model, in this process or in another."""

    model: str
    tokenizer: str
    dtype: torch.dtype
    device: torch.device
    random_weights: bool = False
    quantized: str | None = None
    """It is "int8-dynamic" for weights and activations, or "int8" for the weights alone."""

    def load(self) -> Models:
        from sfi_cuda._tools.driver import Models

        own_tokenizer = tokenizer(self.tokenizer)
        self.check()
        model, is_dynamic = _weights(self), self.quantized == "int8-dynamic"
        if self.quantized:
            int8.quantize(model, is_dynamic)
        # Stock transformers is slow with torchao's int8 activations, so that is no fair baseline.
        baseline = (lambda: _weights(self).eval()) if is_dynamic else None
        return Models(model.to(self.device).eval(), own_tokenizer, baseline)

    def check(self) -> None:
        if not self.quantized:
            return
        int8.require_torchao()
        if self.quantized == "int8-dynamic" and self.device.type != "cpu":
            raise ValueError("--int8 has kernels only for the CPU: pass --device cpu")
        if getattr(model_config(self.model), "quantization_config", None):
            raise ValueError("this model is quantized already: leave out --int8")


def model_config(name: str) -> Any:
    with _loading("config", name) as transformers:
        name = _base_of(name)
        if Path(name).is_dir() and not Path(name, "config.json").is_file():
            raise ValueError("the folder has no config.json")
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def context_of(config: Any) -> int:
    """Some configs give the length from before their rotary embedding was stretched."""
    config = config.get_text_config()
    context: int = getattr(config, "max_position_embeddings", None) or 2**24
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("yarn", "linear", "dynamic"):
        return context
    trained = rope.get("original_max_position_embeddings") or context
    return max(context, int(trained * (rope.get("factor") or 1)))


def tokenizer(name: str) -> Any:
    with _loading("tokenizer", name) as transformers:
        if _lacks_tokenizer(name) and _lacks_tokenizer(name := _base_of(name)):
            raise ValueError("the folder has no tokenizer's files")
        loaded = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if loaded.chat_template is None:  # A vision-language model may keep it with its processor.
            processor = transformers.ProcessorMixin.get_processor_dict(name)
            loaded.chat_template = (processor[0] | processor[1]).get("chat_template")
        return loaded


def _weights(source: Source) -> Any:
    config = model_config(source.model)
    with _loading("weights", source.model) as transformers:
        kind = transformers.AutoModelForCausalLM
        if type(config) not in kind._model_mapping and config.get_text_config() is not config:
            kind = transformers.AutoModelForImageTextToText
        if source.random_weights:
            with source.device:
                return kind.from_config(config, dtype=source.dtype)
        loaded, facts = kind.from_pretrained(
            source.model, dtype=source.dtype, trust_remote_code=False, output_loading_info=True
        )
        if missing := sorted(facts["missing_keys"]):  # transformers would make them up.
            raise ValueError(f"{len(missing)} are missing, such as {missing[0]}")
        return loaded


def require_vocabulary(config: Any, ids: list[int]) -> None:
    size = getattr(config.get_text_config(), "vocab_size", None)
    if size is not None and (bad := [x for x in ids if not 0 <= x < size]):
        raise ValueError(f"the prompt has token {max(bad)}, but the model has only {size}")


def encode_start(tokenizer: Any, text: str, count: int) -> list[int]:
    """All of the text's tokens, or more than `count` of its first, in time that follows `count`."""
    size = 8 * count + 4096
    while len(ids := tokenizer.encode(text[:size], verbose=False)) <= count + 16 and size < len(
        text
    ):
        size *= 2
    return list(ids if size >= len(text) else ids[:-8])  # The cut may have split a word.


def encode_at_least(tokenizer: Any, text: str, count: int) -> torch.Tensor:
    """As `encode_start`, but a text with fewer tokens is refused."""
    if len(ids := encode_start(tokenizer, text, count)) < count:
        raise ValueError(f"the text has {len(ids)} tokens, but this needs {count}")
    return torch.tensor(ids)


def _lacks_tokenizer(name: str) -> bool:
    files = ("tokenizer*", "vocab*", "*.model", "tekken.json")
    return Path(name).is_dir() and not any(any(Path(name).glob(x)) for x in files)


def _base_of(name: str) -> str:
    """The model that a checkpoint of only a PEFT adapter belongs to. Any other is its own base."""
    from transformers.utils import find_adapter_config_file, has_file

    adapter = find_adapter_config_file(name)
    if adapter is None or has_file(name, "config.json"):
        return name
    require("peft", "peft")
    return str(json.loads(Path(adapter).read_bytes())["base_model_name_or_path"])


@contextmanager
def _loading(part: str, name: str) -> Iterator[Any]:
    require_transformers()
    import transformers
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, enable_progress_bars

    # transformers' switch also hides the hub's downloads, which can take minutes.
    shows_downloads = not are_progress_bars_disabled()
    transformers.logging.disable_progress_bar()
    if shows_downloads:
        enable_progress_bars()
    path = Path(name)
    has_only_gguf = (
        path.is_dir() and any(path.glob("*.gguf")) and not (path / "config.json").exists()
    )
    if has_only_gguf or path.suffix == ".gguf":
        raise ValueError(f"{name} is in GGUF: {_GGUF}")
    if path.is_file():
        raise ValueError(f"{name} is a file, but must be a model's folder or a name on the hub")
    if not path.is_dir() and (name.startswith(("/", ".", "~")) or name.count("/") > 1):
        raise ValueError(f"there is no folder {name}")
    try:
        yield transformers
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # Each file format and each download has errors of its own.
        where = name if path.is_dir() else f"{name}, which is not a local folder,"
        advice = f". If it is in GGUF, {_GGUF}" if "gguf" in path.name.lower() else ""
        raise ValueError(f"the {part} of {where} cannot be loaded: {error}{advice}") from error
