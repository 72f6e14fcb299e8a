// GGUF's blocks in panels, at the size and with the values that they have in the file.
//
// Blocks of 32 weights become the groups of weights.h. One of 256 is a superblock:
//
//   superblock   header | 8 blocks of codes
//   header       the 2-byte scale, if that fills no word | the words with the other scales, each as a line
//
// The types that index a grid keep all their words in the header. A product first expands a header into floats,
// and a grid's indices into codes, so the tiles need not know the types.
#pragma once

#include "weights.h"

#define METAL_FUNC INLINE
#include "../metal_kernels/gguf_blocks.h"
#undef METAL_FUNC

constexpr int kSuperBlocks = kSuperInputs / kBlockInputs;

// Calls body(GgufTag) for the type with this id.
template <size_t Index = 0, class Body>
INLINE void with_gguf_type(long id, const Body& body) {
  if (kGgufTypes[Index].id == id) return body(GgufTag<kGgufTypes[Index].id>{});
  if constexpr (Index + 1 < std::size(kGgufTypes)) with_gguf_type<Index + 1>(id, body);
}

// Reads one block of each of kLanes outputs, from lines that begin with the header's.
template <int Id>
struct Lines {
  using Word = Words;
  using Float = Floats;
  static constexpr GgufType kType = *find_gguf_type(Id);
  static constexpr int kWords = kType.bytes / 4, kOddBytes = kType.bytes % 4;
  static constexpr int kWordsAt = kType.odd_half_at == 0 ? kOddBytes : 0;

  const uint8_t* data;
  int vector;
  const Codebook* codebook;

  static constexpr long line_at(int word) {
    const int line = word - kType.first_header_word;
    return kOddBytes * kPanelWidth + (line < 0 ? line + kWords : line) * kLineBytes;
  }

  INLINE Words word(int at) const { return load<Words>(data + line_at((at - kWordsAt) / 4) + vector * sizeof(Words)); }
  INLINE Floats half_of(Words bits) const { return from_float16(__builtin_convertvector(bits, Shorts)); }
  INLINE Floats number(Words whole) const { return to_floats(Ints(whole)); }

  INLINE Floats half_at(int at) const {
    if (kOddBytes) return from_float16(load<Shorts>(data + vector * sizeof(Shorts)));
    return half_of(word(at / 4 * 4) >> at % 4 * 8);
  }

  INLINE Words grid(Words index) const { return gather(codebook->grid, index); }
};

// Writes the codes of one block of 32 for kLanes outputs, in the codec's order.
template <class C, int Id>
INLINE void pack_codes(const Lines<Id>& lines, int sub, uint8_t* block) {
  Words quads[kBlockQuads];
  UNROLLED for (int quad = 0; quad < kBlockQuads; quad++) quads[quad] = decode(GgufTag<Id>{}, lines, sub, quad).codes;
  Block<C::kBits>::template write_bytes<C>(block + lines.vector * sizeof(Words), quads);
}

template <int Id>
void pack_gguf_panel(GgufTag<Id> tag, const Matrix& from, long first_row, uint8_t* to) {
  using L = Lines<Id>;
  using C = CodecOf<L::kType.coding, L::kType.bits>;
  constexpr GgufType kType = L::kType;
  const long row_bytes = from.format.weight_row_bytes(), rows = from.format.outputs - first_row;
  const uint8_t* source = from.weight + first_row * row_bytes;
  alignas(kCacheLineBytes) uint8_t transposed[kType.bytes * kPanelWidth];
  for (const uint8_t* end = source + row_bytes; source < end; source += kType.bytes, to += sizeof transposed) {
    if (L::kOddBytes) gather_column<uint16_t, kPanelWidth>(source + kType.odd_half_at, row_bytes, rows, transposed);
    for (int word = 0; word < L::kWords; word++)
      gather_column<uint32_t, kPanelWidth>(source + L::kWordsAt + 4 * word, row_bytes, rows,
                                           transposed + L::line_at(word));
    if (kType.inputs == kSuperInputs) memcpy(to, transposed, kType.header_bytes() * kPanelWidth);
    if constexpr (kType.coding != Coding::kGrid)
      for (int vector = 0; vector < kPanelVectors; vector++) {
        const L lines = {transposed, vector, nullptr};
        if (kType.inputs == kBlockInputs) {
          const auto first = decode(tag, lines, 0, 0);
          store(to + vector * sizeof(Shorts), to_float16(first.scale));
          if (kType.coding == Coding::kAffine)
            store(to + (kPanelVectors + vector) * sizeof(Shorts), to_float16(first.bias));
        }
        for (int sub = 0; sub < kType.inputs / kBlockInputs; sub++)
          pack_codes<C>(lines, sub, to + kType.header_bytes() * kPanelWidth + sub * Block<C::kBits>::kBytes);
      }
  }
}

// What a superblock's header stands for.
struct Expanded {
  // For each block, the scales of each of its parts, and then their biases.
  Floats groups[kSuperBlocks][4][kPanelVectors];
  Words grid_codes[kSuperBlocks][kBlockQuads][kPanelVectors];
};

template <int Id>
NOT_INLINED void expand_as(GgufTag<Id> tag, const uint8_t* header, const Codebook* codebook, Expanded& to) {
  using C = CodecOf<Lines<Id>::kType.coding, Lines<Id>::kType.bits>;
  const auto expand_scales = [&](const Lines<Id>& lines, int sub) ALWAYS_INLINE {
    UNROLLED for (int part = 0; part < C::kParts; part++) {
      const auto first = decode(tag, lines, sub, part * kBlockQuads / 2);
      to.groups[sub][part][lines.vector] = first.scale;
      if (has_biases(Lines<Id>::kType.coding)) to.groups[sub][C::kParts + part][lines.vector] = first.bias;
    }
  };
  if constexpr (C::kCoding == Coding::kGrid) {
    for (int sub = 0; sub < kSuperBlocks; sub++)
      for (int vector = 0; vector < kPanelVectors; vector++) {
        const Lines<Id> lines = {header, vector, codebook};
        Words codes[kBlockQuads];
        UNROLLED for (int quad = 0; quad < kBlockQuads; quad++) codes[quad] = decode(tag, lines, sub, quad).codes;
        UNROLLED for (int quad = 0; quad < kBlockQuads; quad++)
          to.grid_codes[sub][quad][vector] = look_up(codebook->levels, codes[quad]);
        expand_scales(lines, sub);
      }
  } else if constexpr (Lines<Id>::kType.inputs == kSuperInputs) {
    for (int vector = 0; vector < kPanelVectors; vector++)
      UNROLLED for (int sub = 0; sub < kSuperBlocks; sub++) {
        // Memory would otherwise stand idle meanwhile.
        __builtin_prefetch(header + kLeadBytes + (vector * kSuperBlocks + sub) * kCacheLineBytes, 0, 2);
        expand_scales({header, vector, codebook}, sub);
      }
  }
}

NOT_INLINED void expand(const Format& format, const uint8_t* header, Expanded& to) {
  with_gguf_type(format.gguf->id, [&](auto tag) { expand_as(tag, header, format.codebook, to); });
}
