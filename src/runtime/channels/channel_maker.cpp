#include "runtime/channels/channel_maker.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "comm/gpu/gpu_world.h"
#include "ir/builder/channels.h"
#include "support/fingerprint.h"
#include "support/format.h"
#include "support/packing.h"

namespace tilewire::runtime {
namespace {

using Shape = ChannelMaker::Shape;

constexpr std::int64_t kMostFlags = 1 << 29;
constexpr std::int64_t kMostRows = 1 << 29;
constexpr std::int64_t kMostInt = std::numeric_limits<std::int32_t>::max();
/// A flag counts the elements that have been stored in 128 rows.
constexpr std::int64_t kWidestStored = (1 << 24) - 1;

[[noreturn]] void refuse(const std::string& message) {
  throw Error(ErrorKind::argument_value, message);
}

void require_at_least(std::int64_t least, std::string_view name, std::int64_t number) {
  if (number < least) refuse(format("{} must be at least {}, not {}", name, least, number));
}

void require_at_most(std::int64_t most, std::string_view what, std::int64_t number) {
  if (number > most)
    refuse(format("A channel has at most {} {}, and this would have {}", most, what, number));
}

void require_extents(const Shape& shape) {
  for (const std::int64_t extent : shape) {
    if (extent < 0) refuse(format("An array cannot have the shape ({})", join(shape)));
    require_at_most(kMostInt, "elements along an axis", extent);
  }
}

void require_matrix(std::string_view name, const Shape& shape) {
  if (shape.size() != 2) refuse(format("{} must be (rows, columns), not ({})", name, join(shape)));
  require_extents(shape);
}

std::int64_t cdiv(std::int64_t x, std::int64_t y) { return x / y + (x % y != 0 ? 1 : 0); }

std::int64_t flags_of_gathered(std::int64_t rows) {
  require_at_most(kMostRows, "rows", rows);
  return ir::build::gathered_flags(rows);
}

}  // namespace

ChannelFields ChannelMaker::gathered(const ArrayView& shard) const {
  const Shape own(shard.shape.begin(), shard.shape.end());
  if (own.size() != 2)
    refuse(format("gathered needs a matrix, but the shard's shape is ({})", join(own)));
  require_extents(own);
  if (const Device device = team_.world->device(team_.pe); shard.device != device)
    refuse(format("The shard is on {}, but this PE is on {}", shard.device.name(), device.name()));
  const auto* on_gpus = dynamic_cast<const comm::GpuWorld*>(team_.world);
  const int workers = on_gpus != nullptr ? on_gpus->smallest_sm_count(team_.pe) : 0;
  const ArrayLayout whole{{team_.size * own[0], own[1]}, shard.dtype};
  const std::int64_t flags = flags_of_gathered(whole.shape[0]);
  ChannelFields fields = make("gathered", {&whole, 1}, flags, {});
  fields.numbers.push_back(static_cast<std::int32_t>(
      ir::build::gathered_piece(own[0], own[1] * byte_width(shard.dtype), workers)));
  return fields;
}

ChannelFields ChannelMaker::gathered_from_blocks(const ArrayLayout& whole) const {
  require_matrix("The shape", whole.shape);
  require_at_most(kWidestStored, "columns that blocks store", whole.shape[1]);
  return make("stored", {&whole, 1}, flags_of_gathered(whole.shape[0]), {0});
}

ChannelFields ChannelMaker::scattered_sum(const ArrayLayout& owned, const Shape& tile,
                                          std::optional<std::int64_t> round_rows) const {
  require_matrix("The shape", owned.shape);
  require_matrix("The tile", tile);
  for (const std::uint64_t extent : tile) {
    if (!std::has_single_bit(extent))
      refuse(format("A tile's extents are powers of two, but this is ({})", join(tile)));
  }
  if (round_rows) require_at_least(1, "round_rows", *round_rows);
  const std::int64_t rows = cdiv(owned.shape[0], tile[0]);
  const std::int64_t flags = rows * cdiv(owned.shape[1], tile[1]);
  const std::int64_t round = round_rows ? std::min(cdiv(*round_rows, tile[0]), rows) : rows;
  const ArrayLayout parts{{team_.size - 1, owned.shape[0], owned.shape[1]}, owned.dtype};
  return make("sum", {&parts, 1}, flags, {tile[0], tile[1], std::max<std::int64_t>(round, 1)});
}

ChannelFields ChannelMaker::queue(std::vector<ArrayLayout> arrays, std::int64_t slots,
                                  std::int64_t writers, std::int64_t readers,
                                  std::int64_t shift) const {
  if (arrays.empty()) refuse("A queue's message needs at least one array");
  for (const auto& [name, count] :
       {std::pair("slots", slots), std::pair("writers", writers), std::pair("readers", readers)}) {
    require_at_least(1, name, count);
    require_at_most(kMostInt, name, count);
  }
  for (ArrayLayout& array : arrays) {
    require_extents(array.shape);
    require_at_most(ir::kMaxRank - 1, "axes in a message", std::ssize(array.shape));
    array.shape.insert(array.shape.begin(), slots);
  }
  const std::int64_t places = (shift % team_.size + team_.size) % team_.size;
  return make("queue", arrays, slots * (writers + 2), {writers, readers, places});
}

ChannelFields ChannelMaker::counters(std::int64_t count) const {
  require_at_least(0, "count", count);
  return make("counters", {}, count, {count});
}

ChannelFields ChannelMaker::make(std::string_view kind, std::span<const ArrayLayout> layouts,
                                 std::int64_t flags, const Shape& numbers) const {
  require_at_most(kMostFlags, "flags", flags);
  std::string agreed = pack(tag_, kind);
  for (const auto& [shape, dtype] : layouts) {
    agreed += pack(dtype, shape.size());
    for (const std::int64_t extent : shape) agreed += pack(extent);
  }
  for (const std::int64_t number : numbers) agreed += pack(number);
  return {workspace_.state(team_.size, flags, allocate_),
          static_cast<std::int32_t>(fingerprint(agreed) % kMostInt),
          layouts.empty() ? std::vector<WorkspaceArray>() : workspace_.buffers(layouts, allocate_),
          {numbers.begin(), numbers.end()}};
}

}  // namespace tilewire::runtime
