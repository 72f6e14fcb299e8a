// Packs a matrix of any format into panels, walks along a panel's blocks, and reads one output back.
#pragma once

#include "gguf.h"
#include "weights.h"

void pack(Workspace& workspace, const Matrix& from, const Packed& to) {
  workspace.pool.run(panel_count(to.format), [&](long panel, int) {
    uint8_t* data = to.data + panel * panel_bytes(to.format);
    const long first_row = panel * kPanelWidth;
    if (to.format.gguf)
      return with_gguf_type(to.format.gguf->id, [&](auto tag) { pack_gguf_panel(tag, from, first_row, data); });
    if (!to.format.bits) return pack_float_panel(from, first_row, data);
    with_codec(to.format, [&](auto codec) {
      using C = decltype(codec);
      if constexpr (C::kCoding <= Coding::kNvfp4 && !C::kIsSuper) pack_quantized_panel<C>(from, first_row, data);
    });
  });
}

// A block of a panel, as a product meets it.
struct BlockView {
  const uint8_t *group, *codes;
  const uint8_t* end;  // The panel has been read up to here, once this block is done.
  long index;
};

template <class C, class Body>
INLINE void for_each_in_superblocks(const Format& format, const uint8_t* at, const Body& body) {
  const long header_bytes = kPanelWidth * format.gguf->header_bytes();
  Expanded expanded;
  for (long block = 0; block < format.inputs / kBlockInputs;) {
    expand(format, at, expanded);
    at += header_bytes;
    for (long sub = 0; sub < kSuperBlocks; sub++, block++) {
      BlockView view = {reinterpret_cast<const uint8_t*>(expanded.groups[sub]), at, nullptr, block};
      if constexpr (C::kCoding == Coding::kGrid) {
        view.codes = reinterpret_cast<const uint8_t*>(expanded.grid_codes[sub]);
        view.end = at + (sub + 1) * header_bytes / kSuperBlocks;  // The header was all, so the next one is due.
      } else {
        view.end = at += Block<C::kBits>::kBytes;
      }
      body(std::bool_constant<C::kCoding == Coding::kAffine>{}, view);
    }
  }
}

// Calls body(adds_bias, view) along a panel. A group's last block adds its bias.
template <class C, class Body>
INLINE void for_each_block(const Format& format, const uint8_t* at, const Body& body) {
  if constexpr (C::kIsSuper) {
    for_each_in_superblocks<C>(format, at, body);
  } else {
    const bool has_biases = C::kCoding == Coding::kAffine && format.has_biases();
    const long header_bytes = kPanelWidth * (format.is_fp4() ? C::kParts : size_of(format.type) * (has_biases ? 2 : 1));
    const long blocks = format.inputs / kBlockInputs, group_blocks = ceil_div(format.group_size, kBlockInputs);
    for (long block = 0; block < blocks;) {
      const uint8_t* group = at;
      at += header_bytes;
      for (const long end = block + group_blocks; block < end; block++, at += Block<C::kBits>::kBytes) {
        const BlockView view = {group, at, at + Block<C::kBits>::kBytes, block};
        if (!has_biases || block + 1 < end)
          body(std::false_type{}, view);
        else if constexpr (C::kCoding == Coding::kAffine)
          body(std::true_type{}, view);
      }
    }
  }
}

// Writes the weights of one output.
template <class C>
void decode_column(const Format& format, const uint8_t* panel, long column, float* out) {
  const uint8_t* levels = format.is_fp4()                 ? kFp4Levels
                          : C::kCoding == Coding::kLevels ? format.codebook->levels
                                                          : nullptr;
  for_each_block<C>(format, panel, [&](auto, const BlockView& view) {
    for (int part = 0; part < C::kParts; part++) {
      const auto read = [&](int line) {
        return read_column(format.type, view.group + line * kPanelWidth * size_of(format.type), column);
      };
      const float scale =
          format.is_fp4()
              ? read_fp4_scales<C::kParts>(view.group + part * kPanelWidth + column / kLanes * kLanes)[column % kLanes]
              : read(part);
      const float bias = format.has_biases() ? read(C::kParts + part) : 0,
                  middle = format.has_biases() ? 0 : format.middle_code();
      for (int quad = part * kBlockQuads / C::kParts; quad < (part + 1) * kBlockQuads / C::kParts; quad++) {
        const uint32_t codes = Block<C::kBits>::template read_quad<uint32_t>(view.codes + 4 * column, quad);
        for (int i = 0; i < 4; i++) {
          const uint8_t code = codes >> 8 * i;
          out[view.index * kBlockInputs + C::input(quad, i)] = scale * ((levels ? levels[code] : code) - middle) + bias;
        }
      }
    }
  });
}

void embed(Workspace& workspace, const Packed& table, const int32_t* tokens, long rows, float* out) {
  const Format format = table.format;
  for_each_row(workspace, rows, format.inputs, [&](long row) {
    const uint8_t* panel = table.data + tokens[row] / kPanelWidth * panel_bytes(format);
    const long column = tokens[row] % kPanelWidth;
    float* to = out + row * format.inputs;
    if (format.bits)
      return with_codec(format, [&](auto codec) { decode_column<decltype(codec)>(format, panel, column, to); });
    for (long input = 0; input < format.inputs; input++)
      to[input] = read_column(format.type, panel + input * kPanelWidth * size_of(format.type), column);
  });
}
