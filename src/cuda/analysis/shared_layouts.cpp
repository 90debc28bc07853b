#include "cuda/analysis/shared_layouts.h"

#include <algorithm>

#include "cuda/analysis/element_bits.h"
#include "passes/flow.h"

namespace tilewire::cuda {
namespace {

using namespace ir;

constexpr int kBankBytes = 128;  // of all 32 banks together
constexpr int kLongestBox = 256;

/// The offsets that lay elements out in the order of `bits`.
LinearMap offsets_in_order(const LinearMap& bits, int element_bytes) {
  LinearMap offsets = inverse(bits);
  for (std::uint32_t& offset : offsets) offset *= element_bytes;
  return offsets;
}

LinearMap without_zeros(const LinearMap& bits) { return bits - LinearMap{0}; }

}  // namespace

int tile_bytes(const Type& type) { return static_cast<int>(type.size()) * byte_width(type.dtype); }

Boxes::Boxes(const Type& tile, std::size_t contiguous_axis, int most_bytes) : box(tile.shape) {
  const int element = byte_width(tile.dtype);
  LinearMap inside;
  const auto take = [&](std::size_t axis, std::int64_t longest) {
    box[axis] = std::min(box[axis], longest);
    inside = inside + entries(axis_bits(tile.shape, axis), 0, log2_of(box[axis]));
  };
  std::int64_t rows = 1;
  for (std::size_t axis = 0; axis < box.size(); ++axis)
    rows *= axis == contiguous_axis ? 1 : std::min<std::int64_t>(box[axis], kLongestBox);
  const bool halves = rows * kBankBytes / 2 == most_bytes;
  take(contiguous_axis, kBankBytes / (halves ? 2 : 1) / element);
  for (std::size_t axis = box.size(); axis-- > 0;) {
    if (axis != contiguous_axis) take(axis, kLongestBox);
  }
  row_bytes = static_cast<int>(box[contiguous_axis]) * element;
  box_bytes = static_cast<int>(element_count(box)) * element;
  starts = identity_map(log2_of(tile.size())) - inside;
  offsets = offsets_in_order(inside + starts, element);
  const std::uint32_t pieces = std::max(row_bytes / kVectorBytes, 1);
  for (std::uint32_t& offset : offsets) offset ^= offset / kBankBytes % pieces * kVectorBytes;
}

LinearMap exchange_offsets(const Layout& writer, const Layout& reader, int element_bytes) {
  const LinearMap all =
      identity_map(std::popcount(reach(writer.registers) | reach(writer.threads)));
  const LinearMap in_both = writer.registers - (writer.registers - reader.registers);
  const LinearMap vector = entries(in_both, 0, log2_of(kVectorBytes / element_bytes));
  // The hardware serves as many lanes at once as fill the banks.
  const int vector_bytes = element_bytes << vector.size();
  const int word_bytes = std::max(vector_bytes, 4);
  const int bank_bits = log2_of(kBankBytes / word_bytes);
  const LinearMap reading = without_zeros(entries(reader.threads, 0, bank_bits));
  const LinearMap writing = without_zeros(entries(writer.threads, 0, bank_bits));
  const LinearMap word =
      vector + entries(all - vector - reading - writing, 0, log2_of(word_bytes / vector_bytes));
  const LinearMap banks =
      entries(reading + (writing - reading) + (all - word - reading - writing), 0, bank_bits);
  // Bits in both sides' registers come last, so that a tile in parts is split by register.
  const LinearMap rest = all - word - banks;
  const LinearMap order = word + banks + (rest - in_both) + (rest - (rest - in_both));

  LinearMap offsets = offsets_in_order(order, element_bytes);
  const LinearMap colliding = writing - banks;
  const LinearMap unused = banks - writing;
  for (std::size_t i = 0; i < std::min(colliding.size(), unused.size()); ++i) {
    offsets[log2_of(colliding[i])] ^= offsets[log2_of(unused[i])];
  }
  return offsets;
}

std::optional<std::string> obstacle_to_boxes(const Op& access, const passes::Alignment& alignment) {
  const auto axis = alignment.contiguous_axis(access);
  if (access.attrs.get<Order>(Attr::order) != Order::weak) return "it has a memory order";
  if (multicast_of(access.operands[0]) != nullptr) return "it goes through the switch";
  if (access.attrs.flag(Attr::network)) return "it may cross the network";
  if (access.attrs.get<Padding>(Attr::padding) > Padding::zero) return "its padding is not zero";
  if (!axis) return "no axis of the tile has unit stride";
  if (alignment.row_alignment(access) < kVectorBytes) {
    return "its rows are not known to start at multiples of 16 bytes";
  }
  const Type& tile = passes::accessed_tile(access)->type;
  // Only a product's operand needs whole groups of rows.
  if (access.attrs.flag(Attr::prefetch) && Boxes(tile, *axis).row_bytes == kBankBytes)
    return std::nullopt;
  return obstacle_to_boxes(tile, *axis);
}

std::optional<std::string> obstacle_to_boxes(const Type& tile, std::size_t axis) {
  const Boxes boxes(tile, axis);
  if (boxes.row_bytes < 2 * kVectorBytes || boxes.box_bytes < 8 * boxes.row_bytes) {
    return "the tile has fewer than 8 rows of 32 bytes";
  }
  return std::nullopt;
}

std::optional<std::string> obstacle_to_tma(const Op& access, const passes::Alignment& alignment,
                                           const Target& target) {
  const Value* array = access.operands[0];
  if (access.attrs.flag(Attr::no_tma)) return "allow_tma is False";
  if (array->type.rank > 5) return "the array has more than 5 axes";
  if (array->type.index_dtype != DType::int32) return "the array has 64-bit indices";
  if (is_parameter(array)) return std::nullopt;
  if (alignment.has_own_layout(array)) return "the array is made from a foreign pointer";
  if (!target.switches_maps)
    return "the array is not a parameter itself, but a view, a peer's copy or chosen at run time";
  // Switching a tensor map takes longer than the products of one stage.
  const Op* loop = passes::loop_around(access);
  if (access.code == OpCode::load && loop != nullptr && passes::varies_in(array, *loop))
    return "each iteration of its loop may read another array";
  return std::nullopt;
}

LinearMap bits_by_offset(const Type& buffer) {
  LinearMap bits = identity_map(log2_of(buffer.size()));
  std::ranges::sort(bits, {}, [&](std::uint32_t bit) { return evaluate(buffer.offsets, bit); });
  return bits;
}

std::vector<int> stage_offsets(const Op& op) {
  std::vector<int> offsets{0};
  for (const auto& buffer : op.results) {
    offsets.push_back(offsets.back() + std::max(tile_bytes(buffer->type), kSwizzleAlignment));
  }
  return offsets;
}

}  // namespace tilewire::cuda
