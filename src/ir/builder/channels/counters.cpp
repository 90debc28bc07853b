#include "ir/builder/channels/protocol.h"

namespace tilewire::ir::build {
namespace {

Scalar counter(const ChannelProtocol& protocol, const Counters& channel, const Operand& index) {
  const Scalar number = protocol.scalar(index);
  protocol.require((0 <= number) & (number < protocol.scalar(channel.count)),
                   "there is no counter of that index");
  return protocol.flag(number);
}

}  // namespace

void open_channel(Builder& builder, const Counters& channel) {
  const ChannelProtocol protocol(builder, channel.end);
  protocol.open(protocol.scalar(channel.count));
}

void await_members(Builder& builder, const Counters& channel) {
  const ChannelProtocol protocol(builder, channel.end);
  protocol.wait(protocol.begun(), protocol.all_begun());
}

void add_to_counter(Builder& builder, const Counters& channel, const Operand& index,
                    const std::optional<Operand>& member, const Operand& amount) {
  const ChannelProtocol protocol(builder, channel.end);
  const Scalar word = counter(protocol, channel, index);
  const Scalar count = protocol.scalar(amount, "the amount");
  const std::optional<Scalar> target =
      member ? std::optional(protocol.scalar(*member, "the PE")) : std::nullopt;
  // Until then a member may not have zeroed these counters.
  protocol.wait(protocol.begun(), protocol.all_begun());
  protocol.defer();
  protocol.signal(target, word, count);
  protocol.defer();
}

void await_counter(Builder& builder, const Counters& channel, const Operand& index,
                   const Operand& value) {
  const ChannelProtocol protocol(builder, channel.end);
  protocol.wait(counter(protocol, channel, index), protocol.scalar(value, "the value"));
}

}  // namespace tilewire::ir::build
