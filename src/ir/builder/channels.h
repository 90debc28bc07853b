#pragma once

#include <optional>

#include "ir/builder/operations.h"

/// Channels between PEs, as docs/channels.md describes them. Each is a few of a kernel's
/// parameters, and its calls become transfers, waits, signals and `async` operations.
namespace tilewire::ir::build {

/// What every channel has.
struct ChannelEnd {
  Operand team;
  /// A symmetric int32 array of `channel_state_words`, zeroed once. It holds the flags.
  Operand state;
  /// An int32 that sums up what the members must agree on.
  Operand signature;
};

std::int64_t channel_state_words(int members, std::int64_t flags);

/// A matrix of which every member has some rows, and reads all.
struct Gathered {
  ChannelEnd end;
  Operand buffer;  // symmetric, with room for all the rows
  /// This member's rows, which the launch sends `piece` at a time. Without it, blocks `store`.
  std::optional<Operand> shard;
  Operand piece;
};

/// The flags of a gathered matrix of so many rows.
std::int64_t gathered_flags(std::int64_t rows);
/// The `piece` for a shard, where `workers` SMs share the work of sending it.
std::int64_t gathered_piece(std::int64_t rows, std::int64_t row_bytes, int workers);

/// Each kind's `open_channel` comes once, at the start of the kernel.
void open_channel(Builder& builder, const Gathered& channel);
/// The row and the column of tile `number` of `result`, which has the matrix's rows.
Operands tile_order(Builder& builder, const Gathered& channel, const Operand& result,
                    const Shape& shape, const Operand& number);
/// Pads with zeros.
Operand load_gathered(Builder& builder, const Gathered& channel, const Operands& index,
                      const Shape& shape);
void store_gathered(Builder& builder, const Gathered& channel, const Operands& index,
                    const Operand& tile);

/// The sum over the members of their matrices for one owner. It has a flag for each tile.
struct ScatteredSum {
  ChannelEnd end;
  Operand buffer;  // symmetric: (the other members, rows, columns)
  Operand tile_rows;
  Operand tile_columns;
  Operand round;  // the rows of tiles that an owner totals before any tile of the next are added
};

void open_channel(Builder& builder, const ScatteredSum& channel);
/// The owner, the row and the column of tile `number`.
Operands tile_order(Builder& builder, const ScatteredSum& channel, const Operand& number);
void add(Builder& builder, const ScatteredSum& channel, const Operands& index, const Operand& tile);
Operand total(Builder& builder, const ScatteredSum& channel, const Operands& index,
              const Operand& own);

/// Numbered messages to the member `shift` places on. It has two flags for each slot.
struct Queue {
  ChannelEnd end;
  Operands buffers;  // symmetric, each with the slots as its first axis
  Operand writers;   // the calls of `send` or `forward` that make up a message
  Operand readers;   // the calls of `release` that free its slot
  Operand shift;
};

void open_channel(Builder& builder, const Queue& channel);
/// An empty `index` is the first tile.
void send(Builder& builder, const Queue& channel, const Operand& message, const Operands& tiles,
          const Operands& index);
/// Sends the `part`-th of `writers` shares of the rows of `arrays[i][at]`.
void forward(Builder& builder, const Queue& channel, const Operand& message, const Operands& arrays,
             const Operand& at, const Operand& part);
/// Forwards that part of the message `received` once it has come, and counts as its reader.
void relay(Builder& builder, const Queue& channel, const Operand& message, const Operand& received,
           const Operand& part);
/// Gives the slot.
Operand receive(Builder& builder, const Queue& channel, const Operand& message);
/// It counts for so many `readers`.
void release(Builder& builder, const Queue& channel, const Operand& message,
             const Operand& readers);

/// Flags alone, for a kernel that lays out its own transfers.
struct Counters {
  ChannelEnd end;
  Operand count;
};

void open_channel(Builder& builder, const Counters& channel);
void await_members(Builder& builder, const Counters& channel);
/// With no `member`, it adds to that counter of each.
void add_to_counter(Builder& builder, const Counters& channel, const Operand& index,
                    const std::optional<Operand>& member, const Operand& amount);
void await_counter(Builder& builder, const Counters& channel, const Operand& index,
                   const Operand& value);

}  // namespace tilewire::ir::build
