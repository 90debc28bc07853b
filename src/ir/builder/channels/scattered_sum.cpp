#include "ir/builder/channels/protocol.h"
#include "ir/builder/fail.h"

// An owner's buffer has a place for each other member's matrix, and the owner adds them in a fixed
// order. Adding on arrival would round after each, and give other bits in every run.
namespace tilewire::ir::build {
namespace {

/// The others' tiles come in parts that fit a GEMM's stage, and the registers beside its sums.
constexpr std::int64_t kMostPartBytes = 32 << 10;

class Summing : public ChannelProtocol {
 public:
  Summing(Builder& builder, const ScatteredSum& channel)
      : ChannelProtocol(builder, channel.end),
        channel_(channel),
        rows_(cdiv(extent(channel.buffer, 1), scalar(channel.tile_rows))),
        columns_(cdiv(extent(channel.buffer, 2), scalar(channel.tile_columns))) {}

  void open() const { ChannelProtocol::open(rows_ * columns_); }

  /// In each round, the other owners' tiles and then this member's. Where an owner has few rows, a
  /// band takes several, which share their reads of a GEMM's weights.
  [[nodiscard]] Operands tile_order(const Scalar& number) const {
    require_tile_number(number, rows_ * columns_ * members);
    const Scalar round = scalar(channel_.round);
    const Scalar top = number / (round * columns_ * members) * round;
    const Scalar within = number - top * columns_ * members;
    const Scalar each = min(rows_ - top, round);
    const Scalar others = each * (members - 1);
    const Scalar is_own = others * columns_ <= within;
    const auto [turn, column] = in_bands(select(is_own, within - others * columns_, within),
                                         select(is_own, each, others), columns_);
    return {select(is_own, me, (me + 1 + turn / each) % members), top + turn % each, column};
  }

  void add(const Scalar& owner, const Scalar& row, const Scalar& column,
           const Operand& tile) const {
    check(row, column, tile);
    require(owner != me, "an owner does not add its own part, but gives it to total()");
    const Shape shape{1, tile.shape()[0], tile.shape()[1]};
    const Operand sent = with_shape(builder, converted_for(channel_.buffer, tile), shape);
    wait(begun(), all_begun());
    defer();
    store(builder, on(owner, channel_.buffer), Tiling{shape},
          {(me - owner - 1) % members, row, column}, sent);
    defer();
    signal(owner, flag(row * columns_ + column), 1);
    defer();
  }

  [[nodiscard]] Operand total(const Scalar& row, const Scalar& column, const Operand& own) const {
    check(row, column, own);
    if (members == 1) return own;
    wait(flag(row * columns_ + column), members - 1);
    return add_the_others(row, column, own);
  }

 private:
  void check(const Scalar& row, const Scalar& column, const Operand& tile) const {
    require_tile(tile, "the part of the sum");
    if (tile.rank() != 2) fail_type("A part of a scattered sum has two axes: {}", describe(tile));
    require((scalar(channel_.tile_rows) == tile.shape()[0]) &
                (scalar(channel_.tile_columns) == tile.shape()[1]),
            "the tile does not have the shape that the scattered sum was made with");
    require((0 <= row) & (row < rows_) & (0 <= column) & (column < columns_),
            "the tile lies outside the scattered sum");
  }

  [[nodiscard]] Operand add_the_others(const Scalar& row, const Scalar& column,
                                       const Operand& own) const {
    const Shape& shape = own.shape();
    if (own.type.size() * byte_width(channel_.buffer.dtype()) > kMostPartBytes && shape[1] > 1) {
      Operands halves;
      for (const int half : {0, 1}) {
        const Operands at{Operand::loose_integer(0), Operand::loose_integer(half)};
        halves.push_back(add_the_others(row, column * 2 + half,
                                        extract(builder, own, at, {shape[0], shape[1] / 2})));
      }
      return cat(builder, halves, 1);
    }
    Operands sum{own};
    for_range(builder, 0, members - 1, sum, [&](const Scalar& sender, const Operands& so_far) {
      const Operand part =
          load(builder, channel_.buffer, Tiling{{1, shape[0], shape[1]}}, {sender, row, column},
               {.padding = Padding::zero, .prefetch = true});
      return Operands{binary(builder, OpCode::add, so_far[0],
                             convert(builder, with_shape(builder, part, shape), own.dtype()))};
    });
    return sum[0];
  }

  const ScatteredSum& channel_;
  Scalar rows_;  // of tiles
  Scalar columns_;
};

}  // namespace

void open_channel(Builder& builder, const ScatteredSum& channel) {
  Summing(builder, channel).open();
}

Operands tile_order(Builder& builder, const ScatteredSum& channel, const Operand& number) {
  const Summing summing(builder, channel);
  return summing.tile_order(summing.scalar(number, "the tile's number"));
}

void add(Builder& builder, const ScatteredSum& channel, const Operands& index,
         const Operand& tile) {
  require_index(index, 3, "(owner, row, column)");
  const Summing summing(builder, channel);
  summing.add(summing.scalar(index[0]), summing.scalar(index[1]), summing.scalar(index[2]), tile);
}

Operand total(Builder& builder, const ScatteredSum& channel, const Operands& index,
              const Operand& own) {
  require_index(index, 2, "(row, column)");
  const Summing summing(builder, channel);
  return summing.total(summing.scalar(index[0]), summing.scalar(index[1]), own);
}

}  // namespace tilewire::ir::build
