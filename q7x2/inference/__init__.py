"""Running a model: generation, scoring, embedding, evaluation, and the layer-by-layer runner."""
