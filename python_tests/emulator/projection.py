"""Projects a decode step's time on a chip from the emulator's counts. docs/cuda.md has the method.

PYTHONPATH=python_tests python -m emulator.projection benchmarks/qwen3-4b --chip h100
"""

import argparse
import statistics
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from emulator import emulating, machine, machine_code
from sfi_cuda import Config, ops
from sfi_cuda._selftest.workload import Heads, Workload
from sfi_cuda._tools.bench.timing import timer
from sfi_cuda._tools.tables import print_table


class Chip(NamedTuple):
    multiprocessors: int
    shared_kib: int
    clock: float
    dram: float
    """Bytes a second, as a long stream reaches them."""
    l2: float


CHIPS = {
    "a100": Chip(108, 164, 1.41e9, 1.75e12, 4.0e12),
    "h100": Chip(132, 228, 1.75e9, 3.0e12, 5.5e12),
    "h200": Chip(132, 228, 1.75e9, 4.3e12, 5.5e12),
}

# These are assumptions, until a GPU has measured them.
LAUNCH = 2.2e-6  # of a kernel in a graph that finds nothing to do
ROUND_TRIP = 0.3e-6  # between a hit in L2 and a read from DRAM
ISSUED = 2.5  # instructions that a multiprocessor issues in a cycle, of 4 at most
SERIAL = 3  # cycles from one instruction of a warp to its next
SLOW_SHARE = 1 / 37  # of the steps, on prose

# The instructions that the emulator sees. It takes the others to be in proportion.
SEEN = r"\b(LDG|LDS|STG|STS|LDGSTS|LDSM|LD|ST|ATOM[SG]?|REDG?|HMMA|SHFL|VOTEU?|REDUX|BAR)\b"


class Cost(NamedTuple):
    """One launch's times, in seconds."""

    memory: float
    instructions: float
    waiting: float

    @property
    def total(self):
        return LAUNCH + max(self.memory, self.instructions) + self.waiting


def instructions_per_operation(kernel):
    """Over all of a kernel's variants in the machine code."""
    name = kernel.title().replace("_", "")
    codes = [code for symbol, code in machine_code.kernels().items() if name in symbol]
    return sum(map(len, codes)) / sum(machine_code.count(SEEN, code) for code in codes)


def has_work(block):
    """An idle block reads a flag and a length or two, and leaves."""
    return block.round_trips > 1 and block.bytes > 1024


def cost_of(launch, chip):
    blocks, expansion = launch.blocks, instructions_per_operation(launch.kernel)
    work = [block.operations for block in blocks]
    issue = max(*work, sum(work) / chip.multiprocessors) / ISSUED
    serial = max(block.serial_operations for block in blocks) * SERIAL
    traffic = launch.bytes_moved + launch.bytes_written
    return Cost(
        max(launch.bytes_fresh / chip.dram, traffic / chip.l2),
        max(issue, serial) * expansion / chip.clock,
        # A launch's own time covers its first read.
        (max(block.round_trips for block in blocks) - 1) * ROUND_TRIP,
    )


def layer_steps(heads, batch, context):
    """For each kind of step, a function of a device that returns what runs it there.

    The CPU fills the layer, with random bf16 tokens on shuffled pages.
    """
    config, cpu = Config(), torch.device("cpu")
    w = Workload(heads, torch.bfloat16, [context - 1] * batch, cpu, 128, head_major=True)
    shape = {"kv_heads": heads.kv, "head_dim": heads.dim, "v_dim": heads.v_dim}
    slots = ops.Layer.empty(config, pages=0, slots=batch, dtype=torch.bfloat16, **shape)
    pages = {"k_cache": w.k, "v_cache": w.v, "key_norms": w.norms, "sketch": w.records}
    layer, zeros = ops.Layer(**vars(slots) | pages), torch.zeros_like(w.lens)
    slow = ops.schedule_step(w.lens, zeros, config)
    fast = ops.schedule_step(w.lens, slow.fast_left, config, tokens=zeros, boundaries=w.slow[:0])
    ops.layer_step(w.q, None, None, layer, w.table, w.lens, slow, config, sketch_table=w.groups)

    def step(plan, settings):
        def on(device):
            def move(x):
                return x.to(device) if torch.is_tensor(x) else x

            k, v = w.new[:, :1], None if heads.v_dim else w.new[:, 1:2]
            tokens, rows = [move(x) for x in (w.q, k, v)], (move(w.table), move(w.lens))
            there = ops.Layer(*map(move, vars(layer).values()))
            schedule = plan and ops.Plan(*map(move, plan))
            own = {"sketch_table": move(w.groups), "counters": move(torch.zeros(5).long())}
            return lambda: ops.layer_step(*tokens, there, *rows, schedule, settings, **own)

        return on

    dense = step(None, Config(budget=None))
    return {"fast": step(fast, config), "slow": step(slow, config), "dense": dense}


def launches_of(step, chip):
    with emulating(chip.multiprocessors, chip.shared_kib << 10, counting=True):
        step("cpu")()
        return machine.take_counts()


def describe(name):
    """A model's heads, its layers, and the bytes of the bf16 weights that a step reads."""
    c = AutoConfig.from_pretrained(name).get_text_config()
    if rank := getattr(c, "kv_lora_rank", None):
        heads = Heads(c.num_attention_heads, 1, rank + c.qk_rope_head_dim, rank)
    else:
        dim = getattr(c, "head_dim", None) or c.hidden_size // c.num_attention_heads
        heads = Heads(c.num_attention_heads, c.num_key_value_heads, dim)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(c)
    unread = 0 if c.tie_word_embeddings else model.get_input_embeddings().weight.numel()
    return heads, c.num_hidden_layers, 2 * (model.num_parameters() - unread)


def print_launches(launches, costs):
    headings = ["Kernel", "Blocks", "With work", "DRAM MB", "Memory µs", "Instructions µs"]
    rows = (
        [x.kernel, str(len(x.blocks)), str(sum(map(has_work, x.blocks)))]
        + [f"{value:.1f}" for value in (x.bytes_fresh / 1e6, *(1e6 * t for t in (*c, c.total)))]
        for x, c in zip(launches, costs, strict=True)
    )
    print_table([*headings, "Waiting µs", "Projected µs"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    kinds = ["fast", "slow", "dense"]
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--chip", choices=CHIPS, default="h100")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--context", type=int, default=131072)
    parser.add_argument("--steps", nargs="+", choices=kinds, default=kinds)
    args = parser.parse_args()
    if machine is None:
        parser.error("the emulator is not built: scripts/test builds it, where there is nvcc")
    if args.batch < 1 or args.context < 4096:
        parser.error("--batch must be at least 1, and --context at least 4096")
    chip, (heads, depth, weights) = CHIPS[args.chip], describe(args.model)
    steps, seconds = layer_steps(heads, args.batch, args.context), {}
    print(f"A PROJECTION for {args.model} on the {args.chip}, at {args.batch} x {args.context}.")
    for kind in args.steps:
        launches = launches_of(steps[kind], chip)
        costs = [cost_of(launch, chip) for launch in launches]
        seconds[kind] = sum(cost.total for cost in costs)
        line = f"\nA layer of a {kind} step: projected {seconds[kind] * 1e6:.1f} µs"
        if torch.cuda.is_available():
            once = timer(steps[kind]("cuda"), torch.device("cuda"))
            measured = statistics.median(once() for _ in range(11))
            line += f", measured {measured * 1e6:.1f} µs on the {torch.cuda.get_device_name()}"
        print(line, end="\n\n")
        print_launches(launches, costs)
    if len(seconds) == len(kinds):
        mixed = seconds["fast"] + SLOW_SHARE * (seconds["slow"] - seconds["fast"])
        ours, dense = (weights / chip.dram + depth * layer for layer in (mixed, seconds["dense"]))
        print(
            f"\nA whole step, with one read of the weights: projected {ours * 1e3:.2f} ms, "
            f"and {dense * 1e3:.2f} ms in dense mode ({dense / ours:.2f}x)."
        )


if __name__ == "__main__":
    main()
