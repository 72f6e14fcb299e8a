"""Works out what a model is and what it can do from its headers, without its tokenizer or its weights."""

import hashlib
import math
import re
from collections.abc import Iterator

from mlxserve.catalog.examine import ModelHeaders, explained, read_model_headers
from mlxserve.checkpoint.compat.config import CompatConfig
from mlxserve.checkpoint.encoder import EncoderConfig
from mlxserve.checkpoint.files import read_text
from mlxserve.checkpoint.gguf import text_assets as gguf
from mlxserve.checkpoint.safetensors import is_embedder
from mlxserve.checkpoint.text.assets import ListedTokens, TextSummary, read_text_summary
from mlxserve.checkpoint.text.fill_marks import find_fill_marks
from mlxserve.checkpoint.vision.opening import find_tower
from mlxserve.core.request import Sampling
from mlxserve.core.settings import EngineSettings
from mlxserve.launcher.settings.flags import ServerFlags
from mlxserve.server.model import Capability, ModelDescription
from mlxserve.text.codec import thinks

_QUANTISERS_OWN = re.compile(r"[._](scales|biases|scale_inv)$")


def describe(settings: EngineSettings, flags: ServerFlags) -> tuple[ModelDescription, TextSummary]:
    """Raises UserError for a model that cannot run."""
    with explained(path := settings.model_path):
        headers = read_model_headers(path, flags.hf_overrides)
        config, fields = headers.config, headers.gguf_fields
        if isinstance(config, EncoderConfig):
            text = TextSummary(None, Sampling(), "", {})
        else:
            text = gguf.read_text_summary(fields) if fields else read_text_summary(path, flags.hf_overrides)
        files = {each: each.stat() for each in sorted({entry.path for entry in headers.tensors.values()})}
        identity = [(str(each), status.st_size, status.st_mtime_ns) for each, status in files.items()]
        architecture, context_tokens, hidden_size = _dimensions(headers)
        description = ModelDescription(
            runner="encoder"
            if isinstance(config, EncoderConfig)
            else "compat"
            if isinstance(config, CompatConfig)
            else "paged",
            capabilities=tuple(_capabilities(settings, headers, text, flags)),
            architecture=architecture,
            format="gguf" if fields else "safetensors",
            quantization=f"{flags.quantize}-bit" if flags.quantize else headers.quantization or "",
            parameters=_parameters(headers),
            size_bytes=sum(status.st_size for status in files.values()),
            context_tokens=min(filter(None, (context_tokens, flags.max_model_len)), default=0),
            hidden_size=hidden_size,
            modified_at=max((status.st_mtime for status in files.values()), default=0),
            digest=hashlib.sha256(repr(identity).encode()).hexdigest(),
        )
    return description, text


def _dimensions(headers: ModelHeaders) -> tuple[str, int, int]:
    """Return the architecture, the context and the hidden size. A size that is not known is 0."""
    if not isinstance(config := headers.config, CompatConfig):
        name = headers.gguf_fields.text("general.architecture") if headers.gguf_fields else config.model_type
        return name, config.max_position_embeddings, config.hidden_size

    def size(*keys: str) -> int:
        return next((value for value in map(config.text_values.get, keys) if type(value) is int), 0)

    context_tokens = size("max_position_embeddings", "n_positions", "max_seq_len")
    return str(config.values["model_type"]), context_tokens, size("hidden_size", "n_embd", "d_model")


def _parameters(headers: ModelHeaders) -> int:
    return sum(
        math.prod(entry.shape) * (32 if entry.dtype == "U32" else headers.packed_bits) // headers.packed_bits
        for name, entry in headers.tensors.items()
        if not _QUANTISERS_OWN.search(name)
    )


def _capabilities(
    settings: EngineSettings, headers: ModelHeaders, text: TextSummary, flags: ServerFlags
) -> Iterator[Capability]:
    path, config, fields = settings.model_path, headers.config, headers.gguf_fields
    if isinstance(config, EncoderConfig):
        yield "rerank" if config.is_cross_encoder else "embedding"
        return
    pools = (
        fields.get(f"{fields.get('general.architecture')}.pooling_type")
        if fields
        else is_embedder(path, headers.tensors)
    )
    if pools and not isinstance(config, CompatConfig):
        yield "embedding"
        return
    yield "completion"
    # Tools work with any template, since the server writes what a template cannot.
    if template := read_text(flags.chat_template) if flags.chat_template else text.chat_template:
        yield "tools"
        if thinks(template, flags.reasoning_parser):
            yield "thinking"
        if find_tower(settings, config):
            yield "vision"
    if find_fill_marks(gguf.listed_tokens(fields) if fields else ListedTokens(path)):
        yield "insert"
