// Runs a compiled kernel, with one fiber for each GPU thread.
//
// A simdgroup runs all the way to its next barrier before the next one starts. That is the most lopsided
// schedule a GPU may choose, so a missing barrier shows in one of the two directions.

#include <setjmp.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <iterator>

#include "include/emulator.h"

const EmulatorThread* emulator_thread;

// Saves the callee-saved registers on this stack and its top in *from, then resumes the stack `to`.
extern "C" __attribute__((visibility("hidden"))) void switch_stack(void** from, void* to);

#if defined(__x86_64__)
constexpr int FRAME_WORDS = 8, RETURN_WORD = 6;
asm(R"(.pushsection .text
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi); mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
.popsection)");
#elif defined(__aarch64__)
constexpr int FRAME_WORDS = 20, RETURN_WORD = 11;
asm(R"(.pushsection .text
.balign 4
switch_stack:
  sub sp, sp, #160
  stp x19, x20, [sp]; stp x21, x22, [sp, #16]; stp x23, x24, [sp, #32]
  stp x25, x26, [sp, #48]; stp x27, x28, [sp, #64]; stp x29, x30, [sp, #80]
  stp d8, d9, [sp, #96]; stp d10, d11, [sp, #112]; stp d12, d13, [sp, #128]; stp d14, d15, [sp, #144]
  mov x2, sp; str x2, [x0]; mov sp, x1
  ldp x19, x20, [sp]; ldp x21, x22, [sp, #16]; ldp x23, x24, [sp, #32]
  ldp x25, x26, [sp, #48]; ldp x27, x28, [sp, #64]; ldp x29, x30, [sp, #80]
  ldp d8, d9, [sp, #96]; ldp d10, d11, [sp, #112]; ldp d12, d13, [sp, #128]; ldp d14, d15, [sp, #144]
  add sp, sp, #160
  ret
.popsection)");
#else
#error "The emulator runs on x86-64 and aarch64."
#endif

namespace {

constexpr unsigned MAX_THREADS = 1024;
constexpr size_t MAX_SHARED_BYTES = 32768;
// Not a power of two, so that the stacks do not all fall into the same cache sets.
constexpr size_t STACK_BYTES = 65536 + 320;
constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE, SIGVTALRM};

enum class State { ready, at_collective, at_barrier, done };

struct Fiber {
  void* stack_top;
  Fiber* next;  // The lane that runs after this one, if any.
  State state;
  int line;
  EmulatorCollective operation;
  void* operand;
  EmulatorThread thread;
};

alignas(64) char stacks[MAX_THREADS][STACK_BYTES];
Fiber fibers[MAX_THREADS];
Fiber* current;
void* scheduler_stack;

void (*kernel)(void**);
void** buffers;
bool reversed;

void* shared_arrays[MAX_SHARED_BYTES];
size_t shared_count, shared_bytes;

struct {
  const char* buffer;
  size_t bytes;
  unsigned* counts;
} watched;

void count_load(const char* address, size_t size) {
  const size_t offset = size_t(address) - size_t(watched.buffer);
  if (offset >= watched.bytes) return;
  for (size_t i = offset; i < std::min(offset + size, watched.bytes); i++) watched.counts[i]++;
}

sigjmp_buf escape;
char fault[256];

[[noreturn]] void fail(const char* format, int line = 0) {
  snprintf(fault, sizeof fault, format, line);
  siglongjmp(escape, 1);
}

void on_signal(int number) {
  if (number == SIGSEGV || number == SIGBUS) fail("access outside a buffer, or write to an input");
  if (number == SIGVTALRM) fail("still running at the time limit");
  fail("trap: array index out of bounds, misaligned load, integer overflow or division by zero");
}

unsigned in_order(unsigned index, unsigned count) { return reversed ? count - 1 - index : index; }

void resume(Fiber* fiber, void** from) {
  current = fiber;
  if (fiber) emulator_thread = &fiber->thread;
  switch_stack(from, fiber ? fiber->stack_top : scheduler_stack);
}

void park(State state, int line) {
  current->state = state;
  current->line = line;
  resume(current->next, &current->stack_top);
}

void start_thread() {
  kernel(buffers);
  park(State::done, 0);
}

// Whether the threads wait in `state`. Either all do, and at the same line, or none.
bool all_wait(Fiber* first, unsigned count, State state, const char* complaint) {
  Fiber* end = first + count;
  Fiber* waiting = std::find_if(first, end, [&](Fiber& fiber) { return fiber.state == state; });
  if (waiting == end) return false;
  for (Fiber* fiber = first; fiber != end; fiber++) {
    if (fiber->state != state || fiber->line != waiting->line) fail(complaint, waiting->line);
  }
  return true;
}

void run_simdgroup(Fiber* lanes, unsigned count) {
  const char* complaint = "the SIMD operation at line %d is not reached by all 32 lanes";
  for (unsigned i = 0; i < count; i++) {
    lanes[in_order(i, count)].next = i + 1 < count ? &lanes[in_order(i + 1, count)] : nullptr;
  }
  for (;;) {
    resume(&lanes[in_order(0, count)], &scheduler_stack);
    if (!all_wait(lanes, count, State::at_collective, complaint)) return;
    if (count < EMULATOR_LANES) fail(complaint, lanes->line);
    void* operands[EMULATOR_LANES];
    for (unsigned lane = 0; lane < count; lane++) operands[lane] = lanes[lane].operand;
    lanes->operation(operands);
  }
}

void run_threadgroup(EmulatorThread thread, const unsigned* full_size) {
  const unsigned count = thread.group_size[0] * thread.group_size[1] * thread.group_size[2];
  if (count > MAX_THREADS) fail("more than 1024 threads in a threadgroup");
  for (unsigned index = 0; index < count; index++) {
    thread.index = index;
    for (unsigned axis = 0, rest = index; axis < 3; rest /= thread.group_size[axis++]) {
      thread.position[axis] = rest % thread.group_size[axis];
      thread.grid_position[axis] = thread.group_position[axis] * full_size[axis] + thread.position[axis];
    }
    void** frame = reinterpret_cast<void**>(std::end(stacks[index])) - FRAME_WORDS;
    frame[RETURN_WORD] = reinterpret_cast<void*>(start_thread);
    fibers[index] = {frame, nullptr, State::ready, 0, nullptr, nullptr, thread};
  }
  shared_count = shared_bytes = 0;
  const unsigned simdgroups = (count + EMULATOR_LANES - 1) / EMULATOR_LANES;
  do {
    for (unsigned i = 0; i < simdgroups; i++) {
      const unsigned first = in_order(i, simdgroups) * EMULATOR_LANES;
      run_simdgroup(fibers + first, std::min(EMULATOR_LANES, count - first));
    }
  } while (all_wait(fibers, count, State::at_barrier, "the barrier at line %d is not reached by all threads"));
}

// The grid counts threads, so the last threadgroup along an axis may be smaller.
void run_grid(const unsigned* grid, const unsigned* group_size) {
  EmulatorThread thread{};
  unsigned groups = 1;
  for (int axis = 0; axis < 3; axis++) {
    thread.group_count[axis] = (grid[axis] + group_size[axis] - 1) / group_size[axis];
    groups *= thread.group_count[axis];
  }
  for (unsigned i = 0; i < groups; i++) {
    for (unsigned axis = 0, rest = in_order(i, groups); axis < 3; rest /= thread.group_count[axis++]) {
      thread.group_position[axis] = rest % thread.group_count[axis];
      const unsigned remaining = grid[axis] - thread.group_position[axis] * group_size[axis];
      thread.group_size[axis] = std::min(group_size[axis], remaining);
    }
    run_threadgroup(thread, group_size);
  }
}

// While it lives, a crash or an endless loop ends the dispatch rather than the process.
class FaultCatcher {
 public:
  explicit FaultCatcher(int limit_seconds) {
    struct sigaction action{};
    action.sa_handler = on_signal;
    for (size_t i = 0; i < std::size(SIGNALS); i++) sigaction(SIGNALS[i], &action, &previous_[i]);
    sigevent event{};
    event.sigev_notify = SIGEV_THREAD_ID;
    event.sigev_signo = SIGVTALRM;
    event._sigev_un._tid = syscall(SYS_gettid);
    timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &timer_);
    const itimerspec limit{{0, 0}, {limit_seconds, 0}};
    timer_settime(timer_, 0, &limit, nullptr);
  }

  ~FaultCatcher() {
    timer_delete(timer_);
    for (size_t i = 0; i < std::size(SIGNALS); i++) sigaction(SIGNALS[i], &previous_[i], nullptr);
  }

 private:
  struct sigaction previous_[std::size(SIGNALS)];
  timer_t timer_;
};

}  // namespace

void emulator_barrier(int line) { park(State::at_barrier, line); }

void emulator_collective(EmulatorCollective operation, void* operand, int line) {
  current->operation = operation;
  current->operand = operand;
  park(State::at_collective, line);
}

// The first thread of a threadgroup to declare an array fills it with NaN.
void emulator_declare_shared(void* memory, unsigned long bytes) {
  if (std::count(shared_arrays, shared_arrays + shared_count, memory)) return;
  shared_bytes += bytes;
  if (shared_bytes > MAX_SHARED_BYTES) fail("more than 32 KiB of threadgroup memory");
  shared_arrays[shared_count++] = memory;
  memset(memory, 0xff, bytes);
}

// From now on, counts[i] is how often byte i of the buffer is loaded, by kernels that were built to tell.
extern "C" void emulator_watch(const char* buffer, size_t bytes, unsigned* counts) {
  watched = {buffer, bytes, counts};
}

// clang's -fsanitize-coverage=trace-loads calls these before every load.
#define COUNT_LOADS(size) \
  extern "C" void __sanitizer_cov_load##size(const char* address) { count_load(address, size); }
COUNT_LOADS(1) COUNT_LOADS(2) COUNT_LOADS(4) COUNT_LOADS(8) COUNT_LOADS(16)

// Returns null, or what went wrong.
extern "C" const char* emulator_dispatch(void (*entry)(void**), void** addresses, const unsigned* grid,
                                         const unsigned* group_size, int backwards, int limit_seconds) {
  kernel = entry;
  buffers = addresses;
  reversed = backwards;
  FaultCatcher catcher(limit_seconds);
  if (sigsetjmp(escape, 1)) return fault;
  run_grid(grid, group_size);
  return nullptr;
}
