"""What is inside a file, what is wrong with it, and dumps of activations."""
