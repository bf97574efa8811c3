"""Files and streams: GGUF, safetensors, the Hub, text, atomic writes and the terminal."""
