"""Projects a decode step's time on a chip from the emulator's counts.

PYTHONPATH=python_tests python -m emulator.projection benchmarks/qwen3-4b --chip h100

A launch costs `LAUNCH`, plus the larger of its memory and instruction times, plus its waiting:

- Memory: the 32-byte sectors that come from DRAM and from L2.
- Instructions: memory, tensor-core and warp operations, scaled up to all instructions by the
  kernel's machine code.
- Waiting: the longest chain of dependent reads, and blocks that must wait for a multiprocessor.

No waiting overlaps other work, so short kernels are probably overstated. A sparse step is a mean,
in which each row is slow once in 37 steps, independently of the others. A whole step adds one read
of the weights, and the model's own launches. Our prefill also copies and merges between chunks.
"""

import argparse
import heapq
import json
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from emulator import emulating, machine, machine_code
from sfi_cuda import Config
from sfi_cuda._core.layer import slab_tokens
from sfi_cuda._native.dataflow import Dataflow
from sfi_cuda._native.fusion import Fusion
from sfi_cuda._selftest.steps import kinds_in_use, layer_steps, mean_seconds
from sfi_cuda._selftest.workload import Heads, Workload
from sfi_cuda._tools.tables import print_table
from sfi_cuda.integrations.transformers.chunks import CUDA_TOKENS

# Batch sizes and contexts. The last three are the paper's.
SIZES = ("1x32768", "1x131072", "16x16384", "8x32768", "3x131072")


class Chip(NamedTuple):
    architecture: str
    multiprocessors: int
    shared_kib: int
    clock: float
    dram: float
    """Bytes a second, as a long stream reaches them."""
    l2: float
    flops: float
    """Of a large bf16 matrix product."""


CHIPS = {
    "a100": Chip("sm_80", 108, 164, 1.41e9, 1.75e12, 4.0e12, 2.5e14),
    "h100": Chip("sm_90a", 132, 228, 1.75e9, 3.0e12, 5.5e12, 7e14),
    "h200": Chip("sm_90a", 132, 228, 1.75e9, 4.3e12, 5.5e12, 7e14),
}

# These are assumptions, until a GPU has measured them.
LAUNCH = 2.2e-6  # of a kernel in a graph that finds nothing to do
ROUND_TRIP = 0.3e-6  # between a hit in L2 and a read from DRAM
ISSUED = 2.5  # instructions that a multiprocessor issues in a cycle, of 4 at most
SERIAL = 3  # cycles from one instruction of a warp to its next
HOST = 0.4e-3  # from a step's token to the launch of the next graph, while the GPU is idle
ATTENTION_SHARE = 0.77  # of the rate of a matrix product, for cuDNN's attention over a prompt
PASS_RATE = 0.8  # of the DRAM's, for the copies and merges between a prompt's chunks
# A layer's own in vLLM: four norms, four products, the rotary embedding and the activation.
VLLM_LAUNCHES = 10

# The instructions that the emulator sees. It takes the others to be in proportion.
SEEN = r"\b(LDG|LDS|STG|STS|LDGSTS|LDSM|LD|ST|ATOM[SG]?|REDG?|HMMA|SHFL|VOTEU?|REDUX|BAR)\b"


class Cost(NamedTuple):
    """One launch's times, in seconds."""

    memory: float
    instructions: float
    waiting: float
    waves: float
    """What it takes longer because some blocks must wait for others to leave."""

    @property
    def total(self):
        return LAUNCH + max(self.memory, self.instructions) + self.waiting + self.waves


def instructions_per_operation(kernel, chip):
    """Over all of a kernel's variants in the machine code."""
    name = kernel.title().replace("_", "")
    built = machine_code.kernels("-arch", chip.architecture)
    codes = [code for symbol, code in built.items() if name in symbol]
    if not codes:
        raise SystemExit(f"this build has no code for {chip.architecture}: see CUDAARCHS")
    return sum(map(len, codes)) / sum(machine_code.count(SEEN, code) for code in codes)


def has_work(block):
    """An idle block reads a flag and a length or two, and leaves."""
    return block.round_trips > 1 and block.bytes > 1024


def last_end(durations, places):
    """Blocks start in their order, each as soon as a place is free."""
    ends = [0] * places
    for duration in durations:
        heapq.heapreplace(ends, ends[0] + duration)
    return max(ends)


def cost_of(launch, chip):
    """The phases of a launch follow each other."""
    expansion, cycles, round_trips = instructions_per_operation(launch.kernel, chip), 0, 0
    in_waves = 0

    def seconds(block):
        serial = block.serial_operations * SERIAL * expansion / chip.clock
        return serial + block.round_trips * ROUND_TRIP

    for phase in {block.phase for block in launch.blocks}:
        blocks = [block for block in launch.blocks if block.phase == phase]
        work = [block.operations for block in blocks]
        issue = max(*work, sum(work) / chip.multiprocessors) / ISSUED
        cycles += max(issue, max(block.serial_operations for block in blocks) * SERIAL)
        round_trips += max(block.round_trips for block in blocks)
        in_waves += last_end(map(seconds, blocks), chip.multiprocessors * launch.resident)
    traffic = launch.bytes_moved + launch.bytes_written
    cost = Cost(
        max(launch.bytes_fresh / chip.dram, traffic / chip.l2),
        cycles * expansion / chip.clock,
        (round_trips - 1) * ROUND_TRIP,  # A launch's own time covers its first read.
        0,
    )
    return cost._replace(waves=max(LAUNCH + in_waves - ROUND_TRIP - cost.total, 0))


def steps_of(heads, batch, context):
    """The CPU fills the layer, with random bf16 tokens on shuffled pages."""
    w = Workload(heads, torch.bfloat16, [context - 1] * batch, torch.device("cpu"), 128)
    return {name.split(":")[1]: call.run for name, call in layer_steps(w, Config()).items()}


def launches_of(step, chip):
    with emulating(chip.multiprocessors, chip.shared_kib << 10, counting=True):
        step()
        return machine.take_counts()


class Launches(TorchDispatchMode):
    """Counts torch's ops that compute. Each is at least one launch."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_idle = op.is_view or op._opname in ("_unsafe_view", "empty_strided", "new_empty")
        self.count += 2 if op._opname == "eye" else not is_idle
        return op(*args, **kwargs or {})


class Model(NamedTuple):
    heads: Heads
    depth: int
    weights: int
    """Those that a step reads."""
    in_layers: int
    launches: int
    """Of the model's own code in a fused step, without attention."""
    unfused: int


def describe(name):
    c = AutoConfig.from_pretrained(name).get_text_config()
    if rank := getattr(c, "kv_lora_rank", None):
        heads = Heads(c.num_attention_heads, 1, rank + c.qk_rope_head_dim, rank)
    else:
        dim = getattr(c, "head_dim", None) or c.hidden_size // c.num_attention_heads
        heads = Heads(c.num_attention_heads, c.num_key_value_heads, dim)

    def skipped(module, q, k, v, *args, **kwargs):
        return q.transpose(1, 2)[..., : v.shape[3]], None

    AttentionInterface.register("skipped", skipped)
    with torch.device("meta"), torch.no_grad():
        model = AutoModelForCausalLM.from_config(c, attn_implementation="skipped", dtype="bfloat16")
        ids = torch.zeros(1, 1, dtype=torch.long)
        with Launches() as unfused, Dataflow() as flow:
            _kept_alive = model(ids, use_cache=False)
        with Launches() as fused, Fusion(flow):
            model(ids, use_cache=False)
    table = model.get_input_embeddings().weight.numel()
    weights = model.num_parameters() - (0 if c.tie_word_embeddings else table)
    return Model(heads, c.num_hidden_layers, weights, weights - table, fused.count, unfused.count)


def step_seconds(model, chip, layer, launches):
    return 2 * model.weights / chip.dram + launches * LAUNCH + model.depth * layer


def prompt_seconds(model, chip, tokens):
    """Stock's, which is its matrix products, and ours, which also copies and merges."""
    heads, depth = model.heads, model.depth
    attention = depth * heads.q * (heads.dim + (heads.v_dim or heads.dim)) * tokens**2
    stock = (2 * model.in_layers * tokens + attention / ATTENTION_SHARE) / chip.flops
    # Each chunk meets each earlier slab: it copies K and V twice, and merges its result in fp32.
    starts = range(0, tokens, CUDA_TOKENS)
    slabs = sum(-(-start // slab_tokens(CUDA_TOKENS)) for start in starts)
    moved = heads.dim * (16 * heads.kv * sum(starts) + 18 * heads.q * CUDA_TOKENS * slabs)
    return stock, stock + depth * moved / (PASS_RATE * chip.dram)


def print_launches(launches, costs):
    headings = ["Kernel", "Blocks", "With work", "DRAM MB", "Memory µs", "Instructions µs"]
    rows = (
        [x.kernel, str(len(x.blocks)), str(sum(map(has_work, x.blocks)))]
        + [f"{value:.1f}" for value in (x.bytes_fresh / 1e6, *(1e6 * t for t in (*c, c.total)))]
        for x, c in zip(launches, costs, strict=True)
    )
    print_table([*headings, "Waiting µs", "Waves µs", "Projected µs"], rows)


def project(model, chip, batch, context):
    """Prints each launch, and returns the figures by the names that scripts/gpu's report uses."""
    steps, layers = steps_of(model.heads, batch, context), {}
    for kind in kinds_in_use(batch):
        launches = launches_of(steps[kind], chip)
        costs = [cost_of(launch, chip) for launch in launches]
        layers[kind] = sum(cost.total for cost in costs)
        print(f"\nA {kind} layer at {batch} x {context}: {layers[kind] * 1e6:.1f} µs\n", flush=True)
        print_launches(launches, costs)
    figures = {f"{kind} layer, µs": seconds * 1e6 for kind, seconds in layers.items()}
    for mode, layer in {"sfi": mean_seconds(layers, batch), "dense": layers["dense"]}.items():
        on_gpu = step_seconds(model, chip, layer, model.launches)
        figures[f"{mode} step, ms"] = 1e3 * on_gpu
        figures[f"{mode} step under generate, ms"] = 1e3 * (on_gpu + HOST)
        in_vllm = step_seconds(model, chip, layer, VLLM_LAUNCHES * model.depth)
        figures[f"{mode} step in vLLM, ms"] = 1e3 * in_vllm
    stock, ours = prompt_seconds(model, chip, context)
    figures |= {"prompt in stock mode, s": batch * stock, "prompt, s": batch * ours}
    return {f"{batch} x {context}: {name}": round(x, 2) for name, x in figures.items()}


def size(text):
    batch, context = map(int, text.split("x"))
    if batch < 1 or context < 4096:
        raise argparse.ArgumentTypeError("the batch size must be at least 1, and the context 4096")
    return batch, context


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--chip", choices=CHIPS, default="h100")
    parser.add_argument("--sizes", type=size, nargs="+", default=list(map(size, SIZES)))
    parser.add_argument("--out", type=Path, help="also write the figures as JSON")
    args = parser.parse_args()
    if machine is None:
        parser.error("the emulator is not built: scripts/test builds it, where there is nvcc")
    model, figures = describe(args.model), {}
    print(f"A PROJECTION for {args.model} on the {args.chip}.")
    print(f"Without attention, a step makes {model.launches} launches, or {model.unfused} unfused.")
    for batch, context in args.sizes:
        figures |= project(model, CHIPS[args.chip], batch, context)
    print_table(["Figure", "Projected"], ([name, str(x)] for name, x in figures.items()))
    if args.out:
        whole = {"chip": args.chip, "figures": figures}
        args.out.write_text(json.dumps(whole, indent=2, ensure_ascii=False) + "\n", "utf-8")


if __name__ == "__main__":
    main()
