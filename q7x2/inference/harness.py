"""The methods that lm-evaluation-harness calls. Importing this needs that package."""

import hashlib
import json
from typing import Any

import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from q7x2.arguments import checked_count
from q7x2.errors import CapacityError, UnsupportedError
from q7x2.inference.generation import generate
from q7x2.inference.scoring import MOST_ROWS, score_pairs
from q7x2.io.progress import progress_bar
from q7x2.models.checks import check_context, check_decoder
from q7x2.models.model import Model
from q7x2.models.taps import EditFunctions
from q7x2.tokenizer import Tokenizer
from q7x2.tokenizer.interface import check_tokenizer, encode_prompt, escaped_chat

_SAMPLING = {"temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed"}


class Adapter(TemplateLM):
    """`harness_model` describes the arguments."""

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        max_length: int | None,
        edit: EditFunctions | None,
        progress: bool,
    ) -> None:
        super().__init__()
        check_decoder(model)
        check_tokenizer(tokenizer)
        length = model.spec.context_length if max_length is None else max_length
        self.max_length = checked_count("max_length", length)
        check_context(model, self.max_length)
        self._model, self._tokenizer, self._edit, self._progress = model, tokenizer, edit, progress

    @property
    def eot_token_id(self) -> int | None:
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int | None:
        """What stands in for an empty context."""
        return self.eot_token_id if self._tokenizer.bos_id is None else self._tokenizer.bos_id

    @property
    def tokenizer_name(self) -> str:
        """The harness keeps rendered prompts under this name, so it follows from the template."""
        return "q7x2-escaped-" + hashlib.sha256(self.chat_template(True).encode()).hexdigest()[:16]

    def chat_template(self, chat_template: bool | str = False) -> str:
        return (chat_template and self._tokenizer.chat_template) or ""

    def apply_chat_template(self, chat_history: list, add_generation_prompt: bool = True) -> str:
        """Without a generation prompt, the model is to go on with the last message."""
        is_open = not add_generation_prompt
        return escaped_chat(self._tokenizer, chat_history, continue_final_message=is_open)

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        """With BOS if the model wants it and the text lacks it. EOS would end the text."""
        return encode_prompt(self._tokenizer, string, add_bos=add_special_tokens is not False)

    def _loglikelihood_tokens(self, requests: list, **_: Any) -> list[tuple[float, bool]]:
        results = self._scores([(context, rest) for _, context, rest in requests])
        for (texts, _, _), result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("loglikelihood", texts, result)
        return results

    def loglikelihood_rolling(self, requests: list, disable_tqdm: bool = False) -> list[float]:
        owners, pairs = [], []
        for number, request in enumerate(requests):
            ids = self.tok_encode(request.args[0], add_special_tokens=False)
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1):
                owners.append(number)
                pairs.append(make_disjoint_window(window))
        totals = [total for total, _ in self._scores(pairs)]
        return np.bincount(np.array(owners, int), totals, len(requests)).tolist()

    def generate_until(self, requests: list, disable_tqdm: bool = False) -> list[str]:
        alike: dict[str, list[int]] = {}
        for number, request in enumerate(requests):
            alike.setdefault(json.dumps(request.args[1], sort_keys=True), []).append(number)
        texts = [""] * len(requests)
        with progress_bar("Generating", len(requests), "replies", self._progress) as bar:
            for numbers in alike.values():
                for start in range(0, len(numbers), MOST_ROWS):
                    batch = numbers[start : start + MOST_ROWS]
                    contexts = [requests[number].args[0] for number in batch]
                    replies = self._replies(contexts, requests[batch[0]].args[1], seed=batch[0])
                    for number, text in zip(batch, replies, strict=True):
                        texts[number] = text
                        self.cache_hook.add_partial("generate_until", requests[number].args, text)
                    bar.update(len(batch))
        return texts

    def _scores(self, pairs: list[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        # The last token of a continuation is only predicted, so it takes no room.
        contexts = [self._fitted(context, len(rest) - 1) for context, rest in pairs]
        rests = [rest for _, rest in pairs]
        totals, is_greedy = score_pairs(self._model, contexts, rests, self._edit, self._progress)
        return list(zip(totals.tolist(), is_greedy.tolist(), strict=True))

    def _replies(self, contexts: list[str], given: dict[str, Any], seed: int) -> list[str]:
        """Batches differ in `seed`, so that repeats of one request are sampled differently."""
        settings = dict(normalize_gen_kwargs(given))
        most, stops = settings.pop("max_gen_toks"), [s for s in settings.pop("until") if s]
        if settings.pop("do_sample", False):
            settings.setdefault("temperature", 1.0)
        if settings.get("num_beams") == 1:
            del settings["num_beams"]
        if unknown := sorted(settings.keys() - _SAMPLING):
            raise UnsupportedError(f"The task generates with {unknown}, which q7x2 lacks.")
        settings["seed"] = settings.get("seed", 0) << 32 | seed
        prompts = [self._fitted(self.tok_encode(context), most) for context in contexts]
        settings |= {"stop_strings": stops, "tokenizer": self._tokenizer, "edit": self._edit}
        return [reply.text or "" for reply in generate(self._model, prompts, most, **settings)]

    def _fitted(self, context: list[Any], room: int) -> list[Any]:
        """The end of a context, so that `room` more tokens fit."""
        if room >= self.max_length:
            raise CapacityError(
                f"{room} tokens leave no room for a context within max_length={self.max_length}."
            )
        return (context or [self.prefix_token_id])[room - self.max_length :]
