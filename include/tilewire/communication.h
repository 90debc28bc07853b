#pragma once

#include "tilewire/language.h"

/// What a kernel can do with other PEs: `ct.comm` of Python. The block as a whole makes each call.
namespace tilewire::comm {

enum class Comparison : std::uint8_t { ge, gt, le, lt, eq, ne };
enum class SignalOp : std::uint8_t { add, set };
enum class ReduceOp : std::uint8_t { sum, prod, min, max, bit_and, bit_or, bit_xor };

Tile my_pe(const KernelTeam& team = {}, Line line = Line::current());
int n_pes(const KernelTeam& team = {}, Line line = Line::current());
/// `n_pes` rounded up to a power of two: the extent of a tile's axis of PEs.
int pe_rows(const KernelTeam& team = {}, Line line = Line::current());

Array peer(const Array& array, const TileLike& pe, const KernelTeam& team = {});
Array multicast(const Array& array, const KernelTeam& team = {}, Line line = Line::current());

void put(const Array& array, const Index& index, const TileLike& tile, const TileLike& pe,
         const KernelTeam& team = {});
/// Adds atomically.
void put_add(const Array& array, const Index& index, const TileLike& tile, const TileLike& pe,
             const KernelTeam& team = {});
Tile get(const Array& array, const Index& index, const Shape& shape, const TileLike& pe,
         const KernelTeam& team = {});

void signal(const Array& flags, const Index& index, const TileLike& pe, const Tile& value = 1,
            SignalOp op = SignalOp::add, const KernelTeam& team = {});
/// Signals every member.
void signal_all(const Array& flags, const Index& index, const Tile& value = 1,
                SignalOp op = SignalOp::add, const KernelTeam& team = {},
                Line line = Line::current());
Tile wait(const Array& flags, const Index& index, const TileLike& value,
          Comparison cmp = Comparison::ge);
Tile test(const Array& flags, const Index& index, const TileLike& value,
          Comparison cmp = Comparison::ge);
Tile wait_any(const Array& flags, const TileLike& value, Comparison cmp = Comparison::ge);
Tile epoch(const Array& flags, Line line = Line::current());

void fence(Line line = Line::current());
void quiet(Line line = Line::current());
void flush(Line line = Line::current());

void barrier(const KernelTeam& team = {}, Line line = Line::current());
void arrive(const KernelTeam& team = {}, Line line = Line::current());
void await_arrivals(const KernelTeam& team = {}, Line line = Line::current());

Tile all_reduce(const TileLike& tile, ReduceOp op = ReduceOp::sum, const KernelTeam& team = {});
Tile reduce_scatter(const TileLike& rows, ReduceOp op = ReduceOp::sum, const KernelTeam& team = {});
Tile broadcast(const TileLike& tile, const TileLike& root, const KernelTeam& team = {});
Tile all_gather(const TileLike& tile, const KernelTeam& team = {});
Tile all_to_all(const TileLike& rows, const KernelTeam& team = {});

}  // namespace tilewire::comm
