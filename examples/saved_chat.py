"""Reads a document once, saves its cache, and holds a chat from the file.

usage: python examples/saved_chat.py MODEL DOCUMENT CACHE QUESTION...
"""

import inspect
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sfi_cuda

name, document, file, *questions = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
sfi_cuda.patch(model)

messages = [{"role": "system", "content": Path(document).read_text(encoding="utf-8-sig")}]
start = tokenizer.apply_chat_template(messages, return_tensors="pt").input_ids
# If the document has changed since the file was saved, it is read from there on.
cache = sfi_cuda.load_cache(model, file) if Path(file).exists() else None
cache = sfi_cuda.prefill(model, start, cache)
sfi_cuda.save_cache(model, cache, file)

# Older versions of transformers know only the second name.
keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
for question in questions:
    messages.append({"role": "user", "content": question})
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    # Only what the cache does not hold yet is read.
    output = model.generate(**inputs, **{keyword: cache}, max_new_tokens=24, do_sample=False)
    answer = tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    messages.append({"role": "assistant", "content": answer})
    print(answer)
print(sfi_cuda.stats(model, total=True))
