#pragma once

#include <atomic>
#include <cstring>
#include <limits>
#include <memory>
#include <span>
#include <string>

#include "cpu/code.h"
#include "ir/argument.h"
#include "sync/wait.h"

namespace tilewire::cpu {

/// An array in a frame. An `Axis` for each axis follows it.
struct ArrayView {
  struct Axis {
    std::int64_t extent;
    std::int64_t stride;  // in elements
  };

  /// The extent of raw memory, which takes any offset, even a negative one.
  static constexpr std::int64_t kUnbounded = std::numeric_limits<std::int64_t>::max();

  std::byte* data;
  const ir::Symmetric* symmetric;
  std::int32_t parameter;  // that it came from, for its name
  std::int32_t pe;         // whose copy it is

  static std::size_t bytes(int rank) { return sizeof(ArrayView) + rank * sizeof(Axis); }
  Axis* axes() { return reinterpret_cast<Axis*>(this + 1); }
  [[nodiscard]] const Axis* axes() const { return reinterpret_cast<const Axis*>(this + 1); }

  void assign(const ir::ArrayArgument& array, std::int32_t from_parameter, std::int32_t on_pe) {
    *this = {static_cast<std::byte*>(array.data), array.symmetric, from_parameter, on_pe};
    for (std::size_t k = 0; k < array.shape.size(); ++k) {
      axes()[k] = {array.shape[k], array.strides[k]};
    }
  }
};

/// A list in a frame.
struct ListView {
  const ir::ArrayArgument* items;
  std::int32_t length;
  std::int32_t parameter;
};

class Monitor;
struct WorldState;

/// What the blocks of one launch have in common.
struct LaunchContext {
  const Code* code;
  ir::Grid grid;
  WorldState* world;  // null outside a world
  int pe;
  double timeout_seconds;
  /// Outermost first. Only code with probes calls them.
  std::span<Monitor* const> monitors;

  [[nodiscard]] std::int64_t blocks() const {
    const std::int64_t count = std::int64_t{grid[0]} * grid[1] * grid[2];
    return count == 0 && code->has_transfers ? 1 : count;
  }
};

/// What a parked block waits for.
class Wait {
 public:
  virtual ~Wait() = default;
  /// May be called from any thread, and changes nothing.
  [[nodiscard]] virtual bool is_over() const = 0;
  /// Completes "waits for ...".
  [[nodiscard]] virtual std::string describe() const = 0;

  const sync::Clock::time_point since = sync::Clock::now();
};

class PendingCollective;

/// An `arrive` that its block has yet to await.
struct Arrival {
  std::int32_t team;
  std::shared_ptr<PendingCollective> pending;
};

struct FrameDeleter {
  void operator()(std::byte* frame) const { ::operator delete(frame, kAlignment); }
  static constexpr std::align_val_t kAlignment{64};
};

/// One block of a grid, running or suspended. When it ends, it becomes another.
struct Block {
  const LaunchContext* launch;
  std::unique_ptr<std::byte, FrameDeleter> frame;
  std::uint32_t position = 0;  // of the instruction to run
  std::int64_t number = 0;     // the linear id
  std::array<std::int32_t, 3> id{};
  /// Changes with every value that a polling access reads; a loop can tell from it if it is stuck.
  std::uint64_t observed = 0;
  /// It may point into the frame, and so must be destroyed first.
  std::unique_ptr<Wait> wait;
  std::vector<Arrival> arrivals;

  [[nodiscard]] std::byte* at(Slot slot) const { return frame.get() + slot; }
  template <class T>
  [[nodiscard]] T& get(Slot slot) const {
    return *reinterpret_cast<T*>(at(slot));
  }
  template <class T>
  [[nodiscard]] T* elements(Slot slot) const {
    return reinterpret_cast<T*>(at(slot));
  }

  /// A signed scalar of `width` bytes.
  [[nodiscard]] std::int64_t integer(Slot slot, int width) const {
    if (width == 4) return get<std::int32_t>(slot);
    if (width == 8) return get<std::int64_t>(slot);
    return width == 2 ? get<std::int16_t>(slot) : get<std::int8_t>(slot);
  }
  void set_integer(Slot slot, int width, std::int64_t value) const {
    switch (width) {
      case 1: get<std::int8_t>(slot) = static_cast<std::int8_t>(value); break;
      case 2: get<std::int16_t>(slot) = static_cast<std::int16_t>(value); break;
      case 4: get<std::int32_t>(slot) = static_cast<std::int32_t>(value); break;
      default: get<std::int64_t>(slot) = value;
    }
  }

  void observe(Slot slot, std::size_t bytes);

  [[nodiscard]] const Location& location() const {
    return launch->code->instructions[position].location;
  }
  [[nodiscard]] const std::string& name_of(std::int32_t parameter) const {
    return launch->code->parameters[parameter].name;
  }
  /// Such as "PE 1, block (3, 0, 0) of kernel 'f' at f.py:12".
  [[nodiscard]] std::string describe() const;
};

/// Such as " at ring.py:7"; empty for an unknown place.
std::string at_line(const Location& location);

/// Runs `block` until it ends, parks or spins, or until `fuel` is spent at the end of a loop.
Outcome run(Block& block, std::int64_t& fuel);

}  // namespace tilewire::cpu
