#include "runtime/channels/workspace.h"

#include <algorithm>
#include <bit>

#include "ir/builder/channels.h"
#include "support/format.h"

namespace tilewire::runtime {
namespace {

constexpr std::int64_t kBufferAlignment = 256;
constexpr std::int64_t kRowAlignment = 16;  // what TMA and the widest loads need
constexpr std::int64_t kMostBytes = std::int64_t{1} << 50;
// Growth is a collective allocation, so sizes that creep up should seldom cause one.
constexpr std::int64_t kLeastBytes = 1 << 20;
constexpr std::int64_t kMostSpareBytes = 16 << 20;
constexpr std::int64_t kLeastStateWords = 4096;

std::int64_t round_up(std::int64_t size, std::int64_t unit) {
  return (size + unit - 1) / unit * unit;
}

std::int64_t power_of_two(std::int64_t least) {
  return static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(least)));
}

std::int64_t length_of(const WorkspaceArray& vector) {
  return vector.layout.shape.empty() ? 0 : vector.layout.shape[0];
}

/// Gives `buffer` row-major strides with padded rows, and returns its bytes.
std::int64_t lay_out(WorkspaceArray& buffer) {
  const auto& [shape, dtype] = buffer.layout;
  if (bit_width(dtype) < 8) {
    throw Error(ErrorKind::argument_value,
                format("A channel cannot hold {}; send its bytes", name(dtype)));
  }
  const std::int64_t width = byte_width(dtype);
  buffer.strides.resize(shape.size());
  std::int64_t stride = 1;
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] > kMostBytes / stride) {
      throw Error(ErrorKind::out_of_memory,
                  format("No memory can hold a channel's array of shape ({})", join(shape)));
    }
    buffer.strides[axis] = stride;
    const bool is_row = axis + 1 == shape.size();
    stride *= std::max<std::int64_t>(round_up(shape[axis], is_row ? kRowAlignment / width : 1), 1);
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : stride * width;
}

}  // namespace

std::int64_t Workspace::size() const {
  return length_of(data_) + length_of(state_) * byte_width(DType::int32);
}

std::vector<WorkspaceArray> Workspace::buffers(std::span<const ArrayLayout> layouts,
                                               const Allocate& allocate) {
  std::vector<WorkspaceArray> buffers;
  std::vector<std::int64_t> starts{0};
  for (const ArrayLayout& layout : layouts) {
    buffers.push_back({.layout = layout});
    starts.push_back(starts.back() + round_up(lay_out(buffers.back()), kBufferAlignment));
  }
  if (const std::int64_t end = starts.back(); !data_.owner || length_of(data_) < end) {
    const std::int64_t size = std::min(power_of_two(end), round_up(end, kMostSpareBytes));
    data_ = {};  // So that this allocation can reclaim it.
    data_ = allocate(std::max(size, kLeastBytes), DType::uint8, false);
  }
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    buffers[i].data = data_.data + starts[i];
    buffers[i].device = data_.device;
    buffers[i].owner = data_.owner;
  }
  return buffers;
}

WorkspaceArray Workspace::state(int members, std::int64_t flags, const Allocate& allocate) {
  const std::int64_t words = ir::build::channel_state_words(members, flags);
  if (length_of(state_) < words)
    state_ = allocate(power_of_two(std::max(words, kLeastStateWords)), DType::int32, true);
  return state_;
}

}  // namespace tilewire::runtime
