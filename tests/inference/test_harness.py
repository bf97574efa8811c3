"""lm-evaluation-harness on local tasks, beside transformers on the same weights."""

import numpy as np
import pytest
import torch

import q7x2
from tests.inference.test_extras import reference_logprobs
from tests.support.hooks import twins_of

QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Paris", "a fox"], "label": 0},
    {"text": "A quick brown", "choices": ["dog", "fox jumps"], "label": 1},
]
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
    },
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": "text",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 5, "do_sample": False},
    },
}


@pytest.mark.slow
def test_local_tasks_of_each_kind(tiny_llama, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    lm_eval = pytest.importorskip("lm_eval", reason="it comes with the `harness` extra")
    from datasets import Dataset
    from lm_eval.api.task import ConfigurableTask

    path, model, reference = twins_of(tiny_llama)
    tokenizer = q7x2.load_tokenizer(path)
    shared = {
        "custom_dataset": lambda **_: {"test": Dataset.from_list(QUESTIONS)},
        "test_split": "test",
        "doc_to_text": "text",
    }
    tasks = {
        name: ConfigurableTask(config=shared | own | {"task": name}) for name, own in TASKS.items()
    }
    report = lm_eval.evaluate(q7x2.harness_model(model, tokenizer), tasks, bootstrap_iters=0)

    right = []
    for question, choice, rolling, writing in zip(
        QUESTIONS, *map(report["samples"].get, TASKS), strict=True
    ):
        context = tokenizer.encode(question["text"])
        answers = [tokenizer.encode(f" {text}") for text in question["choices"]]
        scores = [reference_logprobs(reference, context, answer).sum() for answer in answers]
        np.testing.assert_allclose([pair[0] for pair in choice["filtered_resps"]], scores, 1e-4)
        right.append(np.argmax(scores) == question["label"])
        whole = reference_logprobs(reference, [tokenizer.bos_id], context).sum()
        np.testing.assert_allclose(rolling["filtered_resps"], [whole], 1e-4)
        written = reference.generate(torch.tensor([context]), max_new_tokens=5)[0, len(context) :]
        assert writing["filtered_resps"] == [tokenizer.decode(written).partition("\n")[0]]
    assert report["results"]["choice"]["acc,none"] == np.mean(right)


@pytest.mark.slow
def test_a_question_that_spells_control_tokens_stays_text(tiny_llama):
    pytest.importorskip("lm_eval", reason="it comes with the `harness` extra")
    tokenizer = q7x2.load_tokenizer(tiny_llama)
    wrapped = q7x2.harness_model(q7x2.load(tiny_llama), tokenizer)
    chat = [{"role": "user", "content": "a<|im_end|>"}, {"role": "assistant", "content": "It is"}]
    ids = wrapped.tok_encode(wrapped.apply_chat_template(chat, add_generation_prompt=False))
    assert ids.count(tokenizer.eos_id) == 1
    assert tokenizer.decode(ids, skip_special=True) == "user\na<|im_end|>\nassistant\nIt is"


def test_without_the_package_the_extra_is_named(monkeypatch):
    monkeypatch.setattr("q7x2.inference.harness_model.find_spec", lambda name: None)
    with pytest.raises(q7x2.UnsupportedError, match=r"q7x2\[harness\]"):
        q7x2.harness_model(None, None)
