#include "cuda/analysis/index_patterns.h"

#include <algorithm>
#include <bit>

#include "cuda/analysis/element_bits.h"
#include "cuda/target/architecture.h"
#include "passes/flow.h"

namespace tilewire::cuda {
namespace {

using namespace ir;
using passes::kMostZeroBits;
using passes::zeros_of;
using Pattern = IndexPatterns::Pattern;
using Step = std::optional<std::uint64_t>;

bool is_described(const Type& type) {
  return type.is_tile() && type.size() > 1 && !is_float(type.dtype);
}

/// Moves a bit's step into the base.
void forget(Pattern& pattern, std::size_t bit) {
  Step& step = pattern.steps[bit];
  if (step) pattern.zero_bits = std::min(pattern.zero_bits, zeros_of(*step));
  step.reset();
}

/// The low bits that are zero in every element.
int common_zeros(Pattern pattern) {
  for (std::size_t bit = 0; bit < pattern.steps.size(); ++bit) forget(pattern, bit);
  return pattern.zero_bits;
}

Pattern scaled(Pattern pattern, std::uint64_t factor) {
  for (Step& step : pattern.steps) {
    if (step) *step *= factor;
  }
  pattern.zero_bits = std::min(pattern.zero_bits + zeros_of(factor), kMostZeroBits);
  return pattern;
}

/// Keeps the steps for which `merge` has a result.
template <class Merge>
Pattern merged(Pattern a, Pattern b, Merge merge) {
  for (std::size_t bit = 0; bit < a.steps.size(); ++bit) {
    const Step x = a.steps[bit];
    const Step y = b.steps[bit];
    a.steps[bit] = x && y ? merge(*x, *y) : std::nullopt;
    if (a.steps[bit]) continue;
    a.steps[bit] = x;
    forget(a, bit);
    forget(b, bit);
  }
  a.zero_bits = std::min(a.zero_bits, b.zero_bits);
  return a;
}

Pattern sum(const Pattern& a, const Pattern& b) {
  return merged(a, b, [](std::uint64_t x, std::uint64_t y) { return Step(x + y); });
}

Pattern either(const Pattern& a, const Pattern& b) {
  return merged(a, b, [](std::uint64_t x, std::uint64_t y) { return x == y ? Step(x) : Step(); });
}

/// Keeps only steps that together stay below a power of two which divides the base, so that they
/// never carry into it. That power has at most `most_bits` zeros.
Pattern without_carries(const Pattern& pattern, int most_bits) {
  for (int bits = std::min(pattern.zero_bits, most_bits);; --bits) {
    Pattern kept = pattern;
    std::uint64_t total = 0;
    for (std::size_t bit = 0; bit < kept.steps.size(); ++bit) {
      const std::uint64_t step = kept.steps[bit].value_or(0);
      if (step >> bits == 0) total += step;
      if (step >> bits != 0) forget(kept, bit);
    }
    if (kept.zero_bits < bits || total >> bits != 0) continue;
    kept.zero_bits = bits;
    return kept;
  }
}

/// The pattern of a value that only the base of `pattern` decides.
Pattern of_base(Pattern pattern) {
  for (Step& step : pattern.steps) {
    if (step) step = 0;
  }
  pattern.zero_bits = 0;
  return pattern;
}

/// The same for any function of the value.
Pattern of_value(Pattern pattern) {
  for (Step& step : pattern.steps) {
    if (step != 0U) step.reset();
  }
  return of_base(pattern);
}

std::optional<std::int64_t> integer_constant(const Value* tile) {
  const Op* constant = constant_of(tile);
  if (constant == nullptr || !is_integer(tile->type.dtype)) return std::nullopt;
  return constant->attrs.get(Attr::value);
}

bool relabels(const Op& op) {
  return op.code == OpCode::reshape || op.code == OpCode::broadcast || op.code == OpCode::permute ||
         op.code == OpCode::convert_layout;
}

/// Below the sign bit, nothing wraps.
int plain_bits(const Value* tile) { return 8 * byte_width(tile->type.dtype) - 1; }

}  // namespace

bool is_indexed(const Op& op) {
  return op.code == OpCode::gather || op.code == OpCode::scatter || op.code == OpCode::atomic ||
         op.code == OpCode::atomic_cas || op.code == OpCode::async_gather;
}

bool moves_vectors(const Op& access, bool result_is_used, const Target& target) {
  if (access.code != OpCode::atomic) return access.code != OpCode::atomic_cas;
  if (access.attrs.flag(Attr::network) || multicast_of(access.operands[0]) != nullptr) return false;
  const DType dtype = access.operands[0]->type.dtype;
  return !result_is_used && target.chip().vector_atomics && is_float(dtype) &&
         dtype != DType::float64 && access.attrs.get<Combine>(Attr::combine) == Combine::add &&
         access.attrs.get<Order>(Attr::order) == Order::relaxed;
}

const Op* constant_of(const Value* tile) {
  while (tile->op != nullptr && relabels(*tile->op)) tile = tile->op->operands[0];
  return tile->op != nullptr && tile->op->code == OpCode::constant ? tile->op : nullptr;
}

bool is_zero(const Value* tile) {
  const Op* constant = constant_of(tile);
  if (constant == nullptr) return false;
  if (!is_float(tile->type.dtype)) return constant->attrs.get(Attr::value) == 0;
  return std::bit_cast<std::uint64_t>(constant->attrs.real(Attr::value)) == 0;
}

IndexPatterns::IndexPatterns(const Kernel& kernel, const passes::Alignment& alignment)
    : alignment_(alignment) {
  bool changed = false;
  walk(*kernel.body, [&](const Op& op) { changed = changed || is_indexed(op); });
  const auto meet = [&](const Value* tile, const Pattern& also) {
    const auto [entry, added] = patterns_.try_emplace(tile, also);
    const Pattern met = either(entry->second, also);
    changed = changed || added || met != entry->second;
    entry->second = met;
  };
  while (changed) {
    changed = false;
    walk(*kernel.body, [&](Op& op) {
      if (op.has(kPure) && op.results.size() == 1 && is_described(op.result()->type))
        meet(op.result(), derive(op));
      for (const passes::Flow& flow : passes::flows_from(op)) {
        if (is_described(flow.to->type)) meet(flow.to, of(flow.from()));
      }
    });
  }
}

Pattern IndexPatterns::of(const Value* tile) const {
  if (const auto found = patterns_.find(tile); found != patterns_.end()) return found->second;
  return {std::vector<Step>(log2_of(tile->type.size())), alignment_.zero_bits(tile)};
}

Pattern IndexPatterns::derive(const Op& op) const {
  const Value* result = op.result();
  Pattern pattern{std::vector<Step>(log2_of(result->type.size()))};
  if (relabels(op)) {
    const Pattern source = of(op.operands[0]);
    std::ranges::transform(source_map(op), pattern.steps.begin(), [&](std::uint32_t bit) {
      return bit == 0 ? Step(0) : source.steps[log2_of(bit)];
    });
    pattern.zero_bits = source.zero_bits;
    return pattern;
  }
  if (op.code == OpCode::iota) {
    std::ranges::copy(identity_map(log2_of(result->type.size())), pattern.steps.begin());
    pattern.zero_bits = kMostZeroBits;
    return pattern;
  }
  if (op.code != OpCode::constant && !op.has(kElementwise)) return pattern;

  // Whatever the function, it gives equal results for equal operands.
  std::ranges::fill(pattern.steps, 0);
  for (const Value* operand : op.operands) pattern = either(pattern, of_value(of(operand)));
  if (op.code == OpCode::constant) pattern.zero_bits = zeros_of(op.attrs.get(Attr::value));
  if (op.operands.empty() || !is_integer(op.operands[0]->type.dtype)) return pattern;

  const Value* left = op.operands[0];
  const Pattern x = of(left);
  const Pattern y = of(op.operands.back());
  const auto right = integer_constant(op.operands.back());
  switch (op.code) {
    case OpCode::add: return sum(x, y);
    case OpCode::sub: return sum(x, scaled(y, -1));
    case OpCode::neg: return scaled(x, -1);
    case OpCode::mul:
      if (right) return scaled(x, *right);
      if (const auto factor = integer_constant(left)) return scaled(y, *factor);
      pattern.zero_bits = std::min(common_zeros(x) + common_zeros(y), kMostZeroBits);
      return pattern;
    case OpCode::shl:
      return right && *right >= 0 && *right < plain_bits(left) ? scaled(x, 1ULL << *right)
                                                               : pattern;
    case OpCode::convert:
      if (!is_integer(result->type.dtype)) return pattern;
      return plain_bits(result) > plain_bits(left) ? without_carries(x, plain_bits(left)) : x;
    case OpCode::floordiv:
    case OpCode::mod: {
      if (!right || *right <= 0) return pattern;
      const Pattern low = without_carries(x, zeros_of(*right));
      return op.code == OpCode::mod ? low : of_base(low);
    }
    case OpCode::compare: {
      // A bound that is a multiple of the base's power of two never falls among the steps.
      const auto how = op.attrs.get<Compare>(Attr::compare);
      if (how != Compare::lt && how != Compare::ge) return pattern;
      return either(of_base(without_carries(x, std::min(common_zeros(y), plain_bits(left)))),
                    of_value(y));
    }
    default: return pattern;
  }
}

Run IndexPatterns::run_of(const Op& access) const {
  const Value* array = access.operands[0];
  for (std::size_t axis = array->type.rank; axis-- > 0;) {
    if ((alignment_.facts(array).unit_strides >> axis & 1U) == 0) continue;
    if (Run run = run_along(access, axis); !run.bits.empty()) return run;
  }
  return {};
}

std::optional<Shape> IndexPatterns::box_of(const Op& access) const {
  const Op* mask = constant_of(mask_of(access));
  if (mask == nullptr || mask->attrs.get(Attr::value) == 0) return std::nullopt;
  Shape box(access.operands[0]->type.rank, 1);
  std::size_t bit = 0;
  for (std::size_t axis = box.size(); axis-- > 0;) {
    std::vector<Step> steps = of(access.operands[1 + axis]).steps;
    for (; bit < steps.size() && steps[bit] == Step(box[axis]); ++bit, box[axis] *= 2)
      steps[bit] = 0;
    if (std::ranges::any_of(steps, [](Step step) { return step != 0U; })) return std::nullopt;
  }
  return element_count(box) == mask_of(access)->type.size() ? std::optional(box) : std::nullopt;
}

Run IndexPatterns::run_along(const Op& access, std::size_t axis) const {
  const Value* array = access.operands[0];
  Pattern along = of(access.operands[1 + axis]);
  for (std::size_t other = 0; other < static_cast<std::size_t>(array->type.rank); ++other) {
    const Pattern across = of(access.operands[1 + other]);
    for (std::size_t bit = 0; other != axis && bit < across.steps.size(); ++bit) {
      if (across.steps[bit] != 0U) forget(along, bit);
    }
  }
  Run run{axis};
  for (;;) {
    const auto next = std::ranges::find(along.steps, Step(1ULL << run.bits.size()));
    if (next == along.steps.end()) break;
    run.bits.push_back(1U << (next - along.steps.begin()));
  }
  if (!alignment_.rows_are_aligned(array, axis)) return run;

  run.vector = std::min(1 << run.bits.size(), kVectorBytes / byte_width(array->type.dtype));
  const Pattern mask = of(mask_of(access));
  run.masked_as_one = true;
  for (const std::uint32_t bit : entries(run.bits, 0, log2_of(run.vector))) {
    run.masked_as_one = run.masked_as_one && mask.steps[log2_of(bit)] == 0U;
    along.steps[log2_of(bit)] = 0;
  }
  run.aligned = common_zeros(along) >= log2_of(run.vector);
  return run;
}

}  // namespace tilewire::cuda
