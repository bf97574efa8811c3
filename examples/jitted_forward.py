"""A jitted forward call, then one cached step.

python examples/jitted_forward.py [SOURCE]
"""

import sys

import jax
import jax.numpy as jnp

import q7x2

source = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model, tokenizer = q7x2.load(source), q7x2.load_tokenizer(source)
tokens = jnp.array([tokenizer.encode("The capital of France is")])

# The model is an argument like any other pytree.
logits = jax.jit(q7x2.forward)(model, tokens)
odds, ids = jax.lax.top_k(jax.nn.softmax(logits[0, -1]), 5)
print(model, "\nThe likeliest next tokens:")
for share, token in zip(odds, ids, strict=True):
    print(f"{share:7.1%}  {tokenizer.decode([token])!r}")

# With a KV cache, a prefill is followed by decode steps. Donating the cache updates it in place.
step = jax.jit(q7x2.step, donate_argnames="cache")
_, cache = step(model, tokens, q7x2.init_cache(model, max_tokens=64))
logits, cache = step(model, ids[None, :1], cache)
print("After the first of them:", repr(tokenizer.decode([logits[0, -1].argmax()])))
