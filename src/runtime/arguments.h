#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory_resource>
#include <optional>
#include <span>
#include <vector>

#include "cuda/compile.h"
#include "ir/argument.h"
#include "ir/ir.h"
#include "support/array_view.h"

namespace tilewire::runtime {

/// What a parameter's annotation asks of an array. An axis may count from the end.
struct ArrayOptions {
  DType index_dtype = DType::int32;
  std::vector<int> static_shape_axes;
  std::vector<int> static_stride_axes;
  bool is_restrict = false;
};

/// All that a compiled kernel knows of an array, or of every array of a list.
struct ArraySignature {
  DType dtype{};
  ir::ArrayFacts facts;
  std::uint32_t static_shape = 0;  // bit k: the extent of axis k is compiled in
  std::uint32_t static_strides = 0;
  ir::ArrayArgument example;  // gives the rank and the static values
};

/// The arguments of one launch: their run-time values, and the key of the kernel that serves them.
/// A small launch allocates nothing. Errors do not name the argument; the caller adds that.
class Arguments {
 public:
  Arguments() {
    key_.reserve(48);
    values_.reserve(16);
    read_only_.reserve(16);
  }

  void add_scalar(DType dtype, std::uint64_t bits);
  ArraySignature add_array(const ArrayView& view, const ArrayOptions& options);
  ArraySignature add_list(std::span<const ArrayView> views, const ArrayOptions& options);
  /// `team` must outlive the launch call.
  void add_team(const ir::Team& team);

  /// For constants and structure. The caller starts each entry with a negative word of its own.
  void add_to_key(std::int64_t word) { key_.push_back(word); }
  /// Comes last. Without a target the kernel is for the CPU.
  void add_setting_to_key(int n_pes, const std::optional<cuda::Target>& target) {
    key_.push_back(n_pes);
    if (!target) return;
    key_.push_back(target->sm << 6 | target->emulates_link << 5 | target->spans_network() << 4 |
                   target->observed << 3 | target->portable << 2 | target->system_scope << 1 |
                   target->multicast);
  }

  [[nodiscard]] std::span<const std::int64_t> key() const { return key_; }
  [[nodiscard]] std::span<ir::Argument> values() { return values_; }
  [[nodiscard]] bool read_only(std::size_t parameter) const { return read_only_[parameter]; }

  /// Where the arrays are; nothing if there are none.
  [[nodiscard]] std::optional<Device> device() const { return device_; }

  /// The arrays of a parameter that is an array or a list.
  [[nodiscard]] std::span<ir::ArrayArgument> arrays_of(std::size_t parameter);

  /// Memory that lasts as long as this object.
  [[nodiscard]] std::pmr::memory_resource* arena() { return &arena_; }

 private:
  ArraySignature bind(const ArrayView& view, const ArrayOptions& options);
  void add_to_key(const ArraySignature& signature, bool is_list);

  std::array<std::byte, 4096> buffer_;
  std::pmr::monotonic_buffer_resource arena_{buffer_.data(), buffer_.size()};
  std::pmr::vector<std::int64_t> key_{&arena_};
  std::pmr::vector<ir::Argument> values_{&arena_};
  std::pmr::vector<char> read_only_{&arena_};
  std::optional<Device> device_;
};

}  // namespace tilewire::runtime
