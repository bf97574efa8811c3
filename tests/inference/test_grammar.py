"""Replies that fit a schema, as `jsonschema` judges them."""

import json

import jsonschema
import pytest

import q7x2
from tests.support import vocabularies
from tests.support.tiny import write_tiny_model


def record(**properties):
    closed = {"required": [*properties], "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


SCHEMAS = [
    record(größe={"enum": ["klein", "groß", "大", "🙂", None]}, sure={"type": "boolean"}),
    record(
        who=record(name={"type": "string", "minLength": 2, "maxLength": 5}),
        scores={
            "type": "array",
            "items": {"type": "integer", "minimum": -7, "exclusiveMaximum": 120},
            "minItems": 1,
            "maxItems": 3,
        },
    ),
    {"type": "string", "pattern": "^[а-я]{2,4} [一-龥]$"},
    {"type": "integer", "minimum": 3, "maximum": 999},
]


@pytest.mark.parametrize("kind", ["gpt-2", pytest.param("llama2", marks=pytest.mark.slow)])
def test_200_replies_of_a_random_model_are_valid(kind, tmp_path):
    """The model has more rows than its byte-level or SentencePiece vocabulary has tokens."""
    folder = write_tiny_model(tmp_path, "llama", vocab_size=620)
    vocabularies.save(kind, folder)
    model, tokenizer = q7x2.load(folder), q7x2.load_tokenizer(folder)
    prompts, schemas = [[5, 6]] * 200, SCHEMAS * 50
    replies = q7x2.generate(model, prompts, 150, 1.0, tokenizer=tokenizer, schema=schemas, slots=16)
    assert {reply.finish_reason for reply in replies} == {"stop"}
    for reply, schema in zip(replies, schemas, strict=True):
        jsonschema.validate(json.loads(reply.text), schema)
    assert len({reply.text for reply in replies}) > 100


@pytest.fixture(scope="module")
def generate(tiny_llama):
    model, tokenizer = q7x2.load(tiny_llama), q7x2.load_tokenizer(tiny_llama)
    return lambda *args, **more: q7x2.generate(model, *args, tokenizer=tokenizer, **more)


@pytest.mark.slow
def test_a_schema_binds_its_own_reply_and_only_it_or_the_budget_ends_that(generate, tiny_llama):
    free, bound = generate([[5], [6]], 60, stop_tokens=(), schema=[None, SCHEMAS[0]])
    assert free == generate([[5]], 60, stop_tokens=())[0]
    (alone,) = generate([[6]], len(bound), schema=SCHEMAS[0], stop_strings=",")
    assert (alone, alone.finish_reason) == (bound, "stop")
    (cut,) = generate([[6]], 4, schema=SCHEMAS[0])
    assert (cut, cut.finish_reason) == (bound[:4], "length")
    chat = q7x2.Chat(q7x2.load(tiny_llama), q7x2.load_tokenizer(tiny_llama), schema=SCHEMAS[0])
    for text in ("Hi", "Again"):
        jsonschema.validate(json.loads(chat.send(text)), SCHEMAS[0])


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "strin"}, "Invalid type: strin"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "string", "format": "colour"}, "Unknown format: colour"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
        ({"$ref": "other.json"}, "other.json"),
        ({"const": {1, 2}}, "not JSON"),
        ('{"type": "object"}', "JSON object.*not str"),
        ([{}, {}], "1 prompts, but 2 schemas"),
    ],
)
def test_a_wrong_schema_is_refused_by_name(generate, schema, message):
    with pytest.raises(q7x2.ArgumentError, match=message):
        generate([[5]], schema=schema)
