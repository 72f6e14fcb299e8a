"""Describes the model under test, and finds out by first requests how it must be asked."""

import itertools
import secrets
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel, ValidationError

from mlxserve.cli.bench.client import RefusedError, Stream, TimedClient
from mlxserve.cli.bench.prompts import WORDS, random_words
from mlxserve.cli.bench.reply import Reply
from mlxserve.core.errors import UserError
from mlxserve.launcher.client import ModelCard

_WARM_UP_TOKENS = 4
_LISTED_MODELS = 10


class _Card(ModelCard):
    owned_by: str | None = None


class _Cards(BaseModel):
    data: list[_Card]


@dataclass(frozen=True)
class BenchTarget:
    endpoint: TimedClient
    model: str
    context_tokens: int | None = None
    is_mlxserve: bool = False
    chat_only: bool = False
    takes_extensions: bool = True
    """Whether it lets pass fields that are not OpenAI's. It may still ignore them."""
    tokens_per_word: float = 1
    overhead_tokens: float = 0
    """What a BOS or a chat template adds."""
    second_endpoint: TimedClient | None = None
    """The same server with another key, for which it is another client."""

    def words(self, seed: str, prompt_tokens: int) -> str:
        """Return a prompt of about so many tokens. It is text, because not every server takes token ids."""
        return random_words(
            seed, max(1, round((prompt_tokens - self.overhead_tokens) / self.tokens_per_word))
        )

    def complete(self, prompt: str | list[str], max_tokens: int, temperature: float = 0) -> Stream:
        """Asks for exactly `max_tokens`, where the server can be told so. A chat takes only one prompt."""
        fields: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature}
        if self.takes_extensions:
            fields["ignore_eos"] = True
        if self.chat_only and isinstance(prompt, str):
            return self._stream("chat/completions", fields | _message(prompt))
        return self._stream("completions", fields | {"prompt": prompt})

    def chat(self, text: str, max_tokens: int, temperature: float, seed: int) -> Stream:
        fields = _message(text) | {"max_tokens": max_tokens, "temperature": temperature}
        if temperature:
            fields["seed"] = seed
        if self.takes_extensions:
            # Or a thinking model would spend the whole answer before it starts the task.
            fields["chat_template_kwargs"] = {"enable_thinking": False}
        return self._stream("chat/completions", fields)

    def _stream(self, path: str, fields: dict[str, Any]) -> Stream:
        options = {"include_usage": True} | (
            {"continuous_usage_stats": True} if self.takes_extensions else {}
        )
        envelope = {"model": self.model, "stream": True, "stream_options": options}
        return Stream(self.endpoint, path, envelope | fields)


def _message(text: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}]}


def probe(endpoint: TimedClient, model: str | None) -> BenchTarget:
    """Find out how to ask this model, which also warms the server up."""
    named = _find_model(endpoint, model)
    refusals = []
    for chat_only, takes_extensions in itertools.product((False, True), (True, False)):
        target = replace(named, chat_only=chat_only, takes_extensions=takes_extensions)
        try:
            one = _warm_up(target, f" {WORDS[0]}")
        except RefusedError as refusal:
            refusals.append(str(refusal))
            continue
        many = _warm_up(
            target, "".join(f" {word}" for word in secrets.SystemRandom().sample(WORDS, len(WORDS)))
        )
        per_word = (many.prompt_tokens - one.prompt_tokens) / (len(WORDS) - 1)
        if per_word <= 0:
            raise UserError(f"{endpoint.url} does not count the tokens of prompts, so it cannot be measured.")
        return replace(target, tokens_per_word=per_word, overhead_tokens=one.prompt_tokens - per_word)
    raise UserError(f"{refusals[-1]} Check --url and --model.")


def _warm_up(target: BenchTarget, prompt: str) -> Reply:
    with target.complete(prompt, _WARM_UP_TOKENS) as stream:
        return stream.reply()


def _find_model(endpoint: TimedClient, name: str | None) -> BenchTarget:
    try:
        cards = _Cards.model_validate_json(endpoint.get("models")).data
    except (RefusedError, ValidationError):
        cards = []
    if name is None:
        if not cards:
            raise UserError(f"{endpoint.url} lists no model. Check --url, or name one with --model.")
        # Some servers list every model on their disk, and load the one that a request names.
        if len(cards) > 1:
            names = ", ".join(card.id for card in cards[:_LISTED_MODELS])
            raise UserError(f"{endpoint.url} lists {len(cards)} models ({names}). Choose one with --model.")
        name = cards[0].id
    for card in cards:
        if card.id == name or len(cards) == 1:
            return BenchTarget(endpoint, name, card.max_model_len, card.owned_by == "mlxserve")
    return BenchTarget(endpoint, name)
