"""Faults to plant in the kernels, in this process or in the self-check's child."""

import re
from dataclasses import dataclass, field

import mlx.core as mx

from mlxserve.ops.metal.source import kernel_sources
from tests.emulator import metal_kernel
from tests.metal.cases import LATENT, SINKS, WIDE

KERNEL_SOURCES = kernel_sources()


@dataclass(frozen=True)
class Fault:
    kernel: str
    old: str
    new: str
    undefined_on_gpu: bool = False
    """A race or a stray access, which a real GPU may hide, or may punish beyond this process."""
    shape: dict = field(default_factory=dict)
    """How a model must differ from cases.SHAPE to meet it."""


INT8, BLOCKS = {"int8_kv": True}, {"block_types": "Q4_K"}
DECODER_FAULTS = {
    "Q4_0": ("half_at(0), 8.0f", "half_at(0), 7.0f"),
    "Q4_1": ("nibbles(block, 4, quad)", "nibbles(block, 0, quad)"),
    "Q5_0": ("block.word(2) >> (4 * quad)", "block.word(2) >> quad"),
    "Q5_1": ("block.word(4) >> (4 * quad)", "block.word(4)"),
    "Q8_0": (" ^ 0x80808080u", ""),
    "Q2_K": ("-block.half_at(82)", "block.half_at(82)"),
    "Q3_K": ("part % 4 * 4 + part / 4", "part"),
    "Q4_K": (" | (shared >> 6) << 4", ""),
    "Q5_K": ("plane(block, 16, sub, quad, 1)", "plane(block, 16, 0, quad, 1)"),
    "Q6_K": (" ^ 128u) - 128.0f", ")"),
    "IQ4_NL": ("TYPE >= IQ2_XXS", "false"),
    "IQ4_XS": ("8 + sub, 2)", "sub, 2)"),
    "IQ2_XXS": ("parity ^= parity >> 2;", ""),
    "IQ2_XS": ("both & 511u", "both & 255u"),
    "IQ2_S": ("entry(block, 74, group / 2, 4)", "entry(block, 74, sub, 4)"),
    "IQ3_XXS": ("half_at(0) * 0.25f", "half_at(0) * 0.5f"),
    "IQ3_S": (" | entry(block, 66, group, 1) << 8", ""),
    "IQ1_S": ("(rest >> 15) * 255u", "rest >> 15"),
    "IQ1_M": ("group / 2 % 4 * 3", "group / 2 % 4 * 4"),
}
FAULTS = {
    "no rescaling": Fault("paged_decode", "sum *= shrink;", ""),
    "mask one short": Fault("paged_decode", "token + 1 > last_token", "token > last_token"),
    "reads unused slots": Fault("paged_decode", "min(token, last_token)", "token"),
    "ignores the offset in a page": Fault("paged_decode", " + tile % page_tokens", ""),
    "values are keys": Fault("paged_decode", "keys + kv_heads * HEAD_STRIDE", "keys"),
    "wrong logarithm": Fault("paged_decode", "metal::log2", "metal::log"),
    "writes padding heads": Fault(
        "paged_decode", "cell.column == 0 && cell.row < head_count", "cell.column == 0", undefined_on_gpu=True
    ),
    "sees before its window": Fault("paged_decode", "partition.first_position - tile", "0"),
    "no drafts": Fault("paged_decode", "return unstored + tile", "return unstored + 0 * tile"),
    "a sink in every partition": Fault("paged_decode", "HAS_SINKS && is_first", "HAS_SINKS", shape=SINKS),
    "one sink for all heads": Fault("paged_decode", "sinks[first_head + cell.row]", "sinks[0]", shape=SINKS),
    "ignores the rotated key": Fault(
        "wide_decode", "ROW_ELEMENTS < ROTARY_SIZE", "ROW_ELEMENTS < 0", shape=LATENT
    ),
    "adds too few slices": Fault("wide_decode", "other < SIMDGROUPS", "other < SIMDGROUPS - 1", shape=LATENT),
    "the key has the latent's scale": Fault(
        "wide_decode", "        ROTARY_SIZE / 4,", "-1,", shape=LATENT | INT8
    ),
    "wide values are keys": Fault("wide_decode", "keys + kv_heads * VALUE_STRIDE", "keys", shape=WIDE),
    "wide heads see too far": Fault("wide_decode", "partition.first_position - tile", "0", shape=WIDE),
    "latent without epsilon": Fault("rotate_latents", " + eps", "", shape=LATENT),
    "one row's angles": Fault(
        "rotate_latents", "rotations + row * ulong(ROTARY_SIZE)", "rotations", shape=LATENT
    ),
    "one scale for both": Fault(
        "rotate_latents", "2 * HALF_QUADS, key_scale", "2 * HALF_QUADS, latent_scale", shape=LATENT | INT8
    ),
    "values without their norm": Fault(
        "rotate_heads", "else if (NORMS_VALUES)", "else if (false)", shape=WIDE
    ),
    "half of a wide head": Fault("rotate_heads", "HEAD_LANES * PAIRS;", "HEAD_LANES;", shape=WIDE),
    "no factor": Fault("add_norm", " * factor);", ");", shape=WIDE),
    "one simdgroup's squares": Fault("add_norm", "lane < SIMDGROUPS ?", "lane < 1 ?", shape=WIDE),
    "the first row's residual": Fault("add_norm", "residual[at]", "residual[i]", shape=WIDE),
    "chooses without the bias": Fault("route_sigmoid", " + bias[i]", "", shape=LATENT),
    "a group's best alone": Fault("route_sigmoid", "best + second", "best", shape=LATENT),
    "unscaled weights": Fault("route_sigmoid", "total * scale", "total", shape=LATENT),
    "unscaled experts": Fault("route_experts", "(SCALED ?", "(false ?", shape=WIDE),
    "unclipped gates": Fault("swiglu", "gate > limit ? limit : gate", "gate"),
    "ups from the gates": Fault("swiglu", ": ups[row_start", ": gate_up[row_start", shape=WIDE),
    "ups have the gates' bias": Fault(
        "expert_gate_up", "ulong(width + first_column", "ulong(first_column", shape=SINKS
    ),
    "a bias for every chunk": Fault("expert_down", " && at == slot * width", "", shape=SINKS),
    "no sign in FP4": Fault(
        "expert_down", "? -magnitude : magnitude", "? magnitude : magnitude", shape=SINKS
    ),
    "NVFP4's smallest scales": Fault("expert_down", "rest < 8u ?", "false ?", shape={"fp4_mode": "nvfp4"}),
    "scales values as keys": Fault("paged_decode", "lane_scale, TILE_TOKENS", "lane_scale, 0", shape=INT8),
    "reads unused scales": Fault(
        "paged_decode", "min(last_token, lane % TILE_TOKENS)", "lane % 16", shape=INT8
    ),
    "unweighted": Fault("merge_partitions", "weight * partials", "partials"),
    "drops a partition": Fault("merge_partitions", "row_starts[row + 1]", "row_starts[row + 1] - 1"),
    "sums one lane": Fault("merge_partitions", "sum = simd_sum(sum);", ""),
    "turns backwards": Fault("rotate_heads", "high * cosines + low", "high * cosines - low"),
    "forgets epsilon": Fault("rotate_heads", " + eps", ""),
    "truncates codes": Fault("rotate_heads", "metal::rint", "", shape=INT8),
    "writes padding lanes": Fault("rotate_heads", "min(wanted_head, heads - 1)", "wanted_head", True),
    "no gate": Fault("swiglu", "return gate * logistic", "return logistic"),
    "wrong for negative gates": Fault("swiglu", "x < 0.0f ? decay : 1.0f", "1.0f"),
    "every row's up is the first's": Fault("swiglu", "2 * row_start + ulong(width)", "ulong(width)"),
    "misorders negative logits": Fault("route_experts", "0x80000000u - magnitude", "magnitude"),
    "softmax overflows": Fault("route_experts", "simd_shuffle(logit, ushort(0))", "0.0f"),
    "softmax over too few": Fault(
        "route_experts", "other += LANES", "other += 64", shape={"normalize": False}
    ),
    "descending": Fault("sort_pairs", "other_expert < expert", "other_expert > expert"),
    "wrong tokens": Fault("sort_pairs", "pair / top_k", "pair % top_k"),
    "inverse places": Fault("sort_pairs", "places[pair] = uint(place)", "places[place] = uint(pair)"),
    "ignores the order": Fault("combine_experts", "places[pair]", "pair"),
    "drops an expert": Fault("combine_experts", "pair = token * top_k;", "pair = token * top_k + 1;"),
    "no residual": Fault("combine_experts", "if (ADDS_RESIDUAL)", "if (false)"),
    "skips ties": Fault("top_scores", "index > previous.index", "false"),
    "forgets the tokens": Fault("top_scores", "token = LABELLED", "token = false"),
    "drops the last scores": Fault("top_scores", "columns + chunks * LANES - 1", "columns"),
    "one history for all": Fault("delta_inputs", "(first_past + token + tap)", "(token + tap)"),
    "first token's history": Fault("delta_inputs", "token + 1 == tokens", "token == 0"),
    "no step bias": Fault("delta_inputs", " + step_bias[value_head]", ""),
    "norm without epsilon": Fault("gated_norm", " + eps", ""),
    "one lane's squares": Fault("gated_norm", "simd_sum(squares)", "squares"),
    "first head's gates": Fault("gated_norm", "first_gate + head * size", "first_gate"),
    "no decay": Fault("delta_step", "memory[first + i * LANES] * decay", "memory[first + i * LANES]"),
    "every head has the first key": Fault("delta_step", "head / GROUP * KEY_SIZE", "0"),
    "answers from the old memory": Fault(
        "delta_step", "answer += held[i] *", "answer += (held[i] - key[i] * change) *"
    ),
    "history stands still": Fault(
        "delta_step", "[past - CHANNELS] = seen", "[past - CHANNELS] = history[past - CHANNELS]"
    ),
    "ups are gates": Fault("expert_gate_up", "gate_at + ulong(width) * ulong(hidden)", "gate_at"),
    "drops the last inputs": Fault("expert_gate_up", "input < hidden;", "input < min(hidden, 512);"),
    "unsorted experts": Fault("expert_gate_up", "places[token * top_k + slot]", "token * top_k + slot"),
    "no biases": Fault("expert_down", " + static_cast<float>(biases[group]) * sum", ""),
    "shared expert without its sigmoid": Fault("expert_down", "weight = logistic(", "weight = ("),
    "experts without the residual": Fault("expert_down", "(ADDS_RESIDUAL ?", "(false ?"),
    "copies only the first chunk": Fault(
        "block_product", " + chunk * CHUNK_UNITS + i]", " + i]", shape=BLOCKS
    ),
    "one row for all": Fault("block_product", "min(row, rows - 1)", "0", shape=BLOCKS),
    "the first pair's expert": Fault(
        "block_product", "ulong(experts[pair])", "ulong(experts[0])", shape=BLOCKS
    ),
    "reads past the last output": Fault(
        "block_product", "column < columns; column++", "column < COLUMNS; column++", True, BLOCKS
    ),
    "decodes before the copy": Fault(
        "block_product",
        "simdgroup_barrier(mem_flags::mem_threadgroup); // The chunk is copied.",
        "",
        True,
        BLOCKS,
    ),
    "one expert for a tile": Fault("block_tiles", "experts[end] == experts[start]", "true", shape=BLOCKS),
    "overwrites earlier experts": Fault("block_tiles", "row >= start && ", "", shape=BLOCKS),
    "ignores the sources": Fault("block_tiles", "int(sources[loaded_row])", "loaded_row", shape=BLOCKS),
    "forgets the weight above": Fault("top_p_floor", "above += masses[digit];", ""),
    "one row's share for all": Fault("top_p_floor", "shares[row]", "shares[0]"),
    "a share of 0 keeps nothing": Fault("top_p_floor", "min(found, as_type<uint>(1.0f))", "found"),
}
FAULTS |= {
    f"{kind}: its decoder": Fault("block_rows", *change, shape={"block_types": kind})
    for kind, change in DECODER_FAULTS.items()
}
FAULTS |= {
    f"no barrier {number} in {kernel}": Fault(
        kernel,
        barrier,
        "",
        undefined_on_gpu=True,
        shape={"wide_decode": WIDE, "add_norm": WIDE, "block_tiles": BLOCKS}.get(kernel, {}),
    )
    for kernel, source in KERNEL_SOURCES.items()
    for number, barrier in enumerate(re.findall(r"threadgroup_barrier.*", source), 1)
}

working_kernel = mx.fast.metal_kernel if mx.metal.is_available() else metal_kernel


def with_fault(fault):
    """A metal_kernel that plants `fault` in the source it is given."""

    def faulty_kernel(*, name, header, source, **names):
        if name == fault.kernel:
            header, source = (text.replace(fault.old, fault.new) for text in (header, source))
        return working_kernel(name=name, header=header, source=source, **names)

    return faulty_kernel
