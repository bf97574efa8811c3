"""Measuring what a model computes on sample text, to quantize it better.

`collection` fills an `imatrix`. `rebalancing` and `scales` make weights easier to round,
`sensitivity` predicts what each format would cost, and `feedback` rounds the weights.
"""
