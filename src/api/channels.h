#pragma once

#include <string>

#include "runtime/channels/channel_maker.h"
#include "tilewire/kernel.h"

namespace tilewire::api {

/// What lies behind a `Channel`.
struct MadeChannel {
  Takes kind;
  Team team;
  runtime::ChannelFields fields;
  std::optional<ArrayRef> shard;
};

/// One of the kernel's parameters that a channel stands for.
struct ChannelField {
  std::string name;  // as in Python
  Takes takes;
  Argument value;
};

/// In the kernel's order. They refer to `channel`.
std::vector<ChannelField> fields_of(const MadeChannel& channel);

/// The call of `Team` that makes a channel of this kind.
const char* maker_of(Takes kind);

/// Builds the start of a kernel that takes these `fields`, and gives its function's parameter.
Parameter open_channel(Takes kind, std::span<const Parameter> fields, Line line);

}  // namespace tilewire::api
