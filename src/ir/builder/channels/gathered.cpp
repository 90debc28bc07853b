#include <algorithm>
#include <bit>

#include "ir/builder/channels/protocol.h"
#include "ir/builder/fail.h"

// Every member pushes its rows into the others' buffers, since a peer's memory is not cached in the
// reader's L2. A flag counts what has come of a panel of rows.
namespace tilewire::ir::build {
namespace {

constexpr int kPanel = 128;

class Gathering : public ChannelProtocol {
 public:
  Gathering(Builder& builder, const Gathered& channel)
      : ChannelProtocol(builder, channel.end),
        channel_(channel),
        rows_(extent(channel.buffer, 0)),
        width_(extent(channel.buffer, 1)) {}

  void open() const {
    ChannelProtocol::open(cdiv(rows_, kPanel));
    if (!channel_.shard) return;
    const Operand& shard = *channel_.shard;
    const Scalar own = rows_ / members;
    const Scalar piece = scalar(channel_.piece);
    transfers(builder, cdiv(own, piece), [&](const Operand& number) {
      const Scalar first = scalar(number) * piece;
      const Scalar last = min(first + piece, own);
      wait(begun(), all_begun());
      copy_array(builder,
                 slice(builder, on_all(channel_.buffer), 0, me * own + first, me * own + last),
                 slice(builder, shard, 0, first, last));
      for_panels(me * own + first, me * own + last, [&](const Scalar& panel, const Scalar& rows) {
        signal(std::nullopt, flag(panel), rows);
      });
    });
  }

  /// This member's rows, and then a row of tiles from each of the others in turn.
  [[nodiscard]] Operands tile_order(const Scalar& number, const Scalar& rows,
                                    const Scalar& columns) const {
    require_tile_number(number, rows * columns);
    const auto first_of = [&](const Scalar& member) { return member * rows / members; };
    const Scalar each = rows / members;
    const Scalar is_own = number < each * columns;
    const auto [turn, column] = in_bands(select(is_own, number, number - each * columns),
                                         select(is_own, each, rows - each), columns);
    const int others = std::max(members - 1, 1);
    const Scalar theirs = first_of((me - 1 - turn % others) % members) + turn / others;
    // Some members have one more, and those come last.
    const Scalar spare = turn - each * (members - 1);
    const Scalar last = first_of(cdiv((spare + 1) * members, rows % members) - 1) + each;
    return {select(is_own, first_of(me) + turn, select(spare < 0, theirs, last)), column};
  }

  [[nodiscard]] Operand load(const Scalar& row, const Operand& column, const Shape& shape) const {
    const Tiling by_rows{shape, std::nullopt, Shape{1, shape[1]}};
    const Access padded{.padding = Padding::zero};
    const Scalar first = row * shape[0];
    const auto await_rows = [&]() -> Op& {
      const Scalar last = min(first + shape[0], rows_);
      return for_range(builder, max(first, 0) / kPanel, select(first < last, cdiv(last, kPanel), 0),
                       [&](const Scalar& panel) {
                         const Scalar rows = min(rows_ - panel * kPanel, kPanel);
                         wait(flag(panel), channel_.shard ? rows : rows * width_);
                       });
    };
    if (!reads_in_place()) {
      // What blocks store may be stored later by this very block.
      await_rows().attrs.set({Attr::speculative, channel_.shard.has_value()});
      return build::load(builder, channel_.buffer, by_rows, {first, column},
                         {.padding = Padding::zero, .prefetch = !channel_.shard});
    }
    const Scalar own = rows_ / members;
    const Scalar is_own = (me * own <= first) & (first + shape[0] <= me * own + own);
    Op& choice = builder.begin_if(is_own);
    choice.attrs.set({Attr::speculative, true});
    builder.move_to(choice.region(1));
    await_rows();
    builder.move_to(*choice.parent);
    const Operand source = builder.add_result(choice, channel_.buffer);
    builder.terminate(choice.region(0), OpCode::yield, {channel_.shard});
    builder.terminate(choice.region(1), OpCode::yield, {channel_.buffer});
    return build::load(builder, source, by_rows, {select(is_own, first - me * own, first), column},
                       padded);
  }

  void store(const Scalar& row, const Scalar& column, const Operand& tile) const {
    const Shape& shape = tile.shape();
    const Scalar top = row * shape[0];
    const Scalar left = column * shape[1];
    const Scalar bottom = min(top + shape[0], rows_);
    const Scalar right = min(left + shape[1], width_);
    require((0 <= top) & (top < bottom) & (0 <= left) & (left < right),
            "the tile lies outside the gathered matrix");
    const Operand converted = converted_for(channel_.buffer, tile);
    wait(begun(), all_begun());
    defer();
    for_range(builder, 1, members + 1, [&](const Scalar& step) {
      build::store(builder, on((me + step) % members, channel_.buffer), Tiling{shape},
                   {row, column}, converted);
      defer();
    });
    for_panels(top, bottom, [&](const Scalar& panel, const Scalar& rows) {
      signal(std::nullopt, flag(panel), rows * (right - left));
      defer();
    });
  }

 private:
  /// A shard that TMA could not read goes through the buffer, whose rows are aligned.
  [[nodiscard]] bool reads_in_place() const {
    if (!channel_.shard) return false;
    const ArrayFacts facts = builder.facts_of(*channel_.shard);
    return facts.aligned && (facts.unit_strides & 2U) != 0 && (facts.aligned_strides & 1U) != 0;
  }

  /// Calls `visit` with each panel that has some of these rows, and their number.
  void for_panels(const Scalar& first, const Scalar& last,
                  const std::function<void(const Scalar&, const Scalar&)>& visit) const {
    for_range(builder, first / kPanel, cdiv(last, kPanel), [&](const Scalar& panel) {
      visit(panel, min(last, panel * kPanel + kPanel) - max(first, panel * kPanel));
    });
  }

  const Gathered& channel_;
  Scalar rows_;
  Scalar width_;
};

void require_matrix(const Shape& shape) {
  check_shape(shape);
  if (shape.size() != 2)
    fail_type("A tile of a gathered matrix has two axes, but this is {}", describe(shape));
}

}  // namespace

std::int64_t gathered_flags(std::int64_t rows) { return (rows + kPanel - 1) / kPanel; }

std::int64_t gathered_piece(std::int64_t rows, std::int64_t row_bytes, int workers) {
  // Each piece costs some microseconds of waits and a fence, in which its SM sends nothing. But the
  // pieces that are under way together also arrive together.
  constexpr std::int64_t kLeastBytes = 8 << 10;
  constexpr std::int64_t kMostBytes = 32 << 10;
  constexpr int kRounds = 4;
  const std::int64_t bytes =
      std::clamp(rows * row_bytes / kRounds / std::max(workers, 1), kLeastBytes, kMostBytes);
  const std::int64_t fitting = bytes / std::max<std::int64_t>(row_bytes, 1);
  return std::bit_floor(std::clamp<std::uint32_t>(fitting, 1, kPanel));
}

void open_channel(Builder& builder, const Gathered& channel) { Gathering(builder, channel).open(); }

Operands tile_order(Builder& builder, const Gathered& channel, const Operand& result,
                    const Shape& shape, const Operand& number) {
  require_matrix(shape);
  require_array(result);
  if (result.rank() != 2) fail_type("The result must be a matrix, but is {}", describe(result));
  const Gathering gathering(builder, channel);
  gathering.require(gathering.extent(channel.buffer, 0) <= gathering.extent(result, 0),
                    "the result has fewer rows than the gathered matrix");
  return gathering.tile_order(gathering.scalar(number, "the tile's number"),
                              cdiv(gathering.extent(channel.buffer, 0), shape[0]),
                              cdiv(gathering.extent(result, 1), shape[1]));
}

Operand load_gathered(Builder& builder, const Gathered& channel, const Operands& index,
                      const Shape& shape) {
  require_matrix(shape);
  require_index(index, 2, "(row, column)");
  const Gathering gathering(builder, channel);
  return gathering.load(gathering.scalar(index[0]), index[1], shape);
}

void store_gathered(Builder& builder, const Gathered& channel, const Operands& index,
                    const Operand& tile) {
  if (channel.shard)
    fail_type("This matrix is gathered from shards; make it from a shape to store into it");
  require_tile(tile, "the value to store");
  require_matrix(tile.shape());
  require_index(index, 2, "(row, column)");
  const Gathering gathering(builder, channel);
  gathering.store(gathering.scalar(index[0]), gathering.scalar(index[1]), tile);
}

}  // namespace tilewire::ir::build
