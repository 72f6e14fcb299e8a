"""Describes a whole model: its layers, what stands around them, and how its files name its tensors."""

import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace

from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.layer_spec import AttentionConfig, DeltaShape, LayerSpec, MoeConfig, RopeConfig
from mlxserve.checkpoint.quantization import MlxScheme
from mlxserve.checkpoint.shard import Shard
from mlxserve.core.errors import UserError

_LAYER_NUMBER = re.compile(r"(?:^|layers\.|^blk\.)(\d{1,9})\.")
_KEYS_AND_VALUES = re.compile(r"\.(self_attn\.([kv]_proj|k_norm)|attn_([kv]|k_norm))\.")


@dataclass(frozen=True)
class TensorRules:
    """Says where a family's files differ from the names and the layout that the decoder asks for.

    The decoder asks by the names that mlx-lm gives Qwen3 and Qwen3-MoE.
    """

    unused: re.Pattern[str] | None = None
    """This finds the tensors that text generation does without, such as a vision tower's."""
    safetensors_name: Callable[[str, Container[str]], str] | None = None
    """This renames a module, given the names of the stored tensors."""
    centred_norms: re.Pattern[str] | None = None
    """This finds the norms that transformers stores less one. Converters add the one."""
    is_known_original: bool = False
    """Whether the norms are known to be centred, although these tensors alone do not show it."""
    joins_recurrent_inputs: bool = False
    """Whether the maker stores a recurrent layer's four input projections as two, qkvz and ba."""
    interleaves_experts: bool = False
    """Whether the maker alternates the experts' gates and ups, and stores unquantised experts transposed."""
    may_transpose_experts: bool = False
    """Whether the maker stores a stack of experts with its inputs before its outputs, as its shape shows."""
    gguf_names: Mapping[str, str] = field(default_factory=dict, hash=False)
    """These are GGUF's names for modules in a layer, beside or in place of those in gguf/names.py."""
    gguf_interleaves_rope: bool = False
    """Whether GGUF's RoPE turns rows 2i and 2i + 1 of a head, where ours turns i and i + head_size / 2."""
    has_tiled_values: bool = False
    """Whether a recurrent layer has the first value head of every key first, then the second, and so on."""


@dataclass(frozen=True)
class ModelConfig:
    """Describes a model that the paged runner can serve. A file in families/ makes it."""

    model_type: str
    """This is for messages, and finds the vision tower. Other code reads the layers and the rules instead."""
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    max_position_embeddings: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    tensor_rules: TensorRules
    embedding_multiplier: float = 1.0
    logits_multiplier: float = 1.0
    logit_cap: float | None = None
    """The logits become cap * tanh(logits / cap)."""
    overflows_float16: bool = False
    fp8_block: tuple[int, int] | None = None
    """This many outputs and inputs share one scale, in a block-scaled FP8 checkpoint."""
    shard: Shard | None = None
    """This is set when there are several ranks. The layers' heads and widths are then this rank's."""
    mtp_layer: LayerSpec | None = None
    """An MTP head of this model has this layer. Only the tensors say whether there is one."""
    is_mtp_head: bool = False
    """Whether this describes such a head, which has no embedding and no output head of its own."""
    # These two only size a model whose tensors are not at hand. Loading goes by the tensors.
    scheme: MlxScheme | None = field(default=None, compare=False)
    stores_float32: bool = field(default=False, compare=False)

    @property
    def attentions(self) -> list[AttentionConfig]:
        """There is one for each layer that attends. At least one has no window, and all windows are alike."""
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionConfig)]

    @property
    def recurrences(self) -> list[DeltaShape]:
        """There is one for each layer that keeps a state."""
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, DeltaShape)]

    @property
    def moes(self) -> list[MoeConfig]:
        """There is one for each layer that has experts."""
        return [layer.mlp for layer in self.layers if isinstance(layer.mlp, MoeConfig)]

    @property
    def state_bytes(self) -> int:
        """One sequence holds this much, beside its pages."""
        return sum(shape.state_bytes for shape in self.recurrences)

    def kv_bytes_per_token(self, element_bytes: int, int8_kv: bool = False) -> int:
        """Return what a token adds for good, which leaves out the layers with a window."""
        return sum(
            each.bytes_per_token(element_bytes, int8_kv) for each in self.attentions if not each.window_tokens
        )

    def window_bytes_per_token(self, element_bytes: int, int8_kv: bool = False) -> int:
        """Return what a token takes for as long as it is within the window."""
        return sum(
            each.bytes_per_token(element_bytes, int8_kv) for each in self.attentions if each.window_tokens
        )

    @property
    def window_tokens(self) -> int:
        return max(attention.window_tokens for attention in self.attentions)

    def layer_of(self, name: str) -> LayerSpec | None:
        """Return the layer that a module or a tensor belongs to, by its name in either format."""
        number = _LAYER_NUMBER.search(name)
        return self.layers[int(number[1])] if number and int(number[1]) < len(self.layers) else None

    def attention_of(self, name: str) -> AttentionConfig | None:
        """Return the attention of the layer that a module or a tensor belongs to, if it has any."""
        layer = self.layer_of(name)
        return layer.mixer if layer and isinstance(layer.mixer, AttentionConfig) else None

    def is_unused(self, tensor: str) -> bool:
        """Return whether the files may hold this tensor although the decoder does not ask for it."""
        # GGUF numbers the layers that predict further tokens after the others.
        if tensor.startswith("blk.") and _LAYER_NUMBER.match(tensor) and self.layer_of(tensor) is None:
            return True
        attention = self.attention_of(tensor)
        if attention and attention.kv_layer is not None and _KEYS_AND_VALUES.search(tensor):
            return True
        if self.tie_word_embeddings and is_output_head(tensor):
            return True
        unused = self.tensor_rules.unused
        return tensor.endswith("rotary_emb.inv_freq") or bool(unused and unused.search(tensor))

    def with_rope(self, change: Callable[[AttentionConfig], RopeConfig]) -> "ModelConfig":
        """Return the config with the RoPE that `change` gives. A window's own RoPE stays as it is."""
        usual = {each.rope for each in self.attentions if not each.window_tokens}

        def changed(layer: LayerSpec) -> LayerSpec:
            if not isinstance(layer.mixer, AttentionConfig) or layer.mixer.rope not in usual:
                return layer
            return replace(layer, mixer=replace(layer.mixer, rope=change(layer.mixer)))

        return replace(
            self,
            layers=tuple(map(changed, self.layers)),
            mtp_layer=self.mtp_layer and changed(self.mtp_layer),
        )


def require_full_attention(config: ModelConfig, fields: Fields) -> None:
    """Refuse a model that has no pool of the usual kind, by whose pages the budget counts."""
    if all(attention.window_tokens for attention in config.attentions):
        raise fields.unsupported("a sliding window in every layer")


def is_output_head(tensor: str) -> bool:
    return tensor.removeprefix("language_model.").startswith("lm_head.")


def only_a_head(origin: str) -> UserError:
    return UserError(
        f"{origin} belongs to an MTP head, which is no model. Give it to its model as --draft-model."
    )
