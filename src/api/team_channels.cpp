// The host's side of channels.

#include "api/channels.h"
#include "api/kernel_code.h"
#include "driver/gpu.h"
#include "support/format.h"

namespace tilewire {
namespace {

using api::Takes;

bool is_capturing(const Team& team) {
  if (!team.device().is_gpu()) return false;
  const driver::ContextScope scope(driver::Gpu::get(team.device().gpu));
  return driver::capturing_graph(static_cast<driver::Stream>(team.stream())) != nullptr;
}

std::vector<const char*> names_of_numbers(Takes kind) {
  switch (kind) {
    case Takes::gathered: return {"piece"};
    case Takes::scattered_sum: return {"tile_rows", "tile_columns", "round_rows"};
    case Takes::queue: return {"writers", "readers", "shift"};
    default: return {"count"};
  }
}

}  // namespace

const char* api::maker_of(Takes kind) {
  switch (kind) {
    case Takes::gathered: return "gathered";
    case Takes::scattered_sum: return "scattered_sum";
    case Takes::queue: return "queue";
    default: return "counters";
  }
}

std::vector<api::ChannelField> api::fields_of(const MadeChannel& channel) {
  const auto& [state, signature, buffers, numbers] = channel.fields;
  const auto as_argument = [](const runtime::WorkspaceArray& x) {
    return ArrayRef(x.data, x.layout.dtype, x.layout.shape, x.device, x.strides);
  };
  std::vector<ChannelField> fields{{"team", Takes::team, channel.team},
                                   {"state", Takes::array, as_argument(state)},
                                   {"signature", Takes::scalar, signature}};
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    fields.push_back({channel.kind == Takes::queue ? format("buffers_{}", i) : "buffer",
                      Takes::array, as_argument(buffers[i])});
  }
  if (channel.shard) fields.push_back({"shard_0", Takes::array, *channel.shard});
  const std::vector<const char*> names = names_of_numbers(channel.kind);
  for (std::size_t i = 0; i < numbers.size(); ++i)
    fields.push_back({names[i], Takes::scalar, numbers[i]});
  return fields;
}

std::int64_t SumChannel::tiles() const {
  const auto& [kind, team, fields, shard] = made();
  std::int64_t count = team.n_pes();
  for (const int axis : {0, 1}) {
    const std::int64_t tile = fields.numbers[axis];
    count *= (fields.buffers[0].layout.shape[1 + axis] + tile - 1) / tile;
  }
  return count;
}

template <class Make>
Channel Team::channel(Takes kind, const std::string& name, const Make& make,
                      const std::optional<ArrayRef>& shard) const {
  const auto grow = [&](std::int64_t length, DType dtype, bool zeroed) {
    if (is_capturing(*this)) {
      throw Error(ErrorKind::comm,
                  format("{}: the channel must grow, which a CUDA graph cannot capture; make the "
                         "same call once before the capture",
                         api::maker_of(kind)));
    }
    const auto fill = [&](const SymmetricArray& made) {
      if (zeroed)
        world_->zero(team_->pe, static_cast<std::byte*>(made.data()), length * byte_width(dtype));
    };
    const SymmetricArray array =
        allocate({length}, dtype, fill, format(" for {}(name='{}')", api::maker_of(kind), name));
    return runtime::WorkspaceArray{static_cast<std::byte*>(array.data()),
                                   {array.shape(), dtype},
                                   array.strides(),
                                   array.device(),
                                   array.memory_};
  };
  const comm::Team& team = own();
  std::shared_ptr<runtime::Workspace>& workspace = (*workspaces_)[{kind, name}];
  if (!workspace) workspace = std::make_shared<runtime::Workspace>();
  return Channel(std::make_shared<api::MadeChannel>(
      api::MadeChannel{kind, *this, make(runtime::ChannelMaker(team, *workspace, grow)), shard}));
}

Channel Team::gathered(const ArrayRef& shard, const std::string& name) const {
  const auto make = [&](const auto& maker) { return maker.gathered(api::view_of(shard)); };
  return channel(Takes::gathered, name, make, shard);
}

Channel Team::gathered(const Shape& shape, DType dtype, const std::string& name) const {
  return channel(Takes::gathered, name, [&](const auto& maker) {
    return maker.gathered_from_blocks({shape, dtype});
  });
}

SumChannel Team::scattered_sum(const Shape& shape, DType dtype, const Shape& tile,
                               const SumOptions& options) const {
  return SumChannel(channel(Takes::scattered_sum, options.name, [&](const auto& maker) {
    return maker.scattered_sum({shape, dtype}, tile, options.round_rows);
  }));
}

Channel Team::queue(const std::vector<MessageArray>& arrays, const QueueOptions& options) const {
  std::vector<runtime::ArrayLayout> layouts;
  layouts.reserve(arrays.size());
  for (const auto& [shape, dtype] : arrays) layouts.push_back({shape, dtype});
  return channel(Takes::queue, options.name, [&](const auto& maker) {
    return maker.queue(layouts, options.slots, options.writers, options.readers, options.shift);
  });
}

Channel Team::counters(std::int64_t count, const std::string& name) const {
  return channel(Takes::counters, name, [&](const auto& maker) { return maker.counters(count); });
}

}  // namespace tilewire
