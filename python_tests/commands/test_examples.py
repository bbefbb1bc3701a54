import runpy
import sys
from pathlib import Path

import gguf
import pytest
from transformers import AutoModelForCausalLM

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_a_chat_from_a_saved_cache(example, talker, document, tmp_path):
    first, second = (
        example("saved_chat.py", talker, document, tmp_path / "cache", "Who?", "Why?") for _ in "ab"
    )
    assert first.partition("Stats(")[0] == second.partition("Stats(")[0]
    assert "dense_steps=46" in first


def save_as_gguf(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    c, writer = model.config, gguf.GGUFWriter(Path(folder, "model.gguf"), "llama")
    writer.add_name("talker")
    writer.add_block_count(c.num_hidden_layers)
    writer.add_embedding_length(c.hidden_size)
    writer.add_feed_forward_length(c.intermediate_size)
    writer.add_head_count(c.num_attention_heads)
    writer.add_head_count_kv(c.num_key_value_heads)
    writer.add_rope_dimension_count(c.head_dim)
    writer.add_vocab_size(c.vocab_size)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, c.num_hidden_layers)
    for name, weight in model.state_dict().items():
        kind = gguf.GGMLQuantizationType["Q8_0" if weight.dim() == 2 else "F32"]
        data = gguf.quantize(weight.numpy(), kind)
        writer.add_tensor(names.get_name(name, [".weight"]), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("kind", ["torchao", "bitsandbytes", "model.gguf"])
def test_quantized_weights(example, make_talker, kind):
    # With bf16 instructions, bitsandbytes needs inputs in multiples of 64, and outputs of 32.
    talker = make_talker("talker", hidden_size=128, num_attention_heads=4)
    if kind.endswith("gguf"):
        save_as_gguf(talker)
    assert "fast_steps=6" in example("quantized.py", talker, kind)
