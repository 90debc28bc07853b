#include "tilewire/communication.h"

#include "api/trace.h"

namespace tilewire::comm {
namespace {

namespace build = ir::build;
using api::apply;
using api::Trace;
using ir::Combine;

static_assert(static_cast<ir::Compare>(Comparison::ne) == ir::Compare::ne &&
              static_cast<Combine>(SignalOp::set) == Combine::set);

build::Team members(const KernelTeam& team) {
  const Trace::Held& held = Trace::held_by(team);
  return held ? build::Team(*held) : std::nullopt;
}

Combine combine_of(ReduceOp op) {
  constexpr std::array kCombines{Combine::add,     Combine::mul,    Combine::min,    Combine::max,
                                 Combine::bit_and, Combine::bit_or, Combine::bit_xor};
  return kCombines.at(static_cast<int>(op));
}

}  // namespace

Tile my_pe(const KernelTeam& team, Line line) { return apply(line, build::my_pe, members(team)); }
int n_pes(const KernelTeam& team, Line line) {
  return build::n_pes(Trace::at(line), members(team));
}
int pe_rows(const KernelTeam& team, Line line) {
  return static_cast<int>(ir::rows_for(n_pes(team, line)));
}

Array peer(const Array& array, const TileLike& pe, const KernelTeam& team) {
  return apply<Array>(pe.line, build::peer, array, pe, members(team));
}
Array multicast(const Array& array, const KernelTeam& team, Line line) {
  return apply<Array>(line, build::multicast, array, members(team));
}

void put(const Array& array, const Index& index, const TileLike& tile, const TileLike& pe,
         const KernelTeam& team) {
  store(peer(array, pe, team), index, tile);
}

void put_add(const Array& array, const Index& index, const TileLike& tile, const TileLike& pe,
             const KernelTeam& team) {
  apply<void>(tile.line, build::atomic_store, Combine::add, peer(array, pe, team),
              build::Tiling{tile.tile.shape(tile.line)}, index, tile);
}

Tile get(const Array& array, const Index& index, const Shape& shape, const TileLike& pe,
         const KernelTeam& team) {
  return load(peer(array, pe, team), index, shape, {}, pe.line);
}

void signal(const Array& flags, const Index& index, const TileLike& pe, const Tile& value,
            SignalOp op, const KernelTeam& team) {
  apply<void>(pe.line, build::signal, static_cast<Combine>(op), peer(flags, pe, team), index,
              value);
}

void signal_all(const Array& flags, const Index& index, const Tile& value, SignalOp op,
                const KernelTeam& team, Line line) {
  apply<void>(line, build::signal, static_cast<Combine>(op), multicast(flags, team, line), index,
              value);
}

Tile wait(const Array& flags, const Index& index, const TileLike& value, Comparison cmp) {
  return apply(value.line, build::wait, build::FlagTest{static_cast<ir::Compare>(cmp)}, flags,
               index, value);
}
Tile test(const Array& flags, const Index& index, const TileLike& value, Comparison cmp) {
  return apply(value.line, build::test, build::FlagTest{static_cast<ir::Compare>(cmp)}, flags,
               index, value);
}
Tile wait_any(const Array& flags, const TileLike& value, Comparison cmp) {
  return apply(value.line, build::wait_any, build::FlagTest{static_cast<ir::Compare>(cmp)}, flags,
               value);
}
Tile epoch(const Array& flags, Line line) { return apply(line, build::epoch, flags); }

void fence(Line line) { Trace::at(line).add(ir::OpCode::fence); }
void quiet(Line line) { Trace::at(line).add(ir::OpCode::quiet); }
void flush(Line line) { Trace::at(line).add(ir::OpCode::flush); }

void arrive(const KernelTeam& team, Line line) { build::arrive(Trace::at(line), members(team)); }
void await_arrivals(const KernelTeam& team, Line line) {
  build::await_arrivals(Trace::at(line), members(team));
}
void barrier(const KernelTeam& team, Line line) {
  arrive(team, line);
  await_arrivals(team, line);
}

Tile all_reduce(const TileLike& tile, ReduceOp op, const KernelTeam& team) {
  return apply(tile.line, build::all_reduce, combine_of(op), tile, members(team));
}
Tile reduce_scatter(const TileLike& rows, ReduceOp op, const KernelTeam& team) {
  return apply(rows.line, build::reduce_scatter, combine_of(op), rows, members(team));
}
Tile broadcast(const TileLike& tile, const TileLike& root, const KernelTeam& team) {
  return apply(tile.line, build::pe_broadcast, tile, root, members(team));
}
Tile all_gather(const TileLike& tile, const KernelTeam& team) {
  return apply(tile.line, build::all_gather, tile, members(team));
}
Tile all_to_all(const TileLike& rows, const KernelTeam& team) {
  return apply(rows.line, build::all_to_all, rows, members(team));
}

}  // namespace tilewire::comm
