"""Writing a model as GGUF or as floats. `convert.run` calls each stage of a conversion."""
