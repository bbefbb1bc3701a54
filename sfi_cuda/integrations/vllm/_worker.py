"""What we add to vLLM's worker: our layers, their memory, and a plan for each step."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import get_pp_group, get_tp_group
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.utils.import_utils import resolve_obj_by_qualname

from sfi_cuda._core.boundaries import boundary_table
from sfi_cuda._core.layout import padded
from sfi_cuda._native import device as _device
from sfi_cuda._selftest.check import check_once
from sfi_cuda._serving.requests import Requests
from sfi_cuda._serving.sizes import LayerShape, Sizes
from sfi_cuda.integrations.vllm._connectors import declare_layout
from sfi_cuda.integrations.vllm._layers import choosing_backends, our_layers, shape_of
from sfi_cuda.integrations.vllm._planner import Planner
from sfi_cuda.integrations.vllm._report import Report, logger
from sfi_cuda.integrations.vllm._support import check, config_of, refuse, slots_of
from sfi_cuda.integrations.vllm._versions import find_hooks

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker as _Stock
else:
    _Stock = object

_NO_BOUNDARIES = torch.zeros(1, dtype=torch.bool, device="cpu")


@cache
def __getattr__(name: str) -> type:
    """`a/b/Worker` is the class `a.b.Worker` with our methods. It may be the user's own."""
    if "/" not in name:
        raise AttributeError(name)
    stock = resolve_obj_by_qualname(name.replace("/", "."))
    return type(stock.__name__, (SfiWorker, stock), {})


class SfiWorker(_Stock):
    def init_device(self) -> None:
        check(self.vllm_config)  # Another machine may have another vLLM.
        super().init_device()
        self._sfi_config, self._hooks = config_of(self.vllm_config), find_hooks()
        self._planner = Planner()
        self._hooks.attach(self, self._planner)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        with choosing_backends(self._hooks):
            super().load_model(*args, **kwargs)
        layers, stages = our_layers(self.vllm_config), get_pp_group()
        self._first_stage = _least(stages.rank_in_group if layers else stages.world_size)
        if self._first_stage == stages.world_size:
            refuse("a model with no full-attention layer")
        shapes = tuple(self._adopt(layer, name, list(layers)) for name, layer in layers.items())
        scheduler, context = self.scheduler_config, self.model_config.max_model_len
        limits = (scheduler.max_num_seqs, context, scheduler.max_num_batched_tokens)
        self._sizes = Sizes(self._sfi_config, shapes, self.device, *limits)

    def _adopt(self, layer: Any, name: str, names: list[str]) -> LayerShape:
        shape, impl = shape_of(layer, names, self.vllm_config, self._sfi_config), layer.impl
        impl.number, impl.planner, impl.flash = names.index(name), self._planner, None
        impl.layer, heads = layer, shape.heads
        if self.device.type == "cuda":
            from sfi_cuda.integrations.vllm._flash import flash_for

            check_once(self.device, heads.dtype, padded(heads.dim), heads.v_dim, heads.is_fp8)
            with set_current_vllm_config(self.vllm_config):
                has_sinks = getattr(impl, "sinks", None) is not None
                impl.flash = flash_for(shape, has_sinks, self.device)
        return shape._replace(has_flash=impl.flash is not None, name=name)

    def get_kv_cache_layer_configs(self) -> Any:
        with set_current_vllm_config(self.vllm_config):
            return super().get_kv_cache_layer_configs()

    def get_kv_cache_spec(self) -> Any:
        """vLLM 0.32's name for it."""
        with set_current_vllm_config(self.vllm_config):
            return super().get_kv_cache_spec()

    def determine_available_memory(self) -> int:
        sizes, is_cuda = self._sizes, self.device.type == "cuda"
        # vLLM captures a few graphs here to measure them, and then throws them away.
        self._planner.state = Requests(sizes, int(sizes.selects), _NO_BOUNDARIES)
        self._planner.scratch_bytes = sizes.scratch_bytes() * is_cuda
        available: int = super().determine_available_memory()
        del self._planner.state
        if is_cuda and not self.cache_config.kv_cache_memory_bytes:  # Its profile has counted them.
            available += sizes.held_bytes(int(sizes.selects))

        shares_pages = bool(self.cache_config.enable_prefix_caching)
        wanted = slots_of(self.vllm_config) or sizes.slots_for(available, shares_pages)
        # With equally many slots, all workers give them to the same requests.
        self._slots = (
            _least(min(wanted, sizes.rows) if sizes.selects else sizes.rows) * sizes.selects
        )
        reserve = sizes.held_bytes(self._slots) + sizes.scratch_bytes() * (not is_cuda)
        if reserve and reserve >= available:
            raise ValueError(
                f"sfi_cuda needs {reserve >> 20} MiB for {self._slots} slots, but the KV cache has "
                f"{available >> 20} MiB in all: lower slots or max_num_seqs, or give it more"
            )
        logger.info(
            "Slow-Fast Inference is on in %d layers, with %s, %d slots and %d MiB, "
            "and at most %d rows in a graph that selects: %s",
            *(len(sizes.layers), _device.describe(sizes.device), self._slots, reserve >> 20),
            *(sizes.launch_rows, sizes.config),
        )
        return available - reserve

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        model, boundaries = self.model_config, _NO_BOUNDARIES
        if self._sfi_config.budget is not None:
            boundaries = boundary_table(cached_tokenizer_from_config(model), model.get_vocab_size())
        self._planner.state = Requests(self._sizes, self._slots, boundaries)
        is_first = get_pp_group().rank_in_group == self._first_stage
        self._report = Report(self._planner.state, is_first and get_tp_group().is_first_rank)
        super().initialize_from_config(kv_cache_config)

    def compile_or_warm_up_model(self) -> Any:
        result = super().compile_or_warm_up_model()
        self._planner.begin_serving()
        return result

    def get_kv_connector_handshake_metadata(self) -> Any:
        declare_layout(self.vllm_config, self._sfi_config)
        return super().get_kv_connector_handshake_metadata()

    def execute_model(self, scheduler_output: Any) -> Any:
        step, state, report = scheduler_output, self._planner.state, self._report
        if report.fault is not None:
            raise report.fault
        was_busy = bool(state.running)
        # A request that is admitted again has lost its blocks, or has a longer prompt.
        for name in step.preempted_req_ids or ():
            if report.writes_log:
                logger.info("Request %s was preempted: it will select its tokens anew", name)
            state.release([name])
        state.release(step.finished_req_ids)
        state.release(request.req_id for request in step.scheduled_new_reqs)
        state.release(self._hooks.resumed(step))
        with self._planner.step(step.total_num_scheduled_tokens > 0):
            result = super().execute_model(step)
        is_done = was_busy and not state.running
        if is_done or self._planner.has_read_prompt:
            report.log(always=is_done)
        return result

    def execute_dummy_batch(self) -> Any:
        with self._planner.dummy():
            return super().execute_dummy_batch()

    def probe_forward(self) -> Any:
        with self._planner.dummy():
            return super().probe_forward()

    def wake_up(self, *args: Any, **kwargs: Any) -> None:
        self._planner.state.forget()
        super().wake_up(*args, **kwargs)

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        self._planner.state.forget()
        super().reload_weights(*args, **kwargs)

    def finish_weight_update(self) -> None:
        self._planner.state.forget()
        super().finish_weight_update()

    def sfi_stats(self) -> dict[str, Any]:
        return self._report.counts()


def _least(own: int) -> int:
    """Of all the engine's workers."""
    value = torch.tensor(own, device="cpu")
    for group in (get_tp_group(), get_pp_group()):
        torch.distributed.all_reduce(value, torch.distributed.ReduceOp.MIN, group.cpu_group)
    return int(value)
