"""The hooks for vLLM 0.35 and 0.36, and for any later one that has all of `NEEDS`."""

from __future__ import annotations

from typing import Any

from sfi_cuda.integrations.vllm._hooks import Hooks, Listener, Scheduled, wrap

NEEDS = {
    "vllm.v1.engine.async_llm:AsyncLLM": "do_log_stats",
    "vllm.v1.engine.core_client:AsyncMPClient": "_call_utility_async(method,args,engine)",
    "vllm.v1.worker.gpu_worker:Worker": "init_device load_model get_kv_cache_layer_configs "
    "determine_available_memory initialize_from_config(kv_cache_config) compile_or_warm_up_model "
    "execute_model(scheduler_output) execute_dummy_batch wake_up reload_weights "
    "finish_weight_update get_kv_connector_handshake_metadata",
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner": "gather_batch_req_state "
    "prepare_inputs(scheduler_output,batch_req_state,batch_desc)",
    "vllm.v1.worker.gpu.model_runner:BatchReqState": "has_prefill idx_mapping_np "
    "decode_graph_eligible",
    "vllm.v1.worker.gpu.cudagraph_utils:BatchExecutionDescriptor": "cg_mode num_reqs",
    "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager": "dispatch(num_reqs,num_tokens,"
    "uniform_token_count,num_active_loras)",
    "vllm.v1.worker.gpu.input_batch:InputBatch": "req_ids prefill_len_np input_ids "
    "num_reqs_after_padding",
    "vllm.v1.core.sched.output:SchedulerOutput": "finished_req_ids preempted_req_ids "
    "scheduled_new_reqs total_num_scheduled_tokens",
    "vllm.v1.attention.selector": "_cached_get_attn_backend",
    "vllm.v1.attention.selector:AttentionSelectorConfig": "use_mla use_sparse use_mm_prefix "
    "attn_type has_sliding_window",
    "vllm.v1.attention.backends.fa_utils": "get_flash_attn_version",
    "vllm.platforms.interface:Platform": "get_attn_backend_cls(selected_backend,"
    "attn_selector_config)",
    "vllm.v1.attention.backend:AttentionBackend": "customize_spec supported_kv_cache_layouts "
    "get_supported_kernel_block_sizes forward_includes_kv_cache_update",
    "vllm.v1.attention.backend:AttentionMetadataBuilder": "get_cudagraph_support "
    "build(common_prefix_len,common_attn_metadata) "
    "build_for_cudagraph_capture(common_attn_metadata)",
    "vllm.v1.attention.backend:AttentionImpl": "forward(layer,query,key,value,kv_cache,"
    "attn_metadata,output)",
    "vllm.v1.attention.backend:MLAAttentionImpl": "do_kv_cache_update "
    "forward_mha(q,kv_c_normed,k_pe,kv_c_and_k_pe_cache,attn_metadata,k_scale,output)",
    "vllm.v1.attention.backend:CommonAttentionMetadata": "query_start_loc_cpu "
    "seq_lens_cpu_upper_bound block_table_tensor",
    "vllm.v1.kv_cache_interface:AttentionSpec": "state_content_bytes head_size_v",
    "vllm.v1.kv_cache_interface:KVCacheConfig": "needs_kv_cache_zeroing",
}


def _attach(worker: Any, listener: Listener) -> None:
    runner, config = worker.model_runner, worker.vllm_config

    def graph_rows(rows: int) -> int:
        """Data-parallel ranks all take the graph of the busiest, which may be the largest."""
        if config.parallel_config.data_parallel_size > 1:
            most = config.compilation_config.max_cudagraph_capture_size or 0
            return max(min(most, config.scheduler_config.max_num_seqs), rows)
        return int(runner.cudagraph_manager.dispatch(rows, rows, 1, 0).num_reqs or rows)

    def gather(stock: Any, *args: Any, **kwargs: Any) -> Any:
        """vLLM would replay a graph for a prompt's last token too, and for rows of any length."""
        batch, uniform_tokens = stock(*args, **kwargs)
        if batch is None or uniform_tokens is None:
            return batch, uniform_tokens
        rows = batch.idx_mapping_np
        lengths = (runner.req_states.num_computed_tokens_np[rows] + 1).tolist()
        if not batch.has_prefill and listener.fits_graph(graph_rows(len(rows)), lengths):
            return batch, uniform_tokens
        return batch._replace(decode_graph_eligible=False), None

    def prepare(stock: Any, output: Any, state: Any, batch_desc: Any, *args: Any) -> Any:
        batch = stock(output, state, batch_desc, *args)
        rows = batch.num_reqs_after_padding if batch_desc.cg_mode.name == "FULL" else None
        ends = batch.prefill_len_np.tolist()
        listener.scheduled(Scheduled(batch.req_ids, ends, batch.input_ids, rows))
        return batch

    wrap(runner, "gather_batch_req_state", gather)
    wrap(runner, "prepare_inputs", prepare)


HOOKS = Hooks(_attach, lambda step: (), NEEDS, is_current=True)
