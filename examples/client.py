"""Asks `sfi-cuda serve` a question.

usage: python examples/client.py MODEL QUESTION [PORT]
"""

import sys

from openai import OpenAI

model, question, port = [*sys.argv[1:], "8000"][:3]
client = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused")
reply = client.chat.completions.create(
    model=model, messages=[{"role": "user", "content": question}], max_tokens=16, temperature=0
)
print(reply.choices[0].message.content)
