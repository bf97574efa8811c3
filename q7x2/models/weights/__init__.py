"""How a model holds its weights: stacked by layer, and sharded over devices."""
