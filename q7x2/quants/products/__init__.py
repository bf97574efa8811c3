"""Products of activations and packed weights. The operands and the platform choose the path."""
