#include <algorithm>
#include <bit>
#include <cfenv>
#include <cstring>

#include "cpu/block.h"
#include "cpu/steps/steps.h"

namespace tilewire::cpu {
namespace {

/// Cuts an element-wise operation into runs, in each of which every operand is either dense or a
/// single element. The latter is repeated in a buffer that stays in the first-level cache.
class Broadcaster {
 public:
  Broadcaster(Loop loop, int width, const ir::Shape& shape, const std::vector<Stretched>& operands)
      : loop_(loop), width_(width), count_(ir::element_count(shape)) {
    for (const Stretched& operand : operands) {
      Operand plan{operand.width, operand.repetition, bits_present(shape, operand.shape)};
      plan.repeated = (plan.present & 1) == 0;
      const std::uint64_t unlike_lowest = plan.repeated ? plan.present : ~plan.present;
      run_ = std::min(run_, std::int64_t{1} << std::countr_zero(unlike_lowest | count_));
      operands_.push_back(plan);
    }
    for (Operand& operand : operands_) {
      for (std::int64_t bit = run_; bit < count_; bit *= 2) {
        // Setting this bit of the result's index clears those below it, down to the run's.
        const auto below = [&](std::int64_t end) {
          return std::int64_t{1} << std::popcount(operand.present & (end - 1));
        };
        const std::int64_t gained = (operand.present & bit) != 0 ? below(bit) : 0;
        operand.advances.push_back((gained - (below(bit) - below(run_))) * operand.width);
      }
    }
  }

  Outcome operator()(Block& block, const Slot* slots) const {
    alignas(64) std::byte buffers[3][kLongestRun * sizeof(double)];
    const std::byte* sources[3] = {};
    const std::byte* buffered[3] = {};
    const std::byte* inputs[3] = {};
    const std::size_t arity = operands_.size();
    for (std::size_t k = 0; k < arity; ++k) sources[k] = block.at(slots[k + 1]);
    std::byte* out = block.at(slots[0]);
    for (std::uint64_t done = 1;; ++done, out += run_ * width_) {
      for (std::size_t k = 0; k < arity; ++k) {
        const Operand& operand = operands_[k];
        inputs[k] = operand.repeated ? buffers[k] : sources[k];
        if (operand.repeated && buffered[k] != sources[k]) {
          operand.repetition(buffers[k], sources[k], nullptr, nullptr, run_);
          buffered[k] = sources[k];
        }
      }
      loop_(out, inputs[0], inputs[1], inputs[2], run_);
      if (static_cast<std::int64_t>(done) * run_ == count_) return Outcome::next;
      for (std::size_t k = 0; k < arity; ++k) {
        sources[k] += operands_[k].advances[std::countr_zero(done)];
      }
    }
  }

 private:
  static constexpr std::int64_t kLongestRun = 256;

  struct Operand {
    int width;
    Loop repetition;
    /// Extents are powers of two, so the operand's index is these bits of the result's.
    std::uint64_t present;
    bool repeated = false;
    /// The bytes to the next run, by the number of trailing zeros of that run's number.
    std::vector<std::int64_t> advances;
  };

  static std::uint64_t bits_present(const ir::Shape& shape, const ir::Shape& operand) {
    std::uint64_t bits = 0;
    for (std::size_t k = 0; k < operand.size(); ++k) bits = bits * shape[k] + (operand[k] - 1);
    return bits;
  }

  Loop loop_;
  int width_;
  std::int64_t count_;
  std::int64_t run_ = kLongestRun;
  std::vector<Operand> operands_;
};

int rounding_mode_of(RoundingDirection direction) {
  switch (direction) {
    case RoundingDirection::zero: return FE_TOWARDZERO;
    case RoundingDirection::down: return FE_DOWNWARD;
    case RoundingDirection::up: return FE_UPWARD;
    default: return FE_TONEAREST;
  }
}

double value_for_narrowing(const Block& block, Slot slot, DType dtype) {
  const int width = byte_width(dtype);
  const std::int64_t number = block.integer(slot, width);
  const auto bits = static_cast<std::uint64_t>(number);
  if (is_float(dtype)) return decode_float(bits, dtype);
  if (is_signed_integer(dtype)) return integer_for_narrowing(number < 0 ? -bits : bits, number < 0);
  return integer_for_narrowing(bits & (~std::uint64_t{0} >> (64 - 8 * width)), false);
}

std::int64_t offset_of(const CopyEnd& end, const Block& block, const Slot*& indices) {
  std::int64_t offset = end.offset_bytes;
  for (const SubTileIndex& index : end.indices) {
    offset += (block.get<std::int32_t>(*indices++) & (index.count - 1)) * index.bytes;
  }
  return offset;
}

}  // namespace

Step broadcasting_step(Loop loop, int width, const ir::Shape& shape,
                       const std::vector<Stretched>& operands) {
  return Broadcaster(loop, width, shape, operands);
}

Step with_rounding(Step step, RoundingDirection direction) {
  // The loops lie behind pointers, so the compiler cannot move arithmetic across the two calls.
  return [step = std::move(step), mode = rounding_mode_of(direction)](Block& block,
                                                                      const Slot* slots) {
    std::fesetround(mode);
    const Outcome outcome = step(block, slots);
    std::fesetround(FE_TONEAREST);
    return outcome;
  };
}

Step exact_conversion_step(DType from, DType to, RoundingDirection direction, std::int64_t count) {
  return [=](Block& block, const Slot* slots) {
    const int from_width = byte_width(from);
    const int to_width = byte_width(to);
    for (Slot i = 0; i < count; ++i) {
      const double value = value_for_narrowing(block, slots[1] + i * from_width, from);
      const auto bits = static_cast<std::int64_t>(encode_float(value, to, direction));
      block.set_integer(slots[0] + i * to_width, to_width, bits);
    }
    return Outcome::next;
  };
}

Step move_step(std::size_t bytes) {
  return [bytes](Block& block, const Slot* slots) {
    if (slots[0] != slots[1]) std::memcpy(block.at(slots[0]), block.at(slots[1]), bytes);
    return Outcome::next;
  };
}

Step iota_step(std::int64_t count) {
  return [count](Block& block, const Slot* slots) {
    auto* numbers = block.elements<std::int32_t>(slots[0]);
    for (std::int32_t i = 0; i < count; ++i) numbers[i] = i;
    return Outcome::next;
  };
}

Step nibble_step(bool split, std::int64_t bytes) {
  return [=](Block& block, const Slot* slots) {
    auto* out = block.elements<std::uint8_t>(slots[0]);
    const auto* in = block.elements<std::uint8_t>(slots[1]);
    for (std::int64_t i = 0; i < bytes; ++i) {
      if (split) {
        out[2 * i] = in[i] & 0xf;
        out[2 * i + 1] = in[i] >> 4;
      } else {
        out[i] = (in[2 * i] & 0xf) | (in[2 * i + 1] << 4);
      }
    }
    return Outcome::next;
  };
}

Step copy_step(const StridedCopy& copy, CopyEnd to, CopyEnd from) {
  return [copy, to = std::move(to), from = std::move(from)](Block& block, const Slot* slots) {
    const Slot* indices = slots + 2;
    std::byte* target = block.at(slots[0]) + offset_of(to, block, indices);
    copy.run(target, block.at(slots[1]) + offset_of(from, block, indices));
    return Outcome::next;
  };
}

Step fold_step(Loop loop, FoldLoop rows, int width, AxisSplit split) {
  return [=](Block& block, const Slot* slots) {
    std::byte* const scratch = block.at(slots[2]);
    if (rows != nullptr) {
      rows(block.at(slots[0]), block.at(slots[1]), scratch, split.outer, split.extent);
      return Outcome::next;
    }
    for (std::int64_t i = 0; i < split.outer; ++i) {
      const std::byte* rest = block.at(slots[1]) + i * split.extent * split.inner * width;
      for (std::int64_t half = split.extent / 2; half >= 1; half /= 2) {
        std::byte* out = half == 1 ? block.at(slots[0]) + i * split.inner * width : scratch;
        loop(out, rest, rest + half * split.inner * width, nullptr, half * split.inner);
        rest = scratch;
      }
    }
    return Outcome::next;
  };
}

Step matrix_step(MatrixLoop loop, int width, std::int64_t batch, std::int64_t m, std::int64_t n,
                 std::int64_t k) {
  return [=](Block& block, const Slot* slots) {
    for (std::int64_t i = 0; i < batch; ++i) {
      const auto matrix = [&](Slot slot, std::int64_t size) {
        return block.at(slot) + i * size * width;
      };
      loop(matrix(slots[0], m * n), matrix(slots[1], m * k), matrix(slots[2], k * n),
           matrix(slots[3], m * n), m, n, k);
    }
    return Outcome::next;
  };
}

}  // namespace tilewire::cpu
