#pragma once

#include <string>

#include "ir/builder/channels.h"
#include "ir/builder/scalars.h"

// What the channels have in common.
//
// A member that has begun a launch has finished all its earlier ones, and their puts have landed.
// So once every member has said that it has begun, each one's buffer is free, whatever the earlier
// launches' shapes. That is the only acknowledgement between launches.
//
// Flags count from zero. There are two sets, of which a launch uses one and zeroes the other, so a
// block that only reads waits for nothing but its own flag.
namespace tilewire::ir::build {

class ChannelProtocol {
 public:
  ChannelProtocol(Builder& builder, const ChannelEnd& end);

  /// Builds the launch's first transfer, for a launch that uses so many flags.
  void open(const Scalar& flags) const;

  /// Where the state holds the count of members that have begun, and what it is once all have.
  [[nodiscard]] Scalar begun() const;
  [[nodiscard]] Scalar all_begun() const;
  /// Where it holds this launch's flag.
  [[nodiscard]] Scalar flag(const Scalar& number) const;

  void wait(const Scalar& word, const Scalar& count) const;
  /// With no `member`, it signals all.
  void signal(const std::optional<Scalar>& member, const Scalar& word, const Scalar& count,
              Combine how = Combine::add) const;
  /// Makes the operation that was built last `async`.
  void defer() const;
  void require(const Scalar& condition, const std::string& message) const;
  /// For `tile_order`, which has no answer past the last of its `tiles`.
  void require_tile_number(const Scalar& number, const Scalar& tiles) const;
  /// `tile` in the dtype of `buffer`. It may be rounded, but not from a float to an integer.
  [[nodiscard]] Operand converted_for(const Operand& buffer, const Operand& tile) const;

  [[nodiscard]] Scalar scalar(const Operand& x, std::string_view role = "an index") const;
  [[nodiscard]] Scalar extent(const Operand& array, int axis) const;
  [[nodiscard]] Operand on(const Scalar& member, const Operand& array) const;
  [[nodiscard]] Operand on_all(const Operand& array) const;

  Builder& builder;
  const int members;
  const Scalar me;

 private:
  [[nodiscard]] Scalar epoch() const;
  [[nodiscard]] Scalar read(const Scalar& word) const;
  void write(const Operand& state, const Scalar& word, const Scalar& value) const;

  const ChannelEnd& end_;
};

struct TileAt {
  Scalar row;
  Scalar column;
};

/// Goes through `band` rows of tiles at a time, column by column, which is good for L2.
TileAt in_bands(const Scalar& number, const Scalar& rows, const Scalar& columns,
                const Scalar& band = 8);

/// Throws unless `index` has so many entries.
void require_index(const Operands& index, std::size_t axes, std::string_view meaning);

}  // namespace tilewire::ir::build
