// The kernels of ../stored/channels.py in C++, and a program that launches either kind. A unit test
// runs it on the CPU, and ../python/project/test_cpp.py on a GPU.

#pragma once

#include "tilewire/tilewire.h"

namespace tilewire::channel_programs {

inline const Shape kTile{8, 16};

inline void gather(const comm::Gathered& x, const Array& out) {
  const auto [row, column] = x.tile_order(out, kTile, bid(0));
  store(out, {row, column}, x.load({row, column}, kTile));
}

inline void sum_and_share(const Array& x, const comm::ScatteredSum& sums,
                          const comm::Gathered& totals, const Array& out) {
  const Tile rows = cdiv(totals.shape(0), kTile[0]);
  const auto collect = [&] {
    for_range(rows, [&](Tile row) { store(out, {row, 0}, totals.load({row, 0}, kTile)); });
  };
  branch(bid(0) == rows, collect, [&] {
    const auto at = sums.tile_order(bid(0));
    const Index whole{at.owner * (sums.shape(0) / kTile[0]) + at.row, at.column};
    const Tile part = load(x, whole, kTile);
    branch(
        at.owner != comm::my_pe(sums.team()),
        [&] {
          sums.add({at.owner, at.row, at.column}, part);
        },
        [&] {
          totals.store(whole, sums.total({at.row, at.column}, part));
        });
  });
}

inline void pass_on(const Array& x, const comm::Queue& queue, const Array& out) {
  for_range(x.shape(0), [&](Tile n) {
    queue.forward(2 * n, {x}, n);
    queue.send(2 * n + 1, {full({16}, 100, DType::int32)});
    const Tile first = load(queue.buffers()[0], {queue.receive(2 * n), 0}, {1, 16});
    store(out, {n, 0}, first + load(queue.buffers()[0], {queue.receive(2 * n + 1), 0}, {1, 16}));
    queue.release(2 * n);
    queue.release(2 * n + 1);
  });
}

inline void put_rows(const Array& x, const comm::Counters& arrived, const Array& out) {
  comm::transfers(x.shape(0), [&](Tile i) {
    const Tile right = (comm::my_pe(arrived.team()) + 1) % comm::n_pes(arrived.team());
    arrived.await_members();
    comm::copy_array(comm::peer(out, right, arrived.team()).slice(0, i, i + 1),
                     x.slice(0, i, i + 1));
    arrived.add(0, right);
  });
  arrived.wait(0, x.shape(0));
}

struct Kernels {
  Kernel gather{"gather", channel_programs::gather};
  Kernel sum_and_share{"sum_and_share", channel_programs::sum_and_share};
  Kernel pass_on{"pass_on", channel_programs::pass_on};
  Kernel put_rows{"put_rows", channel_programs::put_rows};
};

inline Kernels load_kernels(const std::filesystem::path& file) {
  return {Kernel::load(file, "gather"), Kernel::load(file, "sum_and_share"),
          Kernel::load(file, "pass_on"), Kernel::load(file, "put_rows")};
}

/// Launches each kernel on so many rows a member, and gives the names of those that were wrong.
inline std::string wrong_kernels(const Team& team, const Kernels& kernels, int share) {
  const int me = team.my_pe(), pes = team.n_pes(), rows = pes * share;
  const auto counting = [&](int first, int step = 1) {
    std::vector<int> values(rows * kTile[1]);
    for (int i = 0; i < std::ssize(values); ++i) values[i] = first + step * i;
    return values;
  };
  const SymmetricArray x = team.array(counting(me), {rows, 16}, DType::int32);
  const SymmetricArray same = team.array(counting(0), {rows, 16}, DType::int32);
  const SymmetricArray out = team.zeros({rows, 16}, DType::int32);
  const int left = (me + pes - 1) % pes;
  std::string wrong;
  const auto check = [&](const char* name, const std::vector<int>& expected) {
    if (out.to_vector<int>() != expected) wrong += std::string(name) + " ";
  };

  const Channel shards = team.gathered(same.slice(0, me * share, me * share + share));
  kernels.gather.launch(team.stream(), rows / 8, {shards, out});
  check("gather", counting(0));

  const SumChannel sums = team.scattered_sum({share, 16}, DType::int32, kTile, {.round_rows = 8});
  kernels.sum_and_share.launch(team.stream(), sums.tiles() + 1,
                               {x, sums, team.gathered({rows, 16}, DType::int32), out});
  check("sum_and_share", counting(pes * (pes - 1) / 2, pes));

  kernels.pass_on.launch(team.stream(), 1,
                         {x, team.queue({{{16}, DType::int32}}, {.slots = 2}), out});
  check("pass_on", counting(100 + left));

  kernels.put_rows.launch(team.stream(), 1, {x, team.counters(1), out});
  check("put_rows", counting(left));
  return wrong;
}

}  // namespace tilewire::channel_programs
