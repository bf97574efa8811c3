"""Label each line of a file of texts, with replies that fit a schema. Needs the extra `grammar`.

python examples/label_texts.py [SOURCE [TEXTS.txt]] > labels.jsonl

For a long file, `q7x2 generate --input` does the same in bounded memory, and resumes after a kill.
"""

import json
import sys
from pathlib import Path

import q7x2

source = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-1.7B-Instruct"
texts = ["The soup was cold.", "Our waiter was a delight.", "Far too dear for what you get."]
if len(sys.argv) > 2:
    texts = Path(sys.argv[2]).read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")

schema = {
    "type": "object",
    "properties": {
        "topic": {"enum": ["food", "service", "price"]},
        "sentiment": {"enum": ["positive", "negative"]},
    },
    "required": ["topic", "sentiment"],
    "additionalProperties": False,
}
# The schema only rules tokens out, so the prompt must say what is wanted. All prompts begin with
# this message, which is therefore prefilled once.
system = f"Label the restaurant review. Answer with JSON in this schema: {json.dumps(schema)}"

model, tokenizer = q7x2.load(source, precision="fast"), q7x2.load_tokenizer(source)
chats = [[{"role": "system", "content": system}, {"role": "user", "content": x}] for x in texts]
prompts = [tokenizer.encode_chat(chat) for chat in chats]
replies = q7x2.generate(model, prompts, max_new_tokens=64, tokenizer=tokenizer, schema=schema)
for text, reply in zip(texts, replies, strict=True):
    print(json.dumps({"text": text, **json.loads(reply.text)}))
