"""Chat templates with the habits of published ones."""

# Like Qwen3's: reasoning in its own field, tools as JSON, and only a string as content.
THINKING = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}"
    "<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content if m.content is string }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Like gpt-oss's, it refuses channels in the content.
HARMONY = (
    "{% for m in messages %}{% if m.role == 'assistant' %}"
    "{{ raise_exception('Use thinking') if '<|channel|>' in m.content }}"
    "{% if m.thinking and loop.last %}<|start|>assistant<|channel|>analysis<|message|>"
    "{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>{% else %}"
    "<|start|>{{ m.role }}<|message|>{{ m.content | tojson if m.role == 'tool' else m.content }}"
    "<|end|>{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
# Like Idefics3's.
ONLY_PARTS = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}{{ part.text }}{% endfor %}"
    "</s>\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
# It builds its tokens from the role as Zephyr's does, and cuts a switch out as SmolLM3's does.
EDITING = (
    "{{ bos_token }}{% for m in messages %}{{ '<|' + m.role + '|>' }}"
    "{{ m.content.replace('/no_think', '') | trim }}{{ eos_token }}{% endfor %}"
)
