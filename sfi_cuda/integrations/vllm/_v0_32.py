"""The hooks for vLLM 0.32, which has two model runners."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

from sfi_cuda.integrations.vllm._hooks import Hooks, Listener, Scheduled, wrap


def _attach(worker: Any, listener: Listener) -> None:
    runner = worker.model_runner

    def prepare_v1(stock: Any, *args: Any, **kwargs: Any) -> Any:
        result, names = stock(*args, **kwargs), list(runner.input_batch.req_ids)
        ends = [runner.requests[name].num_tokens for name in names]
        listener.scheduled(Scheduled(names, ends, runner.input_ids.gpu))
        return result

    def prepare_v2(stock: Any, *args: Any, **kwargs: Any) -> Any:
        batch = stock(*args, **kwargs)
        listener.scheduled(Scheduled(batch.req_ids, batch.prefill_len_np.tolist(), batch.input_ids))
        return batch

    if worker.use_v2_model_runner:
        wrap(runner, "prepare_inputs", prepare_v2)
    else:
        wrap(runner, "_prepare_inputs", prepare_v1)


_resumed = attrgetter("scheduled_cached_reqs.resumed_req_ids")
_NEEDS = {"vllm.v1.worker.gpu_worker:Worker": "get_kv_cache_spec execute_model(scheduler_output)"}
HOOKS = Hooks(_attach, _resumed, _NEEDS, is_current=False)
