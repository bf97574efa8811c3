"""LoRA adapters: their PEFT and GGUF files, the merge, and the trainable `Lora`."""
