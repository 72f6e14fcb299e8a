// Support for the entry point that compiler.py appends to a kernel.
#pragma once
#pragma clang system_header

// Becomes whatever a kernel's parameter is: a pointer to the buffer, or a reference to its first element.
struct EmulatorBuffer {
  void* address;
  template <class T> operator T*() const { return (T*)address; }
  template <class T, class = metal::enable_if_t<__is_arithmetic(T)>>
  operator T&() const { return *(T*)address; }
};

inline metal::uint3 emulator_triple(const unsigned* values) { return {values[0], values[1], values[2]}; }

// clang calls this to round a float to bfloat, and libgcc has it only from version 13.
extern "C" __attribute__((visibility("hidden"))) bfloat __truncsfbf2(float value) {
  const uint bits = as_type<uint>(value);
  const uint rounded = value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1);
  return as_type<bfloat>(ushort(rounded >> 16));
}
