from pydoc_data.topics import topics

import pytest
import torch
from oracle import Oracle
from tiny import generate
from transformers import AutoModelForCausalLM, AutoTokenizer

import sfi_cuda
from sfi_cuda._core.boundaries import boundary_table

pytestmark = pytest.mark.real_model

SMOL, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"


@pytest.fixture(scope="module", params=[SMOL, pytest.param(GRANITE, marks=pytest.mark.slow)])
def real(request):
    model = AutoModelForCausalLM.from_pretrained(request.param, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    tokenizer = AutoTokenizer.from_pretrained(request.param)
    return model, tokenizer, tokenizer.encode(topics["execmodel"])[:400]


def test_a_covering_budget_gives_the_stock_tokens(real):
    model, _, ids = real
    prompts = [ids, ids[100:300]]
    stock = generate(model, prompts, 24)[0]
    with sfi_cuda.patch(model):
        assert generate(model, prompts, 24)[0] == stock


def test_a_small_budget_gives_the_tokens_of_the_method(real):
    model, tokenizer, ids = real
    config = sfi_cuda.Config(budget=64, recent=32, scout=0, min_fast_steps=0)
    ends = boundary_table(tokenizer, model.config.vocab_size).nonzero().flatten().tolist()
    oracle = Oracle(model, config, set(ends))
    expected = oracle.generate(ids, 48)[0]
    with sfi_cuda.patch(model, config=config):
        assert generate(model, [ids], 48)[0] == [expected]
        stats = sfi_cuda.stats(model)
    assert stats.fast_steps == oracle.kinds.count("fast") > stats.slow_steps > 0


@pytest.mark.parametrize("name", [SMOL, GRANITE, "openai-community/gpt2"])
def test_boundaries_of_real_tokenizers(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    table = boundary_table(tokenizer, len(tokenizer))
    for text in ("It is.", "Is it?", 'He said "no."', "It is.\n\n", "x = f(y);", "好。"):
        assert table[tokenizer.encode(text, add_special_tokens=False)[-1]], text
    assert not table[tokenizer.encode("Well, it is: a (long) day", add_special_tokens=False)].any()
