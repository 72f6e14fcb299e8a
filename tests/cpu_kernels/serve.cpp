// Takes the extension's calls over a pipe, for emulation.py. Usage: serve THREADS
// KERNELS is defined on the compiler's command line.
//
//   request   name[32] | count | count * (Argument | its array, if it is one)
//   reply     result | every writable array
#include <cstdio>

#include "calls.h"

using namespace mlxserve;

static bool receive(void* to, size_t bytes) { return fread(to, 1, bytes, stdin) == bytes; }

int main(int, char** command) {
  Context context(KERNELS, atoi(command[1]));
  char name[32];
  int64_t count;
  while (receive(name, sizeof name) && receive(&count, sizeof count)) {
    std::vector<Argument> given(count);
    std::vector<std::vector<char>> arrays(count);
    for (int64_t i = 0; i < count; i++) {
      receive(&given[i], sizeof(Argument));
      arrays[i].resize(given[i].rows * given[i].columns * (given[i].kind == Argument::kBytes ? 1 : 4));
      given[i].data = arrays[i].data();
      receive(given[i].data, arrays[i].size());
    }
    Arguments arguments(given.data(), count);
    for (const Call& call : kCalls) {
      if (strcmp(call.name, name)) continue;
      const int64_t result = call.run(context, arguments);
      fwrite(&result, sizeof result, 1, stdout);
    }
    for (int64_t i = 0; i < count; i++)
      if (given[i].writable) fwrite(arrays[i].data(), 1, arrays[i].size(), stdout);
    fflush(stdout);
  }
}
