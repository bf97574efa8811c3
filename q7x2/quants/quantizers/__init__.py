"""Quantizers: they choose the scales and codes that store float weights in a GGUF format.

`tiles` is the entry point, and `catalog` says which method each format uses: a fixed formula
(`rules`), or a search for the least error (`scalar` and `lattice`). `feedback` adds GPTQ-style
error feedback to the searches.
"""

from q7x2.quants.quantizers.tiles import encode, quantize

__all__ = ["encode", "quantize"]
