"""Natively compiled llama.cpp (`pip install llama-cpp-python`), as a rival and as a judge."""

import ctypes
import os
import time

import llama_cpp
import numpy as np
from scipy.special import log_softmax

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
BATCH_TOKENS = 512


class Peer:
    """A model and its cache, through llama.cpp's C interface, with flash attention."""

    def __init__(self, path, *, context=512, sequences=1, **options):
        llama_cpp._logger.set_verbose(False)
        llama_cpp.llama_backend_init()
        self.model = llama_cpp.llama_model_load_from_file(
            os.fsencode(path), llama_cpp.llama_model_default_params()
        )
        if not self.model:
            raise SystemExit(f"llama.cpp cannot load {path}")
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max = context * sequences, sequences
        settings.n_threads = settings.n_threads_batch = CORES
        settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        for name, value in options.items():
            setattr(settings, name, value)
        self.context = llama_cpp.llama_init_from_model(self.model, settings)
        self.batch, self.length = llama_cpp.llama_batch_init(BATCH_TOKENS, 0, 1), 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        llama_cpp.llama_batch_free(self.batch)
        llama_cpp.llama_free(self.context)
        llama_cpp.llama_model_free(self.model)

    def add_adapter(self, path):
        adapter = llama_cpp.llama_adapter_lora_init(self.model, os.fsencode(path))
        adapters = (llama_cpp.llama_adapter_lora_p_ctypes * 1)(adapter)
        scales = (ctypes.c_float * 1)(1)
        if not adapter or llama_cpp.llama_set_adapters_lora(self.context, adapters, 1, scales):
            raise SystemExit(f"llama.cpp cannot load {path}")

    def reset(self):
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), False)
        self.length = 0
        return self

    def step(self, rows, scored=1):
        """Take in a row of ids for each sequence, and compute logits for the last `scored`."""
        count = len(rows[0])
        self.decode(
            [
                (sequence, self.length + offset, token, offset >= count - scored)
                for sequence, row in enumerate(rows)
                for offset, token in enumerate(row)
            ]
        )
        self.length += count

    def decode(self, entries):
        """Each entry is a sequence, a position, a token, and whether its logits are wanted."""
        batch = self.batch
        batch.n_tokens = len(entries)
        for at, entry in enumerate(entries):
            batch.seq_id[at][0], batch.pos[at], batch.token[at], batch.logits[at] = entry
            batch.n_seq_id[at] = 1
        if status := llama_cpp.llama_decode(self.context, batch):
            raise SystemExit(f"llama_decode failed with {status}")

    def batched_seconds(self, prompts, budgets):
        """Continuous batching: a step has a token of each reply, and prompts fill the rest."""
        waiting, running = list(zip(prompts, budgets, strict=True)), {}
        memory, start = llama_cpp.llama_get_memory(self.context), time.perf_counter()
        while waiting or running:
            for slot in range(llama_cpp.llama_n_seq_max(self.context)):
                if waiting and slot not in running:
                    llama_cpp.llama_memory_seq_rm(memory, slot, -1, -1)
                    running[slot] = 0, *waiting.pop(0)
            entries = []
            for slot in sorted(running, key=lambda at: (running[at][0] < len(running[at][1]), at)):
                held, prompt, budget = running.pop(slot)
                tokens = (prompt[held:] or prompt[:1])[: BATCH_TOKENS - len(entries)]
                entries += [
                    (slot, at, token, at >= len(prompt) - 1)
                    for at, token in enumerate(tokens, held)
                ]
                if (held := held + len(tokens)) < len(prompt) + budget - 1:
                    running[slot] = held, prompt, budget
            self.decode(sorted(entries))
        return time.perf_counter() - start

    def seconds(self, steps):
        start = time.perf_counter()
        for rows in steps:
            self.step(rows)
        return time.perf_counter() - start

    def log_probabilities(self, chunk, scored=None):
        """At the last `scored` positions but the very last. llama-perplexity scores half."""
        scored = scored or len(chunk) - len(chunk) // 2
        self.reset().step([np.asarray(chunk).tolist()], scored)
        size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.context), (scored, size))
        return log_softmax(logits[:-1], axis=-1)


class Embedder(Peer):
    """Embeds texts in batches that are packed without padding, as llama-embedding does."""

    MOST_TEXTS = 64  # in a batch

    def __init__(self, path):
        options = {"embeddings": True, "kv_unified": True, "n_seq_max": self.MOST_TEXTS}
        super().__init__(path, **options)
        self.vocabulary = llama_cpp.llama_model_get_vocab(self.model)
        self.width = llama_cpp.llama_model_n_embd(self.model)

    def embed(self, texts):
        """Vectors of length one, `[n, width]`."""
        vectors, rows = [], []
        for ids in map(self._tokenize, texts):
            if sum(map(len, rows)) + len(ids) > BATCH_TOKENS or len(rows) == self.MOST_TEXTS:
                vectors, rows = vectors + self._vectors(rows), []
            rows.append(ids)
        vectors = np.array(vectors + self._vectors(rows))
        return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)

    def _tokenize(self, text):
        data, ids = text.encode(), (llama_cpp.llama_token * BATCH_TOKENS)()
        count = llama_cpp.llama_tokenize(
            self.vocabulary, data, len(data), ids, len(ids), True, True
        )
        return ids[:count]

    def _vectors(self, rows):
        self.reset().step(rows, BATCH_TOKENS)
        pooled = (llama_cpp.llama_get_embeddings_seq(self.context, i) for i in range(len(rows)))
        return [np.ctypeslib.as_array(vector, (self.width,)).copy() for vector in pooled]
