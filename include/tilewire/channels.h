#pragma once

#include <functional>
#include <optional>

#include "tilewire/language.h"

namespace tilewire::api {
struct Channels;
}

/// Channels between PEs, as a kernel's parameters. docs/channels.md is their guide, and a `Team`
/// makes the argument of each.
namespace tilewire::comm {

/// What every kind of channel has.
class KernelChannel {
 public:
  /// The team that made it.
  [[nodiscard]] const KernelTeam& team() const { return team_; }

 protected:
  [[nodiscard]] const std::vector<Array>& arrays() const { return arrays_; }

 private:
  friend api::Channels;

  KernelTeam team_;
  Array state_;
  Tile signature_;
  std::vector<Array> arrays_;
  std::vector<Tile> numbers_;
};

/// A matrix of which each member has some rows, and reads all.
class Gathered : public KernelChannel {
 public:
  struct Place {
    Tile row;
    Tile column;
  };

  /// Of the whole matrix.
  [[nodiscard]] Tile shape(int axis, Line line = Line::current()) const;
  [[nodiscard]] DType dtype(Line line = Line::current()) const;

  /// Where tile `number` of `result` lies, which has the matrix's rows. This member's rows come
  /// first, and then the others' as they arrive.
  [[nodiscard]] Place tile_order(const Array& result, const Shape& shape,
                                 const TileLike& number) const;
  /// Pads with zeros, and waits until the tile's rows have arrived.
  [[nodiscard]] Tile load(const Index& index, const Shape& shape,
                          Line line = Line::current()) const;
  /// Gives every member this tile. The members together store each element once.
  void store(const Index& index, const TileLike& tile) const;
};

/// For each owner, the sum of a matrix from every member.
class ScatteredSum : public KernelChannel {
 public:
  struct Place {
    Tile owner;
    Tile row;
    Tile column;
  };

  /// Of one owner's matrix.
  [[nodiscard]] Tile shape(int axis, Line line = Line::current()) const;
  /// The type in which the parts travel.
  [[nodiscard]] DType dtype(Line line = Line::current()) const;

  /// Where tile `number` lies. This member's own come last.
  [[nodiscard]] Place tile_order(const TileLike& number) const;
  /// Sends this member's part of the tile (owner, row, column), for another owner.
  void add(const Index& index, const TileLike& tile) const;
  /// `own` plus the others' parts of this member's tile (row, column), in its dtype.
  [[nodiscard]] Tile total(const Index& index, const TileLike& own) const;
};

/// Numbered messages to a neighbour, through a fixed number of slots.
class Queue : public KernelChannel {
 public:
  /// An array for each of a message's, with the slots as its first axis.
  [[nodiscard]] const std::vector<Array>& buffers() const { return arrays(); }

  /// Writes the tile at `index` of each of the message's arrays, once its slot is free.
  void send(const TileLike& message, const Index& tiles, const Index& index = {}) const;
  /// Sends each `array[at]`, or with several writers, the `part`-th share of its rows.
  void forward(const TileLike& message, const std::vector<Array>& arrays, const Tile& at,
               const Tile& part = 0) const;
  /// Forwards that part of the message `received` once it has come, and counts as its reader.
  void relay(const TileLike& message, const Tile& received, const Tile& part = 0) const;
  /// Waits until all of the message has come, and gives its slot in the `buffers`.
  Tile receive(const TileLike& message) const;  // NOLINT(modernize-use-nodiscard): it also waits
  /// Says, for so many `readers`, that this block is done with a message that it received.
  void release(const TileLike& message, const Tile& readers = 1) const;
};

/// Flags that count from zero in every launch.
class Counters : public KernelChannel {
 public:
  /// Returns once every member has begun this launch, and so has finished its earlier ones.
  void await_members(Line line = Line::current()) const;
  /// Adds to that member's counter, and releases as `signal` does.
  void add(const TileLike& index, const Tile& pe, const Tile& value = 1) const;
  /// Adds to every member's.
  void add_to_all(const TileLike& index, const Tile& value = 1) const;
  /// Waits until this member's counter has reached `value`, and acquires.
  void wait(const TileLike& index, const Tile& value) const;
};

/// Has the launch call `transfer(i)` once for each i below `count`, beside its blocks.
void transfers(const TileLike& count, const std::function<void(Tile)>& transfer);

/// Copies all of `source` to `target`, which has its shape and dtype. Either may be a peer's copy.
/// Of matrices it copies only the `rows` that a 1-D array of int32 names, if that is given.
void copy_array(const Array& target, const Array& source,
                const std::optional<Array>& rows = std::nullopt, Line line = Line::current());

}  // namespace tilewire::comm
