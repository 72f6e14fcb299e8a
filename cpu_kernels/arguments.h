// The arguments of a call from outside, and checked access to them.
#pragma once

#include <stdexcept>
#include <string>

#include "kernels.h"

namespace mlxserve {

struct Argument {
  enum Kind : int64_t { kNone, kNumber, kBytes, kInt32s, kFloat32s, kOtherArray };

  Kind kind;
  double number;
  void* data;
  int64_t rows, columns;  // An array of one dimension is one row.
  int64_t writable;
};

inline void require(bool holds, const char* name, const char* complaint) {
  if (!holds) throw std::invalid_argument(std::string(name) + " " + complaint);
}

template <class T>
struct Array {
  T* data;
  long rows, columns;

  long size() const { return rows * columns; }
};

// Hands out arguments in order. Asking for elements that are not const asks for a writable array.
class Arguments {
 public:
  static constexpr long kAny = -1;

  Arguments(const Argument* first, long count) : next_(first), end_(first + count) {}

  double number(const char* name) {
    const Argument& argument = take(name);
    require(argument.kind == Argument::kNumber, name, "must be a number");
    return argument.number;
  }

  long integer(const char* name, long lowest, long highest = INT32_MAX) {
    const double value = number(name);
    require(value >= lowest && value <= highest && value == long(value), name, "is out of range");
    return long(value);
  }

  template <class T>
  Array<T> array(const char* name, long rows = kAny, long columns = kAny) {
    const Argument& given = take(name);
    if (std::is_same_v<const T, const float>)
      require(given.kind == Argument::kFloat32s, name, "must be a C-contiguous float32 array");
    else if (std::is_same_v<const T, const int32_t>)
      require(given.kind == Argument::kInt32s, name, "must be a C-contiguous int32 array");
    else
      require(given.kind == Argument::kBytes, name, "must be a C-contiguous uint8 array");
    require(reinterpret_cast<uintptr_t>(given.data) % alignof(T) == 0, name, "must be aligned");
    require(std::is_const_v<T> || given.writable, name, "must be writable");
    if (rows == kAny) rows = given.rows;
    if (columns == kAny) columns = given.columns;
    if (rows != given.rows || columns != given.columns)
      throw std::invalid_argument(std::string(name) + " has shape " + shape(given.rows, given.columns) +
                                  " but must have " + shape(rows, columns));
    return {static_cast<T*>(given.data), rows, columns};
  }

  // Takes the next argument only if it is None.
  bool skips_none() {
    const bool is_none = next_ != end_ && next_->kind == Argument::kNone;
    next_ += is_none;
    return is_none;
  }

  // Null for None.
  const float* optional_floats(const char* name, long rows, long columns) {
    return skips_none() ? nullptr : array<const float>(name, rows, columns).data;
  }

 private:
  const Argument& take(const char* name) {
    require(next_ != end_, name, "is missing");
    return *next_++;
  }

  static std::string shape(long rows, long columns) {
    return "[" + std::to_string(rows) + ", " + std::to_string(columns) + "]";
  }

  const Argument *next_, *end_;
};

}  // namespace mlxserve
