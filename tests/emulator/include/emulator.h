// What compiled kernels and runtime.cpp share. It includes nothing, because kernels see no system headers.
#pragma once

constexpr unsigned EMULATOR_LANES = 32;

struct EmulatorThread {
  unsigned group_position[3];
  unsigned group_count[3];
  unsigned position[3];
  unsigned group_size[3];
  unsigned grid_position[3];
  unsigned index;
};

// Runs once for a simdgroup, given what each of its lanes passed as `operand`.
typedef void (*EmulatorCollective)(void** operands);

extern "C" {
extern const EmulatorThread* emulator_thread;
void emulator_barrier(int line);
void emulator_collective(EmulatorCollective operation, void* operand, int line);
void emulator_declare_shared(void* memory, unsigned long bytes);
}
