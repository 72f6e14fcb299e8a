// Vectors of kLanes elements. Arithmetic, shifts and comparisons are the compiler's own operators.
#pragma once

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef uint16_t Pairs __attribute__((vector_size(4 * kLanes)));
