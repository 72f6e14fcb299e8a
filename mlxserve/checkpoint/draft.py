"""Whether one model can guess for another, and how it is loaded for that."""

from collections.abc import Mapping
from dataclasses import replace

from mlxserve.checkpoint.checkpoint import Checkpoint, TensorEntry
from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.weight_sizes import is_quantised, stored_tensors
from mlxserve.core.errors import UserError
from mlxserve.core.settings import EngineSettings


def draft_settings(
    config: ModelConfig, tensors: Mapping[str, TensorEntry] | None, settings: EngineSettings
) -> EngineSettings:
    """The served model's, but a draft model that is quantised already stays as it is."""
    return (
        replace(settings, quantize_bits=None) if is_quantised(stored_tensors(config, tensors)) else settings
    )


def check_draft(served: Checkpoint, draft: Checkpoint) -> None:
    """Control tokens may differ, as between two releases of a family. They only cost a guess."""
    ours, theirs = served.text.tokenizer, draft.text.tokenizer
    added = ours.get_added_tokens_decoder().keys() | theirs.get_added_tokens_decoder().keys()
    words = (token for token in range(served.text.vocab_size) if token not in added)
    differing = next((t for t in words if ours.id_to_token(t) != theirs.id_to_token(t)), None)
    if differing is not None:
        cause = f"token {differing} is {theirs.id_to_token(differing)!r}, not {ours.id_to_token(differing)!r}"
    elif draft.config.vocab_size < served.text.vocab_size:
        cause = f"it knows {draft.config.vocab_size:,} tokens, not {served.text.vocab_size:,}"
    else:
        return
    raise UserError(
        f"--draft-model {draft.path} has another tokenizer than {served.path}: {cause}. "
        "Choose a small model of the same family."
    )
