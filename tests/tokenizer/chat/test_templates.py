import time
import tracemalloc

import pytest
from transformers import AutoTokenizer

from q7x2.errors import ArgumentError, SourceError, UnsupportedError
from tests.support.vocabularies import from_folder, from_gguf, save

CHAT = [{"role": "user", "content": " Héllo <b> "}, {"role": "assistant", "content": "a</think>b"}]
TOOLS = [{"name": "look", "parameters": {"z": [1, 2.5, None], "a": "é<"}}]


def with_template(template):
    vocabulary = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["<unk>"]}
    return from_gguf(vocabulary | {"tokenizer.chat_template": template})


@pytest.mark.parametrize(
    "template",
    [
        "{{ bos_token }}\n  {% for m in messages %}\n  {{ m.role + ': ' ~ m['content'] | trim }}\n"
        "  {% endfor %}\n{{ eos_token if add_generation_prompt }}\n",
        "{{ tools | tojson }}{{ tools[0] | tojson(indent=2) }}{{ documents is none }}",
        "{% for m in messages[::-1] if m.role %}{% if loop.first %}{% continue %}{% endif %}"
        "{% generation %}{{ m.content }}{% endgeneration %}{% break %}{% endfor %}",
        "{% set ns = namespace(all=[]) %}{% for m in messages %}"
        "{% set ns.all = ns.all + [m.content.split('</think>')[-1].lstrip()] %}{% endfor %}"
        "{{ ', '.join(ns.all) | replace('b', 'c') | indent(2, true) }}{{ ns.all | length % 2 }}",
        "{{ messages | selectattr('role', 'eq', 'user') | map(attribute='content') | join('|') }}"
        "{{ 'Role: {} {n:>4}'.format('x', n=2 ** 3) }}{{ '%s=%03d' % ('a', 7) }}{{ '-' * 3 }}",
        "{% macro show(x) %}{% if x is mapping %}"
        "{% for k, v in x | dictsort %}{{ k }}({{ show(v) }})"
        "{% endfor %}{% else %}{{ x }}{% endif %}{% endmacro %}{{ show(tools[0]) }}"
        "{% set year %}{{ strftime_now('%Y') }}{% endset %}{{ year }}{{ missing | default(1) }}"
        "{% for k, v in tools[0].items() %}{{ loop.cycle(k, v) }}{% endfor %}",
    ],
    ids=range(6),
)
def test_rendering_equals_transformers(template, tmp_path):
    save("gpt-2", tmp_path, chat_template=template, tokenizer_class="PreTrainedTokenizerFast")
    tools = TOOLS if "tools" in template else None
    expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        CHAT, tools=tools, add_generation_prompt=True, tokenize=False
    )
    assert from_folder(tmp_path).render_chat(CHAT, tools=tools) == expected


@pytest.mark.parametrize("template", ["{{ bos_token }}Hello", "Hello"])
def test_bos_comes_once(template, tmp_path):
    oracle = save("llama-bpe", tmp_path, chat_template=template)
    assert from_folder(tmp_path).encode_chat(CHAT) == oracle.encode("Hello").ids


def test_limits_grow_with_the_conversation():
    tokenizer = with_template(
        "{% set ns = namespace(text='') %}{% for m in messages %}"
        "{% set ns.text = ns.text + m.content.strip() + '\n' %}{% endfor %}{{ ns.text }}"
    )
    messages = [{"role": "user", "content": "x" * 999} for _ in range(1000)]
    assert len(tokenizer.render_chat(messages)) == 1_000_000


@pytest.mark.parametrize(
    ("template", "messages", "error", "cause"),
    [
        ("", CHAT, UnsupportedError, "no chat template"),
        ("x", "Hello", ArgumentError, "must be a list"),
        ("x", ["Hello"], ArgumentError, "Each message"),
        ("{{ raise_exception('Roles must alternate') }}", CHAT, ArgumentError, "must alternate"),
        ("{{ messages[0].content + 1 }}", CHAT, ArgumentError, "failed on these messages"),
        ("{% if %}", CHAT, SourceError, "not valid Jinja"),
        ("{{ messages.__class__.__name__ }}", CHAT, SourceError, "unsafe"),
        ("{{ messages.pop() }}", CHAT, SourceError, "unsafe"),
        ("{{ (1).to_bytes(999999999) }}", CHAT, SourceError, "unsafe"),
    ],
)
def test_failures_name_their_cause(template, messages, error, cause):
    with pytest.raises(error, match=cause):
        with_template(template).render_chat(messages)


def repeated(start, step):
    loop = f"{{% for _ in range(99) %}}{{% set ns.x = {step} %}}{{% endfor %}}"
    return f"{{% set ns = namespace(x={start}) %}}{loop}{{{{ ns.x }}}}"


RUNAWAY = {
    "long": "x" * 200_000,
    "many tokens": "{{a}}" * 20_000,
    "deep": "{{" + "(" * 2000 + "1" + ")" * 2000 + "}}",
    "nested loops": "{% set r = range(99999) %}" + "{% for _ in r %}" * 3 + "{% endfor %}" * 3,
    "output": "{% for _ in range(99999) %}" + "x" * 1000 + "{% endfor %}",
    "buffered": "{% set s %}{% for _ in range(99999) %}" + "x" * 9999 + "{% endfor %}{% endset %}",
    "recursion": "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "string times": "{{ 'x' * 999999999 }}",
    "times list": "{{ 999999999 * [0] }}",
    "power": "{{ 9 ** 999999999 }}",
    "squaring": repeated(3, "ns.x * ns.x"),
    "adding": repeated("'x'", "ns.x + ns.x"),
    "concatenating": repeated("'x'", "ns.x ~ ns.x"),
    "sharing": repeated("'x'", "[ns.x, ns.x]"),
    "escaping": repeated("'\"'", "ns.x | tojson"),
    "center": "{{ 'x' | center(999999999) }}",
    "mapped": "{{ range(9999) | map('center', 99999) | list }}",
    "ljust": "{{ 'x'.ljust(999999999) }}",
    "indent": "{{ ('\n' * 9999) | indent(99999, blank=true) }}",
    "tojson": "{{ [[1]] | tojson(indent=999999999) }}",
    "batch": "{{ [1] | batch(999999999, 0) | list }}",
    "percent": "{{ '%999999999d' % 1 }}",
    "percent star": "{{ '%*d' | format(999999999, 1) }}",
    "format": "{{ '{:999999999}'.format(1) }}",
    "nested format": "{{ '{:{}}'.format(1, '999999999') }}",
    "replace": "{{ ('x' * 99999).replace('x', 'y' * 99999) }}",
    "replace by name": "{{ ('x' * 99999) | replace(new='y' * 99999, old='') }}",
    "join": "{{ range(99999) | join('x' * 99999) }}",
    "join method": "{{ ('x' * 99999).join('y' * 99999) }}",
}


@pytest.mark.parametrize("name", RUNAWAY)
def test_runaway_templates_are_stopped_quickly_in_little_memory(name):
    tokenizer = with_template(RUNAWAY[name])
    tracemalloc.start()
    start = time.thread_time()
    try:
        with pytest.raises(SourceError, match="passes the limit"):
            tokenizer.render_chat(CHAT)
        seconds, (_, peak) = time.thread_time() - start, tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert seconds < 3  # tracing memory is several times slower
    assert peak < 32e6
