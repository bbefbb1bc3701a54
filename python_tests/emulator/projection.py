"""Projects a decode step's time on a chip from the emulator's counts. docs/cuda.md has the method.

PYTHONPATH=python_tests python -m emulator.projection benchmarks/qwen3-4b --chip h100
"""

import argparse
import itertools
import json
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from emulator import emulating, machine, machine_code
from sfi_cuda import Config
from sfi_cuda._selftest.steps import layer_steps, mean_seconds
from sfi_cuda._selftest.workload import Heads, Workload
from sfi_cuda._tools.tables import print_table

KINDS = ("fast", "slow", "dense")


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
FLASH_SHARE = 0.5  # of the rate of a matrix product, for torch's flash attention over a prompt
# A layer's own in vLLM: four norms, four products, the rotary embedding and the activation.
VLLM_LAUNCHES = 10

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


def cost_of(launch, chip):
    """The phases of a launch follow each other."""
    expansion, cycles, round_trips = instructions_per_operation(launch.kernel, chip), 0, 0
    for _, group in itertools.groupby(launch.blocks, lambda block: block.phase):
        blocks = list(group)
        work = [block.operations for block in blocks]
        issue = max(*work, sum(work) / chip.multiprocessors) / ISSUED
        cycles += max(issue, max(block.serial_operations for block in blocks) * SERIAL)
        round_trips += max(block.round_trips for block in blocks)
    traffic = launch.bytes_moved + launch.bytes_written
    return Cost(
        max(launch.bytes_fresh / chip.dram, traffic / chip.l2),
        cycles * expansion / chip.clock,
        (round_trips - 1) * ROUND_TRIP,  # A launch's own time covers its first read.
    )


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
        self.count += not (op.is_view or op is torch.ops.aten._unsafe_view.default)
        return op(*args, **kwargs or {})


class Model(NamedTuple):
    heads: Heads
    depth: int
    weights: int
    """Those that a step reads."""
    in_layers: int
    launches: int
    """Of transformers' own code in a step, without attention."""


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
        with Launches() as launches:
            model(ids, use_cache=False)
    table = model.get_input_embeddings().weight.numel()
    weights = model.num_parameters() - (0 if c.tie_word_embeddings else table)
    return Model(heads, c.num_hidden_layers, weights, weights - table, launches.count)


def step_seconds(model, chip, layer, launches):
    return 2 * model.weights / chip.dram + launches * LAUNCH + model.depth * layer


def prompt_seconds(model, chip, tokens):
    """Only its matrix products."""
    heads = model.heads
    attention = model.depth * heads.q * (heads.dim + (heads.v_dim or heads.dim)) * tokens**2
    return (2 * model.in_layers * tokens + attention / FLASH_SHARE) / chip.flops


def print_launches(launches, costs):
    headings = ["Kernel", "Blocks", "With work", "DRAM MB", "Memory µs", "Instructions µs"]
    rows = (
        [x.kernel, str(len(x.blocks)), str(sum(map(has_work, x.blocks)))]
        + [f"{value:.1f}" for value in (x.bytes_fresh / 1e6, *(1e6 * t for t in (*c, c.total)))]
        for x, c in zip(launches, costs, strict=True)
    )
    print_table([*headings, "Waiting µs", "Projected µs"], rows)


def project(model, chip, batch, context, kinds):
    """Prints each launch, and returns the figures by the names that scripts/gpu's report uses."""
    steps, layers = steps_of(model.heads, batch, context), {}
    for kind in kinds:
        launches = launches_of(steps[kind], chip)
        costs = [cost_of(launch, chip) for launch in launches]
        layers[kind] = sum(cost.total for cost in costs)
        print(f"\nA {kind} layer at {batch} x {context}: {layers[kind] * 1e6:.1f} µs\n")
        print_launches(launches, costs)
    figures = {f"{kind} layer, µs": seconds * 1e6 for kind, seconds in layers.items()}
    if len(layers) == len(KINDS):
        modes = {"sfi": mean_seconds(layers["fast"], layers["slow"]), "dense": layers["dense"]}
        for host, launches in {"": model.launches, " in vLLM": VLLM_LAUNCHES * model.depth}.items():
            for mode, layer in modes.items():
                figures[f"{mode} step{host}, ms"] = step_seconds(model, chip, layer, launches) * 1e3
        figures["prompt, s"] = batch * prompt_seconds(model, chip, context)
    return {f"{batch} x {context}: {name}": round(x, 2) for name, x in figures.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--chip", choices=CHIPS, default="h100")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--context", type=int, nargs="+", default=[32768, 131072])
    parser.add_argument("--steps", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--out", type=Path, help="also write the figures as JSON")
    args = parser.parse_args()
    if machine is None:
        parser.error("the emulator is not built: scripts/test builds it, where there is nvcc")
    if args.batch < 1 or min(args.context) < 4096:
        parser.error("--batch must be at least 1, and --context at least 4096")
    model, figures = describe(args.model), {}
    print(f"A PROJECTION for {args.model} on the {args.chip}.")
    print(f"Without attention, a step in transformers makes {model.launches} launches.")
    for context in args.context:
        figures |= project(model, CHIPS[args.chip], args.batch, context, args.steps)
    print_table(["Figure", "Projected"], ([name, str(x)] for name, x in figures.items()))
    if args.out:
        whole = {"chip": args.chip, "figures": figures}
        args.out.write_text(json.dumps(whole, indent=2, ensure_ascii=False) + "\n", "utf-8")


if __name__ == "__main__":
    main()
