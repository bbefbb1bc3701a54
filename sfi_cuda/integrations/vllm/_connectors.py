"""KV connectors. Our pages hold all that they need, so a connector must only keep them whole."""

from __future__ import annotations

from importlib.metadata import version
from typing import Any

import vllm

from sfi_cuda.config import Config
from sfi_cuda.integrations.vllm._versions import release

_OFFLOADING, _NIXL = "OffloadingConnector", ("NixlConnector", "NixlPullConnector")


def refused_uses(vllm_config: Any) -> dict[str, object]:
    """Each with whether the engine has it."""
    transfer = vllm_config.kv_transfer_config
    if transfer is None or transfer.kv_connector is None:
        return {}
    if release() < (0, 36):
        return {f"KV connectors on vLLM {vllm.__version__}": True}
    name, extra = transfer.kv_connector, transfer.kv_connector_extra_config
    spec, is_nixl = extra.get("spec_name", "CPUOffloadingSpec"), name in _NIXL
    return {
        f"the KV connector {name}: use {_OFFLOADING} or {_NIXL[0]}, which move whole blocks": (
            name not in (_OFFLOADING, *_NIXL) or transfer.kv_connector_module_path
        ),
        # Files outlive the engine, and their names do not tell our layout from another.
        f"offloading with {spec}": spec != "CPUOffloadingSpec",
        "canonical_layout": extra.get("canonical_layout"),
        "NIXL's push mode": extra.get("transfer_mode", "pull") != "pull",
        "NIXL with a kv_buffer_device other than the model's": is_nixl
        and transfer.kv_buffer_device != vllm_config.device_config.device_type,
        "enable_permute_local_kv": transfer.enable_permute_local_kv,
        "NIXL without enforce_handshake_compat": not extra.get("enforce_handshake_compat", True),
    }


def declare_layout(vllm_config: Any, config: Config) -> None:
    """Makes NIXL's handshake refuse a peer whose pages differ. Its error shows both layouts."""
    transfer, cache = vllm_config.kv_transfer_config, vllm_config.cache_config
    if transfer is None or transfer.kv_connector not in _NIXL:
        return
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    layout = {
        "version": version("sfi_cuda"),
        "key_norms": config.budget is not None,
        "sketch": config.scouted > 0,
        "fine_sketch": config.scouted > 0 and config.fine_sketch,
        "cache_dtype": config.cache_dtype,
        "skip_layers": sorted(cache.kv_cache_dtype_skip_layers),
        "block_size": cache.block_size,
        "tensor_parallel_size": vllm_config.parallel_config.tensor_parallel_size,
    }
    connector = get_kv_transfer_group()
    own = connector.connector_worker
    own.compat_hash = f"{own.compat_hash.split()[0]} sfi_cuda {layout}"
    connector.get_handshake_metadata().compatibility_hash = own.compat_hash
