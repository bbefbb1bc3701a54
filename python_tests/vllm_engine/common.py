import os
from pydoc_data.topics import topics
from statistics import median

import torch
from transformers import AutoTokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HAS_GPU = torch.cuda.is_available()
SMALL = {"budget": 64, "recent": 32, "min_fast_steps": 4}
ENVIRONMENT = os.environ | {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TRITON_INTERPRET": str(int(not HAS_GPU)),
}
# Two programs round differently, and the scout may then trade a token at its threshold.
TIE = 0.02


def text_of(model):
    return AutoTokenizer.from_pretrained(model).encode(topics["types"], verbose=False)


def compare(ours, theirs, tie=TIE):
    """The tokens must be equal, up to a tie in `theirs`. Returns each step's error in logprob."""
    errors = []
    for i, (a, b) in enumerate(zip(ours["tokens"], theirs["tokens"], strict=True)):
        if a != b:
            assert theirs["best"][i][0] - theirs["best"][i][1] < tie, f"token {i} differs"
            print(f"a tie at token {i}")
            break
        errors.append(abs(ours["best"][i][0] - theirs["best"][i][0]))
    return errors


def assert_equal(ours, theirs):
    """In a few steps, the scout or fp8 may round a tie the other way."""
    for a, b in zip(ours, theirs, strict=True):
        assert a["tokens"] == b["tokens"]
        assert median(compare(a, b)) < 1e-4


def random_prompts(*lengths):
    random = torch.Generator().manual_seed(sum(lengths))
    return [torch.randint(3, 256, (n,), generator=random).tolist() for n in lengths]
