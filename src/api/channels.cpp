// Channels in a kernel.

#include "api/channels.h"

#include "api/trace.h"
#include "ir/builder/channels.h"
#include "ir/builder/fail.h"
#include "support/format.h"

namespace tilewire {

namespace build = ir::build;

/// Turns a kernel's parameters into a channel, and that into the builder's.
struct api::Channels {
  template <class T>
  static T open(std::span<const Parameter> fields, Line line) {
    T channel;
    channel.team_ = std::get<KernelTeam>(fields[0]);
    channel.state_ = std::get<Array>(fields[1]);
    channel.signature_ = std::get<Tile>(fields[2]);
    for (const Parameter& field : fields.subspan(3)) {
      if (const auto* array = std::get_if<Array>(&field)) channel.arrays_.push_back(*array);
      if (const auto* number = std::get_if<Tile>(&field)) channel.numbers_.push_back(*number);
    }
    build::open_channel(Trace::at(line), built(channel));
    return channel;
  }

  static build::Gathered built(const comm::Gathered& x) {
    const bool has_shard = x.arrays_.size() > 1;
    return {end(x), operand_of(x.arrays_[0]),
            has_shard ? std::optional(operand_of(x.arrays_[1])) : std::nullopt, number(x, 0)};
  }
  static build::ScatteredSum built(const comm::ScatteredSum& x) {
    return {end(x), operand_of(x.arrays_[0]), number(x, 0), number(x, 1), number(x, 2)};
  }
  static build::Queue built(const comm::Queue& x) {
    return {end(x), operands(x.arrays_), number(x, 0), number(x, 1), number(x, 2)};
  }
  static build::Counters built(const comm::Counters& x) { return {end(x), number(x, 0)}; }

  static Operands operands(const std::vector<Array>& arrays) {
    Operands all;
    for (const Array& array : arrays) all.push_back(operand_of(array));
    return all;
  }

 private:
  static build::ChannelEnd end(const comm::KernelChannel& x) {
    return {operand_of(x.team_), operand_of(x.state_), operand_of(x.signature_)};
  }
  static const Operand& number(const comm::KernelChannel& x, std::size_t i) {
    return operand_of(x.numbers_[i]);
  }
};

api::Parameter api::open_channel(Takes kind, std::span<const Parameter> fields, Line line) {
  switch (kind) {
    case Takes::gathered: return Channels::open<comm::Gathered>(fields, line);
    case Takes::scattered_sum: return Channels::open<comm::ScatteredSum>(fields, line);
    case Takes::queue: return Channels::open<comm::Queue>(fields, line);
    default: return Channels::open<comm::Counters>(fields, line);
  }
}

namespace comm {

using api::apply;
using api::Channels;
using api::operand_of;
using api::Trace;

Tile Gathered::shape(int axis, Line line) const { return arrays().at(0).shape(axis, line); }
DType Gathered::dtype(Line line) const { return arrays().at(0).dtype(line); }

Gathered::Place Gathered::tile_order(const Array& result, const Shape& shape,
                                     const TileLike& number) const {
  const api::Operands at = build::tile_order(Trace::at(number.line), Channels::built(*this),
                                             operand_of(result), shape, operand_of(number));
  return {Trace::wrap(at[0]), Trace::wrap(at[1])};
}

Tile Gathered::load(const Index& index, const Shape& shape, Line line) const {
  return apply(line, build::load_gathered, Channels::built(*this), index, shape);
}

void Gathered::store(const Index& index, const TileLike& tile) const {
  apply<void>(tile.line, build::store_gathered, Channels::built(*this), index, tile);
}

Tile ScatteredSum::shape(int axis, Line line) const {
  return arrays().at(0).shape(axis < 0 ? axis : axis + 1, line);
}
DType ScatteredSum::dtype(Line line) const { return arrays().at(0).dtype(line); }

ScatteredSum::Place ScatteredSum::tile_order(const TileLike& number) const {
  const api::Operands at =
      build::tile_order(Trace::at(number.line), Channels::built(*this), operand_of(number));
  return {Trace::wrap(at[0]), Trace::wrap(at[1]), Trace::wrap(at[2])};
}

void ScatteredSum::add(const Index& index, const TileLike& tile) const {
  apply<void>(tile.line, build::add, Channels::built(*this), index, tile);
}

Tile ScatteredSum::total(const Index& index, const TileLike& own) const {
  return apply(own.line, build::total, Channels::built(*this), index, own);
}

void Queue::send(const TileLike& message, const Index& tiles, const Index& index) const {
  apply<void>(message.line, build::send, Channels::built(*this), message, tiles, index);
}

void Queue::forward(const TileLike& message, const std::vector<Array>& arrays, const Tile& at,
                    const Tile& part) const {
  apply<void>(message.line, build::forward, Channels::built(*this), message,
              Channels::operands(arrays), at, part);
}

void Queue::relay(const TileLike& message, const Tile& received, const Tile& part) const {
  apply<void>(message.line, build::relay, Channels::built(*this), message, received, part);
}

Tile Queue::receive(const TileLike& message) const {
  return apply(message.line, build::receive, Channels::built(*this), message);
}

void Queue::release(const TileLike& message, const Tile& readers) const {
  apply<void>(message.line, build::release, Channels::built(*this), message, readers);
}

void Counters::await_members(Line line) const {
  apply<void>(line, build::await_members, Channels::built(*this));
}

void Counters::add(const TileLike& index, const Tile& pe, const Tile& value) const {
  apply<void>(index.line, build::add_to_counter, Channels::built(*this), index, pe, value);
}

void Counters::add_to_all(const TileLike& index, const Tile& value) const {
  apply<void>(index.line, build::add_to_counter, Channels::built(*this), index, std::nullopt,
              value);
}

void Counters::wait(const TileLike& index, const Tile& value) const {
  apply<void>(index.line, build::await_counter, Channels::built(*this), index, value);
}

void transfers(const TileLike& count, const std::function<void(Tile)>& transfer) {
  build::transfers(Trace::at(count.line), operand_of(count), [&](const api::Operand& number) {
    const Trace::Scope scope;
    transfer(Trace::wrap(number));
    Trace::at(count.line);
    if (!scope.assignments.empty())
      build::fail_type("A transfer belongs to no block, so it cannot assign to an outer variable");
  });
}

void copy_array(const Array& target, const Array& source, const std::optional<Array>& rows,
                Line line) {
  for (int axis = 0; axis < std::min(target.ndim(line), source.ndim(line)); ++axis) {
    const Tile agree =
        TileLike(target.shape(axis, line), line) == TileLike(source.shape(axis, line), line);
    assert_that({agree, line}, format("target and source differ along axis {}", axis));
  }
  apply<void>(line, build::copy_array, target, source,
              rows ? std::optional(operand_of(*rows)) : std::nullopt);
}

}  // namespace comm
}  // namespace tilewire
