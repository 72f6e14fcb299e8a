// The one source of every op. Each isa_*.cpp includes it inside a namespace of
// its own.
#pragma once

#include "attention.h"
#include "delta.h"
#include "experts.h"
#include "linear.h"
#include "panels.h"
#include "quantize.h"
#include "rowwise.h"

constexpr Kernels kAllOps = {
    packed_bytes,  pack,          quantize, embed,     linear,                rms_norm,     swiglu,      route,
    route_sigmoid, expert_linear, combine,  attention, attention_depth_bytes, sigmoid_gate, gated_delta,
    layer_norm,    gelu,
};
