"""The bounds within which a scheduler fills its steps."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    page_tokens: int
    max_model_len: int
    max_num_seqs: int
    max_step_tokens: int
    max_step_scored: int = 64
    """Prompt logprobs need a row of logits for each position, which is far larger than its activations."""
    max_chunk_pairs: int = 2**25
    """Bounds chunk length times context, because macOS kills GPU work that runs for seconds on end."""
    prefix_caching: bool = True
    step_seconds: float | None = None
    """How long reading prompts may hold up a stream."""
    even_depth_tokens: int = 4096
    """The depth at which attention costs a token as much as the weights do."""
    lookup_guesses: bool = False
    draft_model: bool = False

    @property
    def max_step_sampled(self) -> int:
        """A step with guesses scores no prompt, so they take over the scratch of that."""
        return self.max_num_seqs + min(self.max_step_scored, 16)
