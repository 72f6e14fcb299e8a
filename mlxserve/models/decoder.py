"""Runs the decoder of every family, as its layer specs describe it, on a flat [tokens, hidden] batch."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from mlxserve.checkpoint.config import ModelConfig
from mlxserve.checkpoint.layer_spec import AttentionConfig, MlpConfig
from mlxserve.models.attention import Attention, LatentAttention, attention_specs
from mlxserve.models.delta_net import DeltaNet
from mlxserve.models.layer_inputs import InputGate, LayerInputs
from mlxserve.models.mlp import Mlp, Moe, MoeBesideMlp
from mlxserve.models.parameters import Parameters
from mlxserve.ops.base import AttentionSpec, Cache, Ops, Plan, Span, Tensor

RankSum: TypeAlias = Callable[[Tensor, Tensor, float], Tensor]
"""Given x, this rank's part of a block's output and a factor, it returns x + factor * the parts' sum."""

# Gemma looks up its layers' own inputs by this token in an image.
_PADDING_TOKEN = 0


class ImageRows(NamedTuple):
    """Holds the vision tower's outputs for some rows of a step."""

    rows: Tensor
    values: Tensor
    """Each row's embedding, and then what is added to it after each of the first layers (deepstack)."""


class Layer:
    """Holds the weights of one layer, and is the only forward pass, for one rank or several."""

    def __init__(
        self,
        config: ModelConfig,
        index: int,
        specs: Mapping[AttentionConfig, AttentionSpec],
        parameters: Parameters,
        ops: Ops,
    ) -> None:
        name, layer = f"model.layers.{index}", config.layers[index]
        mixer, mlp = layer.mixer, layer.mlp
        self.eps = config.rms_norm_eps
        self.residual_multiplier = layer.residual_multiplier
        self.input_layernorm = parameters.vector(f"{name}.input_layernorm", config.hidden_size)
        self.mixer: Attention | LatentAttention | DeltaNet
        self.kv_layer = mixer.kv_layer if isinstance(mixer, AttentionConfig) else None
        if not isinstance(mixer, AttentionConfig):
            self.mixer = DeltaNet(config, mixer, parameters, f"{name}.linear_attn")
        elif mixer.latent:
            self.mixer = LatentAttention(config, mixer, specs[mixer], parameters, f"{name}.self_attn")
        else:
            self.mixer = Attention(config, mixer, specs[mixer], parameters, ops, f"{name}.self_attn")

        def norm(place: str) -> Tensor:
            return parameters.vector(f"{name}.{place}_layernorm", config.hidden_size)

        self.output_norms = (norm("post_attention"), norm("post_feedforward")) if layer.output_norms else None
        self.mlp_norm = norm("pre_feedforward" if layer.output_norms else "post_attention")
        self.mlp: Mlp | Moe | MoeBesideMlp
        if isinstance(mlp, MlpConfig):
            self.mlp = Mlp(config, mlp, parameters, f"{name}.mlp")
        elif mlp.shared == "apart":
            self.mlp = MoeBesideMlp(config, mlp, parameters, ops, name)
        else:
            self.mlp = Moe(config, mlp, parameters, ops, f"{name}.mlp")
        self.input_gate = InputGate(config, layer, parameters, name) if layer.input_size else None
        self.scalar = float(parameters.floats(f"{name}.layer_scalar", 1)[0]) if layer.output_scalar else 1.0

    @property
    def spec(self) -> AttentionSpec | None:
        """Return the spec of its attention, or None for a recurrent layer."""
        return None if isinstance(self.mixer, DeltaNet) else self.mixer.spec

    def __call__(
        self,
        ops: Ops,
        x: Tensor,
        cache: Cache,
        plan: Plan,
        own_input: Tensor | None,
        rank_sum: RankSum | None = None,
    ) -> Tensor:
        mixed = self.mixer(ops, ops.rms_norm(x, self.input_layernorm, self.eps), cache, plan)
        if self.output_norms:
            return ops.stateless(
                self._finish_with_norms, x, mixed, *([] if own_input is None else [own_input])
            )
        x = self._finish(ops, x, mixed, rank_sum) if rank_sum else ops.stateless(self._finish, x, mixed)
        # The factor makes this the one sum that the CPU's recordings take.
        return x if own_input is None else x + 1 * own_input

    def _finish(self, ops: Ops, x: Tensor, mixed: Tensor, rank_sum: RankSum | None = None) -> Tensor:
        """Do all that follows the mixing of tokens: the mixer's output projection, and the MLP."""
        x = self._add(x, rank_sum, functools.partial(ops.linear, mixed, self.mixer.out_proj))
        normed = ops.rms_norm(x, self.mlp_norm, self.eps)
        return self._add(x, rank_sum, functools.partial(self.mlp, ops, normed))

    def _finish_with_norms(
        self, ops: Ops, x: Tensor, mixed: Tensor, own_input: Tensor | None = None
    ) -> Tensor:
        """Do the same for a layer that norms each block's output before it adds it."""
        assert self.output_norms is not None
        attention_norm, output_norm = self.output_norms
        x = ops.add_norm(ops.linear(mixed, self.mixer.out_proj), attention_norm, self.eps, x)
        normed = ops.rms_norm(x, self.mlp_norm, self.eps)
        output = (
            self.mlp(ops, x, normed) if isinstance(self.mlp, MoeBesideMlp) else self.mlp(ops, normed, None)
        )
        if self.input_gate:
            x = ops.add_norm(output, output_norm, self.eps, x)
            output, output_norm = self.input_gate(ops, x, own_input), self.input_gate.output_norm
        return ops.add_norm(output, output_norm, self.eps, x, self.scalar)

    def _add(self, x: Tensor, rank_sum: RankSum | None, block: Callable[[Tensor | None], Tensor]) -> Tensor:
        """Return x plus a block's output. The block takes a residual to add, or None."""
        if rank_sum:
            return rank_sum(x, block(None), self.residual_multiplier)
        if self.residual_multiplier == 1:
            return block(x)
        return x + self.residual_multiplier * block(None)


class LayerStack:
    """Takes a step through layers, of which at least one attends. It is all that a later rank holds."""

    def __init__(self, ops: Ops, layers: Sequence[Layer], rank_sum: RankSum | None = None) -> None:
        self.ops, self.layers = ops, layers
        self.specs = [layer.spec for layer in layers if layer.spec and layer.spec.has_own_kv]
        """There is one for each layer that keeps pages."""
        self.state_shapes = [each.mixer.weights.shape for each in layers if isinstance(each.mixer, DeltaNet)]
        """There is one for each layer that keeps a state."""
        self._distinct_specs = list(dict.fromkeys(layer.spec for layer in layers if layer.spec))
        # A recurrent layer needs only the spans, which every plan has.
        self._plan_indices = [self._distinct_specs.index(each.spec) if each.spec else 0 for each in layers]
        self._chain = ops.chain(
            [functools.partial(layer, rank_sum=rank_sum) for layer in layers] if rank_sum else layers
        )

    @staticmethod
    def load(
        config: ModelConfig, parameters: Parameters, ops: Ops, page_tokens: int, int8_kv: bool
    ) -> "LayerStack":
        specs = attention_specs(config, page_tokens, int8_kv)
        return LayerStack(ops, [Layer(config, i, specs, parameters, ops) for i in range(len(config.layers))])

    def last(self, count: int) -> "LayerStack":
        """Return the last `count` layers, or as many more as it takes to have one that attends."""
        if any(layer.kv_layer is not None for layer in self.layers):  # they name others by their number
            return self
        last_attending = max(index for index, layer in enumerate(self.layers) if layer.spec)
        return LayerStack(self.ops, self.layers[min(max(len(self.layers) - count, 0), last_attending) :])

    def __call__(
        self, x: Tensor, caches: Sequence[Cache], spans: Sequence[Span], inputs: Sequence[Tensor | None] = ()
    ) -> Tensor:
        """`caches` and any `inputs` have one for each layer. The step is planned once for each spec."""
        windowed = spans
        if spans[0].window_pages is not None:
            windowed = [
                Span(each.start, each.count, each.window_pages, sees_ahead=each.sees_ahead)
                for each in spans
                if each.window_pages is not None
            ]
        plans = [
            self.ops.plan(spec, windowed if spec.window_tokens else spans) for spec in self._distinct_specs
        ]
        return self._chain(
            x, caches, [plans[index] for index in self._plan_indices], inputs or [None] * len(caches)
        )


class Decoder:
    """Holds a whole model: the embedding, the layers, the final norm and the output head."""

    def __init__(
        self, config: ModelConfig, parameters: Parameters, ops: Ops, page_tokens: int, int8_kv: bool = False
    ) -> None:
        self.config = config
        self.ops = ops
        # The largest tensors come first, while their temporary copies add least to the peak.
        self.embed_tokens = parameters.linear(config.hidden_size, {"model.embed_tokens": config.vocab_size})
        self.lm_head = self.embed_tokens
        if not config.tie_word_embeddings:
            self.lm_head = parameters.linear(config.hidden_size, {"lm_head": config.vocab_size})
        self.layer_inputs = LayerInputs(config, parameters) if config.layers[0].input_size else None
        self.stack = LayerStack.load(config, parameters, ops, page_tokens, int8_kv)
        self.norm = parameters.vector("model.norm", config.hidden_size)

    def last_layers(self, count: int) -> "Decoder":
        """Return a shorter model that shares these weights."""
        shorter = copy.copy(self)
        shorter.stack = self.stack.last(count)
        return shorter

    def hidden_states(
        self, tokens: Tensor, caches: Sequence[Cache], spans: Sequence[Span], images: ImageRows | None = None
    ) -> Tensor:
        xp = self.ops.xp
        x = _scaled(self.ops.embed(tokens, self.embed_tokens), self.config.embedding_multiplier)
        inputs: Sequence[Tensor | None] = ()
        if images:
            x[images.rows], *deepstack = xp.split(images.values, images.values.shape[1] // x.shape[1], axis=1)
            tokens = _with_rows(xp.array(tokens), images.rows, _PADDING_TOKEN)
            added = [_with_rows(xp.zeros_like(x), images.rows, each) for each in deepstack]
            inputs = [*added, *[None] * len(caches)][: len(caches)]
        if self.layer_inputs:
            inputs = self.layer_inputs(self.ops, tokens, x)[-len(caches) :]
        return self.stack(x, caches, spans, inputs)

    def final_states(self, hidden: Tensor) -> Tensor:
        return self.ops.rms_norm(hidden, self.norm, self.config.rms_norm_eps)

    def logits(self, hidden: Tensor) -> Tensor:
        """Run the head. This is apart from `hidden_states`, so that it runs only on the wanted rows."""
        cap = self.config.logit_cap
        states = _scaled(self.final_states(hidden), self.config.logits_multiplier / (cap or 1))
        logits = self.ops.linear(states, self.lm_head)
        if cap:
            logits = self.ops.xp.tanh(logits)
            logits *= cap
        return logits


def _with_rows(x: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    x[rows] = values
    return x


def _scaled(x: Tensor, multiplier: float) -> Tensor:
    return x if multiplier == 1 else x * multiplier
