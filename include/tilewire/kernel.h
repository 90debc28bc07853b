#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <variant>

#include "tilewire/channels.h"
#include "tilewire/error.h"
#include "tilewire/tile.h"
#include "tilewire/world.h"

namespace tilewire {

namespace api {
class KernelCode;

/// How a kernel's function takes a parameter. The last three are compile-time constants.
enum class Takes : std::uint8_t {
  scalar,
  array,
  long_array,
  list,
  team,
  gathered,
  scattered_sum,
  queue,
  counters,
  integer,
  real,
  dtype
};
using Parameter =
    std::variant<Tile, Array, LongArray, ArrayList, KernelTeam, comm::Gathered, comm::ScatteredSum,
                 comm::Queue, comm::Counters, std::int64_t, double, DType>;

template <class T>
using HeldAs = std::conditional_t<std::is_integral_v<T>, std::int64_t,
                                  std::conditional_t<std::is_floating_point_v<T>, double, T>>;

[[noreturn]] void refuse_constant(std::size_t position, std::int64_t value);

template <class T>
T parameter_as(std::span<const Parameter> parameters, std::size_t i) {
  const auto& held = std::get<HeldAs<T>>(parameters[i]);
  if constexpr (std::is_integral_v<T>) {
    if (static_cast<std::int64_t>(static_cast<T>(held)) != held) refuse_constant(i, held);
  }
  return static_cast<T>(held);
}
}  // namespace api

/// One argument of a launch. It refers to what it is made of, so it lasts no longer than the call.
class Argument {
 public:
  struct Scalar {
    DType dtype;
    std::int64_t integer;
    double real;
  };
  using Value =
      std::variant<Scalar, DType, ArrayRef, std::span<const ArrayRef>, const Team*, const Channel*>;

  template <Number T>
  Argument(T number)
      : value_(Scalar{dtype_of<T>(), std::is_integral_v<T> ? static_cast<std::int64_t>(number) : 0,
                      static_cast<double>(number)}) {}
  Argument(DType dtype) : value_(dtype) {}
  Argument(const ArrayRef& array) : value_(array) {}
  template <std::ranges::contiguous_range Values>
  requires Number<std::ranges::range_value_t<Values>> Argument(Values& values)
      : value_(ArrayRef(values)) {}
  Argument(const std::vector<ArrayRef>& list) : value_(std::span(list)) {}
  Argument(const Team& team) : value_(&team) {}
  Argument(const Channel& channel) : value_(&channel) {}

  [[nodiscard]] const Value& value() const { return value_; }

 private:
  Value value_;
};

struct Grid {
  Grid(std::int64_t x_blocks, std::int64_t y_blocks = 1, std::int64_t z_blocks = 1)
      : x(x_blocks), y(y_blocks), z(z_blocks) {}

  std::int64_t x, y, z;
};

/// What the CUDA back end makes of a kernel.
struct Inspection {
  std::string ir;
  std::string source;
  std::string ptx;
  int registers = 0;
  int spilled_bytes = 0;
  int shared_bytes = 0;
  /// The fast paths that were missed, each as "file:line: why".
  std::vector<std::string> remarks;
};

struct KernelOptions {
  /// Of the parameters, for errors and the timeline.
  std::vector<std::string> names{};
  /// The whole grid is resident, so any block may wait for any other.
  bool cooperative = false;
  /// Hints. Zero leaves the choice to the compiler.
  int occupancy = 0;
  int num_worker_warps = 0;
};

/// A tile kernel, with all that has been compiled of it. Copies share that, and any number of
/// threads may launch one. Every call throws `Error`.
class Kernel {
 public:
  /// `function` takes `Array`, `LongArray`, `ArrayList`, `KernelTeam`, channels and, for a run-time
  /// scalar, `Tile`. A plain number or a `DType` is a constant, for each value of which it runs
  /// anew.
  template <class Function>
  Kernel(std::string name, Function function, KernelOptions options = {},
         Line line = Line::current())
      : Kernel(traced(std::move(name), std::function(std::move(function)), std::move(options),
                      line)) {}

  /// From a file that `tilewire export` wrote. The name may be left out if it holds one kernel. A
  /// launch passes the arguments that are not constants, with tuples and dataclasses flattened.
  static Kernel load(const std::filesystem::path& file, const std::string& name = "");

  /// The arrays choose the back end. On the CPU it returns when the kernel has ended, and on a GPU
  /// when it is on `stream`.
  void launch(Stream stream, Grid grid, const std::vector<Argument>& arguments) const;

  /// Compiles and loads without a launch, and returns how many blocks can be resident.
  std::int64_t prepare(const std::vector<Argument>& arguments) const;

  /// Needs NVRTC but no GPU. In a PE it compiles for that world.
  [[nodiscard]] Inspection inspect(const std::vector<Argument>& arguments,
                                   const std::string& arch = "sm_90a") const;

 private:
  using Body = std::function<void(std::span<const api::Parameter>)>;

  explicit Kernel(std::shared_ptr<api::KernelCode> code) : code_(std::move(code)) {}

  static std::shared_ptr<api::KernelCode> traced(std::string name, std::vector<api::Takes> takes,
                                                 Body body, KernelOptions options, Line line);

  template <class... Ts>
  static std::shared_ptr<api::KernelCode> traced(std::string name,
                                                 std::function<void(Ts...)> function,
                                                 KernelOptions options, Line line) {
    const auto takes = []<class T>(std::type_identity<T>) {
      return static_cast<api::Takes>(api::Parameter(api::HeldAs<T>{}).index());
    };
    Body body = [function](std::span<const api::Parameter> parameters) {
      [&]<std::size_t... kI>(std::index_sequence<kI...>) {
        function(api::parameter_as<std::remove_cvref_t<Ts>>(parameters, kI)...);
      }
      (std::index_sequence_for<Ts...>());
    };
    return traced(std::move(name), {takes(std::type_identity<std::remove_cvref_t<Ts>>())...},
                  std::move(body), std::move(options), line);
  }

  std::shared_ptr<api::KernelCode> code_;
};

}  // namespace tilewire
