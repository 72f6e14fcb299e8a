// The calls that Python can make, as mlxserve/ops/_cpu.pyi lists them. Each
// checks every type, shape and index before a kernel touches memory. Nothing
// here needs Python, so tests can run it under an emulator.
#pragma once

#include "arguments.h"
#include "kernels.h"

namespace mlxserve {

struct Context {
  Context(const Kernels& chosen, int threads) : kernels(chosen), workspace(threads) {}

  const Kernels& kernels;
  Workspace workspace;
  std::mutex busy;
  Codebook codebooks[std::size(kGgufTypes)] = {};
};

namespace calls {

constexpr long kAny = Arguments::kAny;
constexpr long kMostHeads = 1 << 16, kLargestHead = 1 << 16;
// Python names a GGUF type by this plus its id.
constexpr long kFirstGgufCoding = 100;

inline FloatType float_type(Arguments& in) { return FloatType(in.integer("the float type", 0, 2)); }

inline Format gguf_format(Context& context, long outputs, long inputs, long id) {
  const GgufType* type = find_gguf_type(id);
  require(type, "coding", "is out of range");
  require(inputs % type->inputs == 0, "inputs", "must be whole blocks");
  const FloatType scales = type->inputs == kSuperInputs ? FloatType::kFloat32 : FloatType::kFloat16;
  return {outputs, inputs, type->bits, 32, scales, type->coding, type, &context.codebooks[type - kGgufTypes]};
}

inline Format format(Context& context, Arguments& in) {
  constexpr long kMostInputs = 1 << 24;
  Format f = {in.integer("outputs", 1), in.integer("inputs", 1, kMostInputs), in.integer("bits", 0, 8),
              in.integer("group_size", 0), float_type(in), Coding::kAffine};
  const long coding = in.integer("coding", 0);
  if (coding > long(Coding::kNvfp4)) return gguf_format(context, f.outputs, f.inputs, coding - kFirstGgufCoding);
  f.coding = Coding(coding);
  if (f.is_fp4()) {
    require(f.bits == 4, "bits", "must be 4 for FP4");
    require(f.group_size == (f.coding == Coding::kMxfp4 ? 32 : 16), "group_size",
            "must be 32 for MXFP4 and 16 for NVFP4");
    require(f.inputs % 32 == 0, "inputs", "must be a multiple of 32");
  } else if (f.bits) {
    require(f.bits != 1 && f.bits != 7, "bits", "must be 2, 3, 4, 5, 6 or 8");
    require(f.group_size == 32 || f.group_size == 64 || f.group_size == 128, "group_size",
            "must be 32, 64 or 128");
    require(f.inputs % f.group_size == 0, "inputs", "must be a multiple of group_size");
  }
  return f;
}

// Byte is const for an input.
template <class Byte>
Matrix matrix(Arguments& in, const Format& f) {
  auto rows_of = [&](const char* name, long row_bytes) {
    return const_cast<uint8_t*>(in.array<Byte>(name, f.outputs, row_bytes).data);
  };
  if (!f.bits || f.gguf) return {f, rows_of("weight", f.weight_row_bytes()), nullptr, nullptr};
  return {f, rows_of("weight", f.weight_row_bytes()), rows_of("scales", f.scale_row_bytes()),
          f.has_biases() ? rows_of("biases", f.scale_row_bytes()) : nullptr};
}

template <class Byte>
Packed packed(Context& context, Arguments& in) {
  const Format f = format(context, in);
  return {f, const_cast<uint8_t*>(in.array<Byte>("packed", 1, context.kernels.packed_bytes(f)).data)};
}

inline AttentionShape attention_shape(Arguments& in) {
  const AttentionShape shape = {in.integer("query_heads", 1, kMostHeads),
                                in.integer("kv_heads", 1, kMostHeads),
                                in.integer("head_size", 1, kLargestHead),
                                in.integer("page_tokens", 16, 256),
                                float_type(in),
                                bool(in.integer("int8_kv", 0, 1)),
                                in.integer("window_tokens", 0),
                                in.integer("latent_size", 0, kLargestHead),
                                bool(in.integer("has_own_kv", 0, 1))};
  require(shape.latent_size % 16 == 0 && shape.latent_size < shape.head_size, "latent_size",
          "must be a multiple of 16, and less than head_size");
  require(shape.query_heads % shape.kv_heads == 0, "query_heads", "must be a multiple of kv_heads");
  require(shape.head_size % 16 == 0, "head_size", "must be a multiple of 16");
  require((shape.page_tokens & (shape.page_tokens - 1)) == 0, "page_tokens", "must be a power of two");
  return shape;
}

inline void require_below(const int32_t* indices, long count, long limit, const char* name,
                          const char* complaint) {
  for (long i = 0; i < count; i++) require(indices[i] >= 0 && indices[i] < limit, name, complaint);
}

// Returns the number of rows that the spans cover.
inline long check_spans(const AttentionArgs& args, long table_pages, long cache_pages) {
  long rows = 0;
  for (long index = 0; index < args.span_count; index++) {
    const Span& span = args.spans[index];
    require(span.start >= 0 && span.count > 0, "a span", "must cover at least one position, from 0 up");
    const long used = ceil_div(long(span.start) + span.count, args.shape.page_tokens);
    const long end = index + 1 < args.span_count ? args.spans[index + 1].first_page : table_pages;
    require(span.first_page >= 0 && span.first_page + used <= std::min(end, table_pages), "a span",
            "has too few pages for its positions");
    const long passed = args.shape.first_visible(span.start) / args.shape.page_tokens;
    require_below(args.pages + span.first_page + passed, used - passed, cache_pages, "a page", "is outside the cache");
    rows += span.count;
  }
  return rows;
}

inline long packed_bytes(Context& context, Arguments& in) { return context.kernels.packed_bytes(format(context, in)); }

inline long set_codebook(Context& context, Arguments& in) {
  const Format f = gguf_format(context, 1, kSuperInputs, in.integer("the type", 0));
  const auto table = in.array<const int32_t>("codebook", 1);
  require(table.size() >= Codebook::kLevels && table.size() <= Codebook::kLevels + Codebook::kEntries, "codebook",
          "has a wrong size");
  Codebook& codebook = context.codebooks[f.gguf - kGgufTypes];
  for (long i = 0; i < Codebook::kLevels; i++) codebook.levels[i] = uint8_t(table.data[i] + f.middle_code());
  std::copy(table.data + Codebook::kLevels, table.data + table.size(), codebook.grid);
  return 0;
}

inline long pack(Context& context, Arguments& in) {
  const Packed to = packed<uint8_t>(context, in);
  context.kernels.pack(context.workspace, matrix<const uint8_t>(in, to.format), to);
  return 0;
}

inline long quantize(Context& context, Arguments& in) {
  const Format f = format(context, in);
  require(f.bits, "bits", "must be 2, 3, 4, 5, 6 or 8");
  require(f.has_biases() && !f.gguf, "coding", "must be affine");
  const auto source = in.array<const uint8_t>("source", f.outputs, f.inputs * size_of(f.type));
  context.kernels.quantize(context.workspace, source.data, matrix<uint8_t>(in, f));
  return 0;
}

inline long embed(Context& context, Arguments& in) {
  const Packed table = packed<const uint8_t>(context, in);
  const auto tokens = in.array<const int32_t>("tokens", 1);
  require_below(tokens.data, tokens.size(), table.format.outputs, "a token", "is outside the vocabulary");
  const auto out = in.array<float>("out", tokens.size(), table.format.inputs);
  context.kernels.embed(context.workspace, table, tokens.data, out.rows, out.data);
  return 0;
}

inline long linear(Context& context, Arguments& in) {
  const Packed weights = packed<const uint8_t>(context, in);
  const float* bias = in.optional_floats("bias", 1, weights.format.outputs);
  const long first = in.integer("first_output", 0);
  const auto x = in.array<const float>("x", kAny, weights.format.inputs);
  const auto out = in.array<float>("out", x.rows);
  require(first + weights.format.outputs <= out.columns, "out", "is too narrow");
  const float* residual = in.optional_floats("residual", out.rows, out.columns);
  if (x.rows)
    context.kernels.linear(context.workspace, {weights, bias, x.data, residual ? residual + first : nullptr,
                                               out.data + first, x.rows, out.columns});
  return 0;
}

inline long rms_norm(Context& context, Arguments& in) {
  const auto x = in.array<const float>("x");
  const auto weight = in.array<const float>("weight", 1, x.columns);
  const float eps = in.number("eps");
  const auto out = in.array<float>("out", x.rows, x.columns);
  const float* residual = in.optional_floats("residual", x.rows, x.columns);
  const float factor = in.number("factor");
  if (out.size())
    context.kernels.rms_norm(context.workspace,
                             {x.data, weight.data, residual, eps, factor, x.rows, x.columns, out.data});
  return 0;
}

inline long layer_norm(Context& context, Arguments& in) {
  const auto x = in.array<const float>("x");
  const auto weight = in.array<const float>("weight", 1, x.columns), bias = in.array<const float>("bias", 1, x.columns);
  const float eps = in.number("eps");
  const auto out = in.array<float>("out", x.rows, x.columns);
  if (out.size())
    context.kernels.layer_norm(context.workspace, {x.data, weight.data, bias.data, eps, x.rows, x.columns, out.data});
  return 0;
}

inline long gelu(Context& context, Arguments& in) {
  const auto x = in.array<const float>("x");
  const bool is_exact = in.integer("is_exact", 0, 1);
  const auto out = in.array<float>("out", x.rows, x.columns);
  if (out.size()) context.kernels.gelu(context.workspace, {x.data, is_exact, x.rows, x.columns, out.data});
  return 0;
}

inline long swiglu(Context& context, Arguments& in) {
  const Activation activation = {float(in.number("slope")), float(in.number("cubic")), float(in.number("limit")),
                                 float(in.number("up_offset"))};
  const auto gates = in.array<const float>("gate_up");
  const float* ups = in.optional_floats("ups", gates.rows, gates.columns);
  require(ups || gates.columns % 2 == 0, "gate_up", "must have an even width");
  const auto out = in.array<float>("out", gates.rows, ups ? gates.columns : gates.columns / 2);
  if (out.size())
    context.kernels.swiglu(context.workspace, {activation, gates.data, ups ? ups : gates.data + out.columns, out.rows,
                                               out.columns, gates.columns, out.data});
  return 0;
}

inline RouteArgs route_arguments(Arguments& in) {
  const auto logits = in.array<const float>("logits");
  const long top_k = in.integer("top_k", 1, logits.columns);
  const bool normalize = in.integer("normalize", 0, 1);
  const auto experts = in.array<int32_t>("experts", logits.rows, top_k);
  const auto weights = in.array<float>("weights", logits.rows, top_k);
  return {logits.data, logits.rows, logits.columns, top_k, normalize, nullptr, experts.data, weights.data};
}

inline long route(Context& context, Arguments& in) {
  RouteArgs args = route_arguments(in);
  args.scales = in.optional_floats("scales", 1, args.expert_count);
  context.kernels.route(context.workspace, args);
  return 0;
}

inline long route_sigmoid(Context& context, Arguments& in) {
  const RouteArgs args = route_arguments(in);
  const float* bias = in.array<const float>("bias", 1, args.expert_count).data;
  const long groups = in.integer("groups", 1, std::max(args.expert_count / 2, 1L));
  require(args.expert_count % groups == 0, "groups", "must divide the experts");
  const SigmoidRule rule = {bias, groups, in.integer("top_groups", 1, groups), float(in.number("scale"))};
  context.kernels.route_sigmoid(context.workspace, args, rule);
  return 0;
}

inline long expert_linear(Context& context, Arguments& in) {
  const Format f = format(context, in);
  const auto stack = in.array<const uint8_t>("packed", kAny, context.kernels.packed_bytes(f));
  const float* bias = in.optional_floats("bias", stack.rows, f.outputs);
  const long first = in.integer("first_output", 0);
  const auto experts = in.array<const int32_t>("experts");
  for (long pair = 0; pair < experts.size(); pair++)
    if (experts.data[pair] != kElsewhere)
      require_below(experts.data + pair, 1, stack.rows, "an expert", "is outside the stack");
  const bool per_token = in.integer("per_token", 0, 1);
  const auto x = in.array<const float>("x", per_token ? experts.rows : experts.size(), f.inputs);
  const auto out = in.array<float>("out", experts.size());
  require(first + f.outputs <= out.columns, "out", "is too narrow");
  if (experts.size())
    context.kernels.expert_linear(
        context.workspace, {Packed{f, const_cast<uint8_t*>(stack.data)}, stack.rows, bias, experts.data,
                            experts.size(), experts.size() / x.rows, x.data, out.data + first, out.columns});
  return 0;
}

inline long combine(Context& context, Arguments& in) {
  const auto weights = in.array<const float>("weights");
  const auto outputs = in.array<const float>("outputs", weights.size());
  const auto out = in.array<float>("out", weights.rows, outputs.columns);
  const float* residual = in.optional_floats("residual", out.rows, out.columns);
  if (outputs.size())
    context.kernels.combine(context.workspace, {outputs.data, weights.data, residual, out.data, out.rows,
                                                weights.columns, out.columns});
  return 0;
}

inline long attention(Context& context, Arguments& in) {
  AttentionArgs args;
  const AttentionShape shape = args.shape = attention_shape(in);
  args.scale = in.number("scale");
  const auto spans = in.array<const int32_t>("spans", kAny, sizeof(Span) / sizeof(int32_t));
  args.spans = reinterpret_cast<const Span*>(spans.data);
  args.span_count = spans.rows;
  const auto pages = in.array<const int32_t>("pages", 1);
  args.pages = pages.data;
  const auto rotations = in.array<const float>("rotations", kAny, shape.rotary_size());
  args.rotations = rotations.data;
  const auto cache = in.array<uint8_t>("cache", kAny, shape.page_bytes());
  args.cache = cache.data;
  const long rows = check_spans(args, pages.size(), cache.rows);
  require(rotations.rows == rows, "rotations", "must have a row for each position");
  args.query_norm = in.optional_floats("query_norm", 1, shape.value_size());
  args.key_norm = in.optional_floats("key_norm", 1, shape.value_size());
  args.norms_values = in.integer("norms_values", 0, !shape.latent_size);
  args.eps = in.number("eps");
  args.sinks = in.optional_floats("sinks", 1, shape.query_heads);
  args.qkv = in.array<float>("qkv", rows, shape.qkv_width()).data;
  args.out = in.skips_none() ? nullptr : in.array<float>("out", rows, shape.query_heads * shape.value_size()).data;
  context.kernels.attention(context.workspace, args);
  return 0;
}

inline long attention_depth_bytes(Context& context, Arguments& in) {
  const AttentionShape shape = attention_shape(in);
  return context.kernels.attention_depth_bytes(shape, in.integer("context_tokens", 0),
                                               context.workspace.pool.threads());
}

inline long sigmoid_gate(Context& context, Arguments& in) {
  const auto x = in.array<const float>("x");
  const auto gates = in.array<const float>("gates", x.rows);
  require(gates.columns == 1 || gates.columns == x.columns, "gates", "must have one column, or those of x");
  const auto out = in.array<float>("out", x.rows, x.columns);
  const float* residual = in.optional_floats("residual", x.rows, x.columns);
  if (out.size())
    context.kernels.sigmoid_gate(context.workspace,
                                 {x.data, gates.data, residual, out.data, x.rows, x.columns, gates.columns == 1});
  return 0;
}

inline long gated_delta(Context& context, Arguments& in) {
  DeltaArgs args;
  const auto spans = in.array<const int32_t>("spans", kAny, sizeof(StateSpan) / sizeof(int32_t));
  args.spans = reinterpret_cast<const StateSpan*>(spans.data);
  args.span_count = spans.rows;
  const auto states = in.array<uint8_t>("states");
  const DeltaShape shape = args.shape = {
      in.integer("key_heads", 1, kMostHeads), in.integer("value_heads", 1, kMostHeads),
      in.integer("key_size", 1, kLargestHead), in.integer("value_size", 1, kLargestHead),
      in.integer("taps", 2, kMostTaps)};
  require(shape.value_heads % shape.key_heads == 0, "value_heads", "must be a multiple of key_heads");
  require(states.columns == shape.state_floats() * long(sizeof(float)), "states", "has rows of another size");
  require(reinterpret_cast<uintptr_t>(states.data) % alignof(float) == 0, "states", "must be aligned");
  args.states = reinterpret_cast<float*>(states.data);
  long rows = 0;
  for (long index = 0; index < spans.rows; index++) {
    const StateSpan& span = args.spans[index];
    require(span.start >= 0 && span.count > 0, "a span", "must cover at least one position, from 0 up");
    require(span.drafts >= 0 && span.drafts < span.count, "a span", "must begin with a row that is no draft");
    require_below(&span.slot, 1, states.rows, "a slot", "is outside the states");
    rows += span.count;
  }
  args.taps = in.array<const float>("convolution", shape.taps, shape.channels()).data;
  args.log_decay = in.array<const float>("log_decay", 1, shape.value_heads).data;
  args.step_bias = in.array<const float>("step_bias", 1, shape.value_heads).data;
  args.norm = in.array<const float>("norm", 1, shape.value_size).data;
  args.eps = in.number("eps");
  args.mixed = in.array<const float>("mixed", rows, shape.mixed_width()).data;
  args.out = in.array<float>("out", rows, shape.values()).data;
  if (rows) context.kernels.gated_delta(context.workspace, args);
  return 0;
}

inline long release_scratch(Context& context, Arguments&) { return context.workspace.release_scratch(); }

}  // namespace calls

struct Call {
  const char* name;
  long (*run)(Context&, Arguments&);
};

constexpr Call kCalls[] = {
    {"packed_bytes", calls::packed_bytes},
    {"set_codebook", calls::set_codebook},
    {"pack", calls::pack},
    {"quantize", calls::quantize},
    {"embed", calls::embed},
    {"linear", calls::linear},
    {"rms_norm", calls::rms_norm},
    {"layer_norm", calls::layer_norm},
    {"gelu", calls::gelu},
    {"swiglu", calls::swiglu},
    {"route", calls::route},
    {"route_sigmoid", calls::route_sigmoid},
    {"expert_linear", calls::expert_linear},
    {"combine", calls::combine},
    {"attention", calls::attention},
    {"attention_depth_bytes", calls::attention_depth_bytes},
    {"sigmoid_gate", calls::sigmoid_gate},
    {"gated_delta", calls::gated_delta},
    {"release_scratch", calls::release_scratch},
};

}  // namespace mlxserve
