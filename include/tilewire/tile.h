#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "tilewire/array_ref.h"

/// The values of a kernel. Its C++ function runs once, when the kernel is compiled, and what it
/// does with these becomes the program of a block.
namespace tilewire {

namespace ir::build {
struct Operand;
}
namespace api {
class Trace;
}

/// A line of the user's source. Calls take it as a last argument, which is always left out.
struct Line {
  const char* file;
  int number;

  static constexpr Line current(const char* file = __builtin_FILE(),
                                int number = __builtin_LINE()) {
    return {file, number};
  }
};

/// Holds one value of a kernel. Assignments inside `branch` and the loops take effect at run time.
class Variable {
 public:
  Variable(const Variable& other);
  Variable& operator=(const Variable& other);
  ~Variable();

 protected:
  Variable();
  static Variable literal(DType kind, std::uint64_t integer, double real);

 private:
  friend api::Trace;

  std::shared_ptr<const ir::build::Operand> operand_;
  std::uint64_t birth_;  // how many branches and loops this thread had begun
};

/// A tile, or with no axes a scalar. A number becomes a literal, which takes the dtype that it
/// meets.
class Tile : public Variable {
 public:
  Tile() = default;
  template <Number T>
  Tile(T number)
      : Variable(literal(dtype_of<T>(),
                         std::is_integral_v<T> ? static_cast<std::uint64_t>(number) : 0,
                         static_cast<double>(number))) {}

  [[nodiscard]] DType dtype(Line line = Line::current()) const;
  [[nodiscard]] Shape shape(Line line = Line::current()) const;

  [[nodiscard]] Tile astype(DType dtype, Line line = Line::current()) const;
  [[nodiscard]] Tile bitcast(DType dtype, Line line = Line::current()) const;
  /// One extent may be -1.
  [[nodiscard]] Tile reshape(const Shape& shape, Line line = Line::current()) const;
  [[nodiscard]] Tile broadcast_to(const Shape& shape, Line line = Line::current()) const;
  [[nodiscard]] Tile expand_dims(int axis, Line line = Line::current()) const;
  [[nodiscard]] Tile permute(const Shape& axes, Line line = Line::current()) const;
  [[nodiscard]] Tile transpose(int axis0 = 0, int axis1 = 1, Line line = Line::current()) const;
};

/// A tile or a number where it is used. It is how an operator learns its line.
struct TileLike {
  TileLike(const Tile& value, Line where = Line::current()) : tile(value), line(where) {}
  template <Number T>
  TileLike(T number, Line where = Line::current()) : tile(number), line(where) {}

  Tile tile;
  Line line;
};

/// An entry for each axis.
using Index = std::vector<TileLike>;

/// An array inside a kernel. Its extents, strides and indices are int32.
class Array : public Variable {
 public:
  Array() = default;

  [[nodiscard]] DType dtype(Line line = Line::current()) const;
  [[nodiscard]] int ndim(Line line = Line::current()) const;
  [[nodiscard]] Tile shape(int axis, Line line = Line::current()) const;
  [[nodiscard]] Tile stride(int axis, Line line = Line::current()) const;
  [[nodiscard]] Array slice(int axis, const TileLike& start, const TileLike& stop) const;
};

/// As a kernel's parameter, an array that is indexed with int64.
class LongArray : public Array {
 public:
  LongArray() = default;
};

/// Arrays of one dtype and rank.
class ArrayList : public Variable {
 public:
  ArrayList() = default;

  [[nodiscard]] Tile size(Line line = Line::current()) const;
  Array operator[](const TileLike& index) const;
};

/// A team inside a kernel. One that is default-constructed stands for the world.
class KernelTeam : public Variable {
 public:
  KernelTeam() = default;
};

// Operands are promoted and broadcast as in Python. On two integers `/` and `%` round down.
Tile operator+(const TileLike& x, const TileLike& y);
Tile operator-(const TileLike& x, const TileLike& y);
Tile operator*(const TileLike& x, const TileLike& y);
Tile operator/(const TileLike& x, const TileLike& y);
Tile operator%(const TileLike& x, const TileLike& y);
Tile operator&(const TileLike& x, const TileLike& y);
Tile operator|(const TileLike& x, const TileLike& y);
Tile operator^(const TileLike& x, const TileLike& y);
Tile operator<<(const TileLike& x, const TileLike& y);
Tile operator>>(const TileLike& x, const TileLike& y);
Tile operator==(const TileLike& x, const TileLike& y);
Tile operator!=(const TileLike& x, const TileLike& y);
Tile operator<(const TileLike& x, const TileLike& y);
Tile operator<=(const TileLike& x, const TileLike& y);
Tile operator>(const TileLike& x, const TileLike& y);
Tile operator>=(const TileLike& x, const TileLike& y);
Tile operator-(const TileLike& x);
Tile operator~(const TileLike& x);
Tile operator!(const TileLike& x);

inline Tile& operator+=(Tile& x, const TileLike& y) { return x = TileLike(x, y.line) + y; }
inline Tile& operator-=(Tile& x, const TileLike& y) { return x = TileLike(x, y.line) - y; }
inline Tile& operator*=(Tile& x, const TileLike& y) { return x = TileLike(x, y.line) * y; }
inline Tile& operator/=(Tile& x, const TileLike& y) { return x = TileLike(x, y.line) / y; }

}  // namespace tilewire
