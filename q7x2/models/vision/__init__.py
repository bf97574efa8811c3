"""Vision towers: a table for each kind, preparing images, and the forward pass."""
