"""Collects one answer as it arrives, and works out its figures."""

from dataclasses import dataclass

from mlxserve.launcher.client import WHOLE_ENDINGS, StreamChunk, StreamUsage


@dataclass(slots=True)
class Answer:
    asked_at: float
    content: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    usage: StreamUsage | None = None
    first_text_at: float | None = None
    last_text_at: float = 0.0

    def add(self, chunk: StreamChunk, now: float) -> tuple[str, str]:
        """Returns the new reasoning and the new content."""
        self.usage = chunk.usage or self.usage
        reasoning = content = ""
        for choice in chunk.choices or ():
            self.finish_reason = choice.finish_reason or self.finish_reason
            if delta := choice.delta:
                reasoning += delta.reasoning_content or delta.reasoning or ""
                content += delta.content or ""
        if reasoning or content:
            self.reasoning += reasoning
            self.content += content
            self.last_text_at = now
            if self.first_text_at is None:
                self.first_text_at = now
        return reasoning, content

    def figures(self, context_tokens: int | None) -> str:
        """Describe the answer's speed. Counts are the endpoint's, as a chunk may hold several tokens."""
        parts = []
        if self.usage:
            generated_tokens = self.usage.completion_tokens
            parts.append(f"{generated_tokens:,} token{'' if generated_tokens == 1 else 's'}")
            parts.append(f"{self._tokens_per_second(generated_tokens):,.1f} tok/s")
        if self.first_text_at is not None:
            parts.append(f"first token {self.first_text_at - self.asked_at:.2f} s")
        if self.usage:
            used_tokens = self.usage.prompt_tokens + self.usage.completion_tokens
            share = f"/{context_tokens:,} ({used_tokens / context_tokens:.0%})" if context_tokens else ""
            parts.append(f"context {used_tokens:,}{share}")
        return " · ".join(parts)

    def _tokens_per_second(self, generated_tokens: int) -> float:
        if self.first_text_at is None:
            return 0.0
        # The wait for the first token is prefill. It counts only when the answer came in one piece.
        if generated_tokens > 1 and self.last_text_at > self.first_text_at:
            return (generated_tokens - 1) / (self.last_text_at - self.first_text_at)
        return generated_tokens / (self.last_text_at - self.asked_at)

    def fills(self, context_tokens: int | None) -> bool:
        used_tokens = self.usage.prompt_tokens + self.usage.completion_tokens if self.usage else 0
        return context_tokens is not None and 0 < context_tokens <= used_tokens

    def why_cut(self, context_tokens: int | None) -> str | None:
        if self.finish_reason in WHOLE_ENDINGS:
            return None
        if self.finish_reason != "length":
            return f"The answer was cut short by the endpoint ({self.finish_reason})."
        if self.fills(context_tokens):
            return "The answer was cut short: the context is full. /clear makes room."
        return "The answer was cut short by the token limit. /set max_tokens changes it."
