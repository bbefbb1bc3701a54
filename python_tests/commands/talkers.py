import transformers
from tiny import build
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "{{ m.role }}\n{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% endif %}"
)


def save_talker(folder, family="llama", template=TEMPLATE, **changes):
    """A random model with a token for each byte, so that it also says control characters."""
    sizes = {"vocab_size": 257, "max_position_embeddings": 2048, "eos_token_id": None}
    build(family, **sizes | changes).save_pretrained(folder)
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({x: n for n, x in enumerate(letters)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, eos_token="<end>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return str(folder)
