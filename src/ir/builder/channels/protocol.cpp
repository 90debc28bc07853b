#include "ir/builder/channels/protocol.h"

#include "ir/builder/fail.h"

namespace tilewire::ir::build {
namespace {

// The words of a channel's state. Those in pairs have one for each parity of the epoch.
constexpr int kBegun = 0;
constexpr int kFlagsUsed = 32;   // a cache line away from what peers poll
constexpr int kSignatures = 64;  // a pair for each member, since one may be a launch ahead

int first_flag(int members) { return kSignatures + 2 * members; }

}  // namespace

std::int64_t channel_state_words(int members, std::int64_t flags) {
  return first_flag(members) + 2 * flags;
}

ChannelProtocol::ChannelProtocol(Builder& builder, const ChannelEnd& end)
    : builder(builder),
      members(n_pes(builder, end.team)),
      me(builder, my_pe(builder, end.team)),
      end_(end) {}

void ChannelProtocol::open(const Scalar& flags) const {
  transfers(builder, Operand::loose_integer(1), [&](const Operand&) {
    const Scalar turn = epoch() & 1;
    const Scalar signature = scalar(end_.signature);
    write(on_all(end_.state), me * 2 + turn + kSignatures, signature);
    signal(std::nullopt, begun(), 1);
    write(end_.state, turn + kFlagsUsed, flags);
    const Scalar stale = read(1 - turn + kFlagsUsed);

    wait(begun(), all_begun());
    Scalar agree = read(turn + kSignatures) == signature;
    for (int member = 1; member < members; ++member)
      agree = agree & (read(turn + (kSignatures + 2 * member)) == signature);
    require(agree, "the PEs disagree on the operation, or on its shapes, dtypes or options");
    for_range(builder, 0, stale, [&](const Scalar& i) {
      write(end_.state, i * 2 + (1 - turn) + first_flag(members), 0);
    });
  });
}

Scalar ChannelProtocol::epoch() const { return {builder, build::epoch(builder, end_.state)}; }
Scalar ChannelProtocol::begun() const { return kBegun; }
Scalar ChannelProtocol::all_begun() const { return epoch() * members; }
Scalar ChannelProtocol::flag(const Scalar& number) const {
  return (epoch() & 1) + first_flag(members) + number + number;
}

void ChannelProtocol::wait(const Scalar& word, const Scalar& count) const {
  build::wait(builder, {Compare::ge}, end_.state, {word}, count);
}

void ChannelProtocol::signal(const std::optional<Scalar>& member, const Scalar& word,
                             const Scalar& count, Combine how) const {
  build::signal(builder, how, member ? on(*member, end_.state) : on_all(end_.state), {word}, count);
}

void ChannelProtocol::defer() const { builder.mark()->attrs.set({Attr::async, true}); }

void ChannelProtocol::require(const Scalar& condition, const std::string& message) const {
  assert_that(builder, condition, message);
}

void ChannelProtocol::require_tile_number(const Scalar& number, const Scalar& tiles) const {
  require(
      (0 <= number) & (number < tiles),
      "tile_order has no tile of that number; the grid needs a block for each tile, and no more");
}

Operand ChannelProtocol::converted_for(const Operand& buffer, const Operand& tile) const {
  if (is_float(tile.dtype()) && !is_float(buffer.dtype())) {
    fail_type("This channel carries {}, so convert the {} with astype", name(buffer.dtype()),
              describe(tile));
  }
  return convert(builder, tile, buffer.dtype());
}

Scalar ChannelProtocol::scalar(const Operand& x, std::string_view role) const {
  return {builder, index_scalar(builder, x, DType::int32, role)};
}

Scalar ChannelProtocol::extent(const Operand& array, int axis) const {
  return scalar(build::extent(builder, array, axis));
}

Operand ChannelProtocol::on(const Scalar& member, const Operand& array) const {
  return peer(builder, array, member, end_.team);
}

Operand ChannelProtocol::on_all(const Operand& array) const {
  return multicast(builder, array, end_.team);
}

Scalar ChannelProtocol::read(const Scalar& word) const {
  return {builder, load(builder, end_.state, Tiling{}, {word})};
}

void ChannelProtocol::write(const Operand& state, const Scalar& word, const Scalar& value) const {
  store(builder, state, Tiling{}, {word}, value);
}

TileAt in_bands(const Scalar& number, const Scalar& rows, const Scalar& columns,
                const Scalar& band) {
  const Scalar top = number / (columns * band) * band;
  const Scalar within = number - top * columns;
  const Scalar height = min(rows - top, band);
  return {top + within % height, within / height};
}

void require_index(const Operands& index, std::size_t axes, std::string_view meaning) {
  if (index.size() != axes)
    fail_type("The index must be {}, but has {} entries", meaning, index.size());
}

}  // namespace tilewire::ir::build
