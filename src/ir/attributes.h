#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

namespace tilewire::ir {

/// `standard` is nearest-even, or full precision for exp and tanh.
enum class Rounding : std::uint8_t { standard, zero, down, up, away, full, approx };
enum class Padding : std::uint8_t { any, zero, neg_zero, nan, pos_inf, neg_inf };
enum class Order : std::uint8_t { weak, relaxed, acquire, release, acq_rel };
enum class Scope : std::uint8_t { none, block, device, system };
enum class Combine : std::uint8_t { add, set, min, max, bit_and, bit_or, bit_xor, mul };
enum class Compare : std::uint8_t { ge, gt, le, lt, eq, ne };
/// How a flag is ordered against a value: by the sign of their wrapping difference, so that a
/// counter may overflow, or as two integers.
enum class FlagOrdering : std::uint8_t { wrapping, as_signed, as_unsigned };
/// How a GPU's CTAs find the grid's blocks: one each; or as persistent CTAs, at a fixed stride,
/// from an atomic counter, or at a fixed stride in clusters of two.
enum class Schedule : std::uint8_t { direct, static_persistent, dynamic_persistent, clustered };
/// A group of a CTA's warps with a job of its own. What `any` may run, each that needs it runs. The
/// `sender` makes a block's `async` operations, and `dma` the launch's `transfers`.
enum class Role : std::uint8_t { any, consumer, producer, sender, dma };
/// How the threads of a role write to a channel's stage, beside what TMA brings.
enum class ThreadWrites : std::uint8_t { none, cp_async, st_shared };

/// From this `latency` on, an access is to data that is touched once.
inline constexpr int kStreamingLatency = 9;

enum class AttrKind : std::uint8_t { flag, integer, number, integers, text, choice };

// X(name, kind, the names of a choice's values in the order of its enum). Each has one meaning,
// which ops.def or gpu_ops.def gives.
#define TILEWIRE_ATTRIBUTES(X)                                                 \
  X(value, number, "")                                                         \
  X(axis, integer, "")                                                         \
  X(axes, integers, "")                                                        \
  X(rounding, choice, "standard zero down up away full approx")                \
  X(flush_to_zero, flag, "")                                                   \
  X(propagate_nan, flag, "")                                                   \
  X(compare, choice, "ge gt le lt eq ne")                                      \
  X(ordering, choice, "wrapping signed unsigned")                              \
  X(aligned, flag, "")                                                         \
  X(combine, choice, "add set min max and or xor mul")                         \
  X(reverse, flag, "")                                                         \
  X(fast_accumulate, flag, "")                                                 \
  X(divisor, integer, "")                                                      \
  X(padding, choice, "any zero neg_zero nan pos_inf neg_inf")                  \
  X(unchecked, flag, "")                                                       \
  X(order, choice, "weak relaxed acquire release acq_rel")                     \
  X(scope, choice, "none block device system")                                 \
  X(latency, integer, "")                                                      \
  X(no_tma, flag, "")                                                          \
  X(text, text, "")                                                            \
  X(schedule, choice, "direct static_persistent dynamic_persistent clustered") \
  X(network, flag, "")                                                         \
  X(bits, integer, "")                                                         \
  X(shape, integers, "")                                                       \
  X(role, choice, "any consumer producer sender dma")                          \
  X(from, choice, "any consumer producer sender dma")                          \
  X(to, choice, "any consumer producer sender dma")                            \
  X(thread_writes, choice, "none cp_async st_shared")                          \
  X(barrier_id, integer, "")                                                   \
  X(whole_vectors, flag, "")                                                   \
  X(bytes, integer, "")                                                        \
  X(offset, integer, "")                                                       \
  X(part, integer, "")                                                         \
  X(outlives_uses, flag, "")                                                   \
  X(store_buffer, integer, "")                                                 \
  X(global, flag, "")                                                          \
  X(pending, integer, "")                                                      \
  X(stages, integer, "")                                                       \
  X(barriers, integer, "")                                                     \
  X(arrivals, integer, "")                                                     \
  X(late_release, flag, "")                                                    \
  X(expected_bytes, integer, "")                                               \
  X(load_bit, integer, "")                                                     \
  X(deciding_words, integers, "")                                              \
  X(tag, integer, "")                                                          \
  X(proxy_fence, flag, "")                                                     \
  X(adds, flag, "")                                                            \
  X(source_only, flag, "")                                                     \
  X(threads, integer, "")                                                      \
  X(first_thread, integer, "")                                                 \
  X(registers, integer, "")                                                    \
  X(any_order, flag, "")                                                       \
  X(no_deadline, flag, "")                                                     \
  X(shares_slot, flag, "")                                                     \
  X(async, flag, "")                                                           \
  X(prefetch, flag, "")                                                        \
  X(speculative, flag, "")                                                     \
  X(transfers, flag, "")

enum class Attr : std::uint8_t {
#define TILEWIRE_ENUMERATOR(name, kind, choices) name,
  TILEWIRE_ATTRIBUTES(TILEWIRE_ENUMERATOR)
#undef TILEWIRE_ENUMERATOR
};

struct AttrInfo {
  Attr attr;
  std::string_view name;
  AttrKind kind;
  std::vector<std::string_view> choices;
};

std::span<const AttrInfo> attribute_table();
const AttrInfo& info(Attr attr);

/// Flags and choices are integers. A number is a double for a float, else the integer's value
/// wrapped into 64 bits.
using AttrValue = std::variant<std::int64_t, double, std::vector<std::int64_t>, std::string>;

/// An operation's compile-time options. One that is absent reads as zero, false or empty, and an
/// integer zero is never stored, so equal options are equal lists.
class Attributes {
 public:
  struct Entry {
    Entry(Attr attr, AttrValue value) : attr(attr), value(std::move(value)) {}
    template <class T>
    requires std::is_enum_v<T> || std::is_integral_v<T> Entry(Attr attr, T value)
        : attr(attr), value(static_cast<std::int64_t>(value)) {}

    Attr attr;
    AttrValue value;
  };

  Attributes() = default;
  Attributes(std::initializer_list<Entry> entries);

  void set(Entry entry);

  /// An integer, a flag or a choice.
  template <class T = std::int64_t>
  [[nodiscard]] T get(Attr attr) const {
    return static_cast<T>(integer(attr));
  }
  [[nodiscard]] bool flag(Attr attr) const { return integer(attr) != 0; }
  [[nodiscard]] double real(Attr attr) const;
  [[nodiscard]] std::vector<std::int64_t> integers(Attr attr) const;
  [[nodiscard]] std::string text(Attr attr) const;

  /// In the order of `Attr`.
  [[nodiscard]] const std::vector<Entry>& entries() const { return entries_; }

  /// Doubles compare by their bits, so NaN equals itself and the two zeros differ.
  bool operator==(const Attributes& other) const;

 private:
  [[nodiscard]] std::int64_t integer(Attr attr) const;
  template <class T>
  [[nodiscard]] T find(Attr attr) const;

  std::vector<Entry> entries_;
};

}  // namespace tilewire::ir
