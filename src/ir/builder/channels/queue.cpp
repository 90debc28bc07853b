#include "ir/builder/channels/protocol.h"
#include "ir/builder/fail.h"

// Message n has slot n % slots. The receiver counts the parts that have come to each slot, and the
// sender the readers that are done with it. For `relay`, each part also has a flag of its own.
namespace tilewire::ir::build {
namespace {

class Queueing : public ChannelProtocol {
 public:
  Queueing(Builder& builder, const Queue& channel, const Operand& message)
      : ChannelProtocol(builder, channel.end),
        channel_(channel),
        slots_(extent(channel.buffers.at(0), 0)),
        message_(scalar(message, "the message's number")),
        slot_(message_ % slots_),
        earlier_(message_ / slots_) {}

  void open() const { ChannelProtocol::open(slots_ * (scalar(channel_.writers) + 2)); }

  void send(const Operands& tiles, const Operands& index) const {
    require_one_for_each_buffer(tiles, "tiles");
    Operands converted;
    for (std::size_t i = 0; i < tiles.size(); ++i) {
      const Operand& buffer = channel_.buffers[i];
      require_tile(tiles[i], "the value to send");
      if (tiles[i].rank() != buffer.rank() - 1) {
        fail_type("This queue's messages have {} axes, but the tile is {}", buffer.rank() - 1,
                  describe(tiles[i]));
      }
      if (!index.empty()) require_index(index, tiles[i].rank(), "that of a tile of the message");
      converted.push_back(expand_dims(builder, converted_for(buffer, tiles[i]), 0));
    }
    put([&](std::size_t i, const Operand& theirs) {
      Operands at(theirs.rank(), Operand::loose_integer(0));
      at[0] = slot_;
      std::ranges::copy(index, at.begin() + 1);
      store(builder, theirs, Tiling{converted[i].shape()}, at, converted[i]);
    });
    count_part();
  }

  void forward(const Operands& arrays, const Scalar& at, const Scalar& part) const {
    require_one_for_each_buffer(arrays, "arrays");
    const Scalar parts = scalar(channel_.writers);
    require_part(part);
    for (std::size_t i = 0; i < arrays.size(); ++i) {
      const Operand& buffer = channel_.buffers[i];
      if (!arrays[i].type.is_array() || arrays[i].dtype() != buffer.dtype() ||
          arrays[i].rank() != buffer.rank() || buffer.rank() < 2) {
        fail_type("To forward, a queue needs messages with an axis, and an array like its {}: {}",
                  describe(buffer), describe(arrays[i]));
      }
      Scalar fits = (0 <= at) & (at < extent(arrays[i], 0));
      for (int axis = 1; axis < buffer.rank(); ++axis)
        fits = fits & (extent(arrays[i], axis) == extent(buffer, axis));
      require(fits, "the array holds no message of the queue's shape at that index");
    }
    put([&](std::size_t i, const Operand& theirs) {
      const int axis = std::max(theirs.rank() - 2, 1);
      const Scalar share = cdiv(extent(theirs, axis), parts);
      const Scalar rows = extent(theirs, axis);
      const auto part_of = [&](const Operand& array, const Scalar& index) {
        return slice(builder, slice(builder, array, 0, index, index + 1), axis,
                     min(part * share, rows), min(part * share + share, rows));
      };
      copy_array(builder, part_of(theirs, slot_), part_of(arrays[i], at));
    });
    // In this order, since the slot may have its next message as soon as this one is whole.
    signal(target(), came(part), message_ + 1, Combine::set);
    defer();
    count_part();
  }

  void relay(const Queueing& received, const Scalar& part) const {
    require_part(part);
    received.require_number();
    wait(received.came(part), received.message_ + 1);
    defer();
    forward(channel_.buffers, received.slot_, part);
    received.release(Operand::loose_integer(1));
  }

  [[nodiscard]] Operand receive() const {
    require_number();
    wait(filled(), (earlier_ + 1) * scalar(channel_.writers));
    return slot_;
  }

  void release(const Operand& readers) const {
    signal((me - scalar(channel_.shift)) % members, freed(), scalar(readers, "readers"));
    defer();
  }

 private:
  [[nodiscard]] Scalar filled() const { return flag(slot_ * 2); }
  [[nodiscard]] Scalar freed() const { return flag(slot_ * 2 + 1); }
  [[nodiscard]] Scalar came(const Scalar& part) const {
    return flag(slots_ * 2 + slot_ * scalar(channel_.writers) + part);
  }
  [[nodiscard]] Scalar target() const { return (me + scalar(channel_.shift)) % members; }

  void require_part(const Scalar& part) const {
    require((0 <= part) & (part < scalar(channel_.writers)),
            "the part is not below the queue's writers");
  }

  void require_number() const { require(0 <= message_, "messages are numbered from 0"); }

  void require_one_for_each_buffer(const Operands& given, const char* what) const {
    if (given.size() == channel_.buffers.size()) return;
    fail_type("This queue's messages have {} arrays, but got {} {}", channel_.buffers.size(),
              given.size(), what);
  }

  /// `write` builds the one operation that writes to the receiver's copy of buffer i.
  void put(const std::function<void(std::size_t, const Operand&)>& write) const {
    require_number();
    const Scalar is_first = earlier_ == 0;
    wait(select(is_first, begun(), freed()),
         select(is_first, all_begun(), earlier_ * scalar(channel_.readers)));
    defer();
    for (std::size_t i = 0; i < channel_.buffers.size(); ++i) {
      write(i, on(target(), channel_.buffers[i]));
      defer();
    }
  }

  void count_part() const {
    signal(target(), filled(), 1);
    defer();
  }

  const Queue& channel_;
  Scalar slots_;
  Scalar message_;
  Scalar slot_;
  Scalar earlier_;  // the messages that had the slot before
};

}  // namespace

void open_channel(Builder& builder, const Queue& channel) {
  Queueing(builder, channel, Operand::loose_integer(0)).open();
}

void send(Builder& builder, const Queue& channel, const Operand& message, const Operands& tiles,
          const Operands& index) {
  Queueing(builder, channel, message).send(tiles, index);
}

void forward(Builder& builder, const Queue& channel, const Operand& message, const Operands& arrays,
             const Operand& at, const Operand& part) {
  const Queueing queueing(builder, channel, message);
  queueing.forward(arrays, queueing.scalar(at), queueing.scalar(part, "the part"));
}

void relay(Builder& builder, const Queue& channel, const Operand& message, const Operand& received,
           const Operand& part) {
  const Queueing queueing(builder, channel, message);
  queueing.relay({builder, channel, received}, queueing.scalar(part, "the part"));
}

Operand receive(Builder& builder, const Queue& channel, const Operand& message) {
  return Queueing(builder, channel, message).receive();
}

void release(Builder& builder, const Queue& channel, const Operand& message,
             const Operand& readers) {
  Queueing(builder, channel, message).release(readers);
}

}  // namespace tilewire::ir::build
