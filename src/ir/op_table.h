#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "ir/attributes.h"

namespace tilewire::ir {

/// See ops.def for each operation's operands and meaning.
enum class OpCode : std::uint8_t {
#define OP(code, name, rule, effects, attributes) code,
#include "ir/ops.def"
#undef OP
};

using Effects = std::uint16_t;
inline constexpr Effects kPure = 1;  // may be dropped, repeated or merged with its twin
inline constexpr Effects kElementwise = 2 | kPure;
inline constexpr Effects kReads = 4;     // the array that is its first operand
inline constexpr Effects kWrites = 8;    // likewise
inline constexpr Effects kOrdered = 16;  // has an effect that touches no array
inline constexpr Effects kWaits = 32;    // for another block
inline constexpr Effects kControl = 64;  // has the effects of its regions
inline constexpr Effects kTerminator = 128;
inline constexpr Effects kNeedsWorld = 256;
inline constexpr Effects kCollective = 512 | kOrdered | kNeedsWorld;

struct OpInfo {
  OpCode code;
  std::string_view name;
  Effects effects;
  std::vector<Attr> attributes;
};

std::span<const OpInfo> op_table();
const OpInfo& info(OpCode code);
std::optional<OpCode> op_named(std::string_view name);

}  // namespace tilewire::ir
