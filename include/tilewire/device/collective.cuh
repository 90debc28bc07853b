#pragma once

#include "tilewire/device/exchange.cuh"

/// Barriers and tile collectives, between the blocks of one id on the members of a team.
///
/// What one member sends another is a *row*, a tile whose extents are powers of two. It travels in
/// vectors of 16 bytes, whose places depend only on their numbers, since the members compile
/// separately and may have different numbers of threads. Of T threads, thread t passes and gets the
/// elements of vectors t, t + T and so on, and of several rows one row after another. A thread past
/// the last vector passes a vector that is ignored.
namespace tilewire::device {

/// The wire for a round in which a member receives this many vectors.
TILEWIRE_DEVICE constexpr Wire wire_for(u32 vectors) {
  return vectors <= kFlaggedPlaces   ? Wire::flagged
         : vectors <= kLamportPlaces ? Wire::lamport
                                     : Wire::plain;
}

namespace detail {

TILEWIRE_DEVICE constexpr u32 log2_floor(u64 x) { return x > 1 ? 1 + log2_floor(x / 2) : 0; }
TILEWIRE_DEVICE constexpr u32 at_most(u32 x, u32 limit) { return x < limit ? x : limit; }
TILEWIRE_DEVICE constexpr u32 at_least_one(u32 x) { return x > 0 ? x : 1; }

template <class T, class... Types>
TILEWIRE_DEVICE constexpr u64 position_among() {
  u64 position = 0;
  static_cast<void>(((Same<T, Types> || (++position, false)) || ...));
  return position;
}

/// One thread's part of `kRows` rows.
template <class T, u32 kThreads, u32 kRows, u32... kExtents>
struct Rows {
  static_assert(((kExtents != 0 && (kExtents & (kExtents - 1)) == 0) && ...));
  enum : u32 {
    kElements = (kExtents * ... * 1),
    kWidth = at_most(kElements, 16 / sizeof(T)),
    kBytes = kWidth * sizeof(T),
    kVectors = kElements / kWidth,              // in a row
    kHeld = at_least_one(kVectors / kThreads),  // of those, by one thread
    kCount = kRows * kHeld,
    kUnrolls = kCount * kWidth <= 256,
  };
  using Vector = Bits<kBytes>;

  TILEWIRE_DEVICE static Call call(Collective collective, Reduction how = {}, i32 root = 0) {
    // In the order of DType.
    constexpr u64 kType = position_among<T, bool, i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16,
                                         float, double, tf32, e4m3, e5m2, e8m0, e5m3, e2m1>();
    u64 shape = 0;
    ((shape = (shape * 2 + 1) * kExtents), ...);
    return {static_cast<u64>(collective) | kType << Call::kTypeBit |
                static_cast<u64>(how) << Call::kReductionBit |
                static_cast<u64>(root) << Call::kRootBit,
            shape};
  }

  // Loops that stay rolled put their array in local memory, which must not be the caller's.
  TILEWIRE_DEVICE void read(const T* elements) {
#pragma unroll(kUnrolls ? kCount : 1)
    for (u32 i = 0; i < kCount; ++i) {
#pragma unroll
      for (u32 j = 0; j < kWidth; ++j) put_element(vectors[i], j, elements[i * kWidth + j]);
    }
  }

  TILEWIRE_DEVICE void write(T* elements) const {
#pragma unroll(kUnrolls ? kCount : 1)
    for (u32 i = 0; i < kCount; ++i) {
#pragma unroll
      for (u32 j = 0; j < kWidth; ++j) elements[i * kWidth + j] = element_of<T>(vectors[i], j);
    }
  }

  Vector vectors[kCount] = {};
};

/// Calls `visit(held, first)` for each run of `kPart` of a row's vectors. The thread's share of it
/// starts at its vector `held`, which is number `first` of the run; that is negative if it has
/// none.
template <class Threads, u32 kVectors, u32 kPart, bool kUnrolls, class Visit>
TILEWIRE_DEVICE void each_part(Visit visit) {
  constexpr u32 kHeld = at_least_one(kVectors / Threads::kSize);
  constexpr u32 kEach = at_least_one(kPart / Threads::kSize);
  constexpr u32 kAcrossThreads = at_least_one(at_most(kVectors, Threads::kSize) / kPart);
  const u32 thread = Threads::thread();
#pragma unroll(kUnrolls ? kHeld / kEach : 1)
  for (u32 held = 0; held < kHeld; held += kEach) {
#pragma unroll 1
    for (u32 part = 0; part < kAcrossThreads; ++part)
      visit(held, thread / kPart == part ? static_cast<i32>(thread % kPart) : -1);
  }
}

}  // namespace detail

/// A block's collectives in up to `kTeams` teams, each between a `claim` and a `release`.
/// `kSplits` allows anything but `await_arrivals` to follow an `arrive`.
template <class Threads, Fabric kFabric = Fabric::peers, int kTeams = 1, bool kSplits = true>
class Collectives {
 public:
  /// `block` is the linear id among the launch's `blocks`, which must start in that order. The
  /// members compare that count, or a `shape_hash` that is not zero.
  template <int kMembers>
  TILEWIRE_DEVICE void claim(const Site& site, const Team<kMembers>& team, u32 block, u32 blocks,
                             u32 shape_hash = 0) {
    state(team).slot.template claim<Threads>(site, team, block, blocks);
    if (shape_hash != 0) state(team).slot.blocks = shape_hash;
    state(team).arrival = Arrival::none;
  }

  template <int kMembers>
  TILEWIRE_DEVICE void release(const Site& site, const Team<kMembers>& team) {
    complete_barrier(site, team);
    state(team).slot.template release<Threads>();
  }

  /// Releases the group's earlier accesses, and returns at once.
  template <int kMembers>
  TILEWIRE_DEVICE void arrive(const Site& site, const Team<kMembers>& team) {
    State& mine = state(team);
    if (kSplits && mine.arrival != Arrival::none) fail(site, FailureKind::second_arrive);
    Exchange<kMembers, Threads, kFabric>::begin(site, team, mine.slot, {})
        .template announce<Order::release>();
    mine.arrival = Arrival::announced;
  }

  /// Returns once every member has arrived, and acquires.
  template <int kMembers>
  TILEWIRE_DEVICE void await_arrivals(const Site& site, const Team<kMembers>& team) {
    State& mine = state(team);
    if (kSplits && mine.arrival == Arrival::none) fail(site, FailureKind::await_without_arrive);
    if (!kSplits || mine.arrival == Arrival::announced) hear_arrivals(site, team);
    mine.arrival = Arrival::none;
    Threads::sync();
  }

  template <int kMembers>
  TILEWIRE_DEVICE void barrier(const Site& site, const Team<kMembers>& team) {
    arrive(site, team);
    await_arrivals(site, team);
  }

  /// Starts a round for the caller to fill.
  template <int kMembers>
  TILEWIRE_DEVICE auto begin(const Site& site, const Team<kMembers>& team,
                             Call call = {static_cast<u64>(Collective::exchange)}) {
    complete_barrier(site, team);
    return Exchange<kMembers, Threads, kFabric>::begin(site, team, state(team).slot, call);
  }

  /// The members' rows are combined in order, so all get the same bits.
  template <Reduction kHow, u32... kExtents, int kMembers, class T>
  TILEWIRE_DEVICE void all_reduce(const Site& site, const Team<kMembers>& team, T* result,
                                  const T* row) {
    using Row = detail::Rows<T, Threads::kSize, 1, kExtents...>;
    const Call call = Row::call(Collective::all_reduce, kHow);
    Row in;
    Row out;
    in.read(row);
    if constexpr (kMembers > 2 && kMembers * Row::kVectors > kPlainPlaces) {
      reduce_in_two_shots<kHow, T>(site, team, call, out, in);
    } else {
      reduce_in_one_shot<kHow, T, false>(site, team, call, out, in);
    }
    out.write(result);
  }

  /// Takes a row for each member, and gives this member's, combined over all.
  template <Reduction kHow, u32... kExtents, int kMembers, class T>
  TILEWIRE_DEVICE void reduce_scatter(const Site& site, const Team<kMembers>& team, T* result,
                                      const T* rows) {
    detail::Rows<T, Threads::kSize, kMembers, kExtents...> in;
    detail::Rows<T, Threads::kSize, 1, kExtents...> out;
    in.read(rows);
    reduce_in_one_shot<kHow, T, true>(site, team, in.call(Collective::reduce_scatter, kHow), out,
                                      in);
    out.write(result);
  }

  template <u32... kExtents, int kMembers, class T>
  TILEWIRE_DEVICE void broadcast(const Site& site, const Team<kMembers>& team, T* result,
                                 const T* row, i32 root) {
    using Row = detail::Rows<T, Threads::kSize, 1, kExtents...>;
    if (!check_member<kMembers>(site, root)) root = 0;
    Row in;
    Row out;
    in.read(row);
    exchange_rows<false, 1>(site, team, Row::call(Collective::broadcast, {}, root), in, root,
                            [&](u32, u32 held, const auto& vector) { out.vectors[held] = vector; });
    out.write(result);
  }

  /// Gives a row from each member.
  template <u32... kExtents, int kMembers, class T>
  TILEWIRE_DEVICE void all_gather(const Site& site, const Team<kMembers>& team, T* result,
                                  const T* row) {
    collect<false, kExtents...>(site, team, Collective::all_gather, result, row);
  }

  /// Takes a row for each member, and gives a row from each.
  template <u32... kExtents, int kMembers, class T>
  TILEWIRE_DEVICE void all_to_all(const Site& site, const Team<kMembers>& team, T* result,
                                  const T* rows) {
    collect<true, kExtents...>(site, team, Collective::all_to_all, result, rows);
  }

  /// `all_gather`, or with `kScatters` `all_to_all`, for short rows among many members. The threads
  /// form `kGroups` groups with a thread for each of a row's vectors, and group g holds only the
  /// rows of members g, g + `kGroups` and so on. Every group passes the one row of an `all_gather`.
  /// A member may call this where another calls one of those two.
  template <bool kScatters, u32 kGroups, u32... kExtents, int kMembers, class T>
  TILEWIRE_DEVICE void collect_in_groups(const Site& site, const Team<kMembers>& team, T* result,
                                         const T* rows) {
    constexpr u32 kSteps = (kMembers + kGroups - 1) / kGroups;
    using Out = detail::Rows<T, Threads::kSize, kSteps, kExtents...>;
    constexpr u32 kVectors = Out::kVectors;
    static_assert(kGroups * kVectors <= Threads::kSize && kMembers * kVectors <= kPlainPlaces);
    constexpr Wire kWire = wire_of(kMembers * kVectors);
    constexpr u32 kTogether = detail::at_most(kSteps, 4);
    const u32 thread = Threads::thread();
    const u32 me = team.rank;
    const auto member = [&](u32 step) {
      return thread < kGroups * kVectors ? step * kGroups + thread / kVectors : kMembers;
    };
    detail::Rows<T, Threads::kSize, kScatters ? kSteps : 1, kExtents...> in;
    in.read(rows);

    auto round =
        begin(site, team, Out::call(kScatters ? Collective::all_to_all : Collective::all_gather));
    if constexpr (kWire != Wire::plain) round.announce();
    round.template will_fill<kScatters>(me * kVectors, kVectors);
    const Place mine(me * kVectors + thread % kVectors);
    if constexpr (kScatters) {
#pragma unroll
      for (u32 step = 0; step < kSteps; ++step) {
        if (member(step) < kMembers && member(step) != me)
          round.template send<kWire>(member(step), mine, in.vectors[step]);
      }
    } else if (thread < kVectors) {
      round.template broadcast<kWire>(mine, in.vectors[0], false);
    }
    if constexpr (kWire == Wire::plain) round.publish();

    const u32 kept = !kScatters && round.template echoes<kWire>() ? kMembers : me;
    Out out;
#pragma unroll
    for (u32 batch = 0; batch < kSteps; batch += kTogether) {
      typename Out::Vector vectors[kTogether] = {};
#pragma unroll
      for (u32 j = 0; j < kTogether && batch + j < kSteps; ++j) {
        if (member(batch + j) == me) vectors[j] = in.vectors[kScatters ? batch + j : 0];
      }
      round.template receive<kWire>(vectors, [&](u32 j) {
        const u32 sender = member(batch + j);
        return Place(thread, (batch + j) * kGroups * kVectors, sender < kMembers && sender != kept);
      });
#pragma unroll
      for (u32 j = 0; j < kTogether && batch + j < kSteps; ++j) out.vectors[batch + j] = vectors[j];
    }
    out.write(result);
  }

 private:
  enum class Arrival { none, announced, complete };

  struct State {
    Slot slot;
    Arrival arrival = Arrival::none;
  };

  TILEWIRE_DEVICE static constexpr Wire wire_of(u32 vectors) {
    return kFabric == Fabric::network ? Wire::plain : wire_for(vectors);
  }

  TILEWIRE_DEVICE State& state(const Membership& team) {
    return states_[kTeams == 1 ? 0 : team.number];
  }

  template <int kMembers>
  TILEWIRE_DEVICE void hear_arrivals(const Site& site, const Team<kMembers>& team) {
    Exchange<kMembers, Threads, kFabric>(site, team, state(team).slot, {})
        .template finish<Order::acquire>();
  }

  /// No round may start before the last is over.
  template <int kMembers>
  TILEWIRE_DEVICE void complete_barrier(const Site& site, const Team<kMembers>& team) {
    if constexpr (kSplits) {
      if (state(team).arrival != Arrival::announced) return;
      hear_arrivals(site, team);
      state(team).arrival = Arrival::complete;
    }
  }

  /// The `kSenders` members from `first_sender` on each send every member a row: the one row of
  /// `in`, or with `kScatters` that member's own. Calls `take(sender, held, vector)` for each
  /// vector of this thread's, one sender after another. It takes as many rounds as the inboxes
  /// demand.
  template <bool kScatters, u32 kSenders, int kMembers, class In, class Take>
  TILEWIRE_DEVICE void exchange_rows(const Site& site, const Team<kMembers>& team, Call call,
                                     const In& in, i32 first_sender, Take take) {
    constexpr Wire kWire = wire_of(kMembers * In::kVectors);
    constexpr u32 kPart =
        detail::at_most(In::kVectors, 1U << detail::log2_floor(kPlainPlaces / kSenders));
    constexpr u32 kEach = detail::at_least_one(kPart / Threads::kSize);
    constexpr u32 kItems = kEach * kSenders;
    // Polling many lines at once takes many registers, of which a large group or tile leaves few.
    constexpr u32 kMostLines = Threads::kSize > 256 || In::kCount > 16 ? 8 : 16;
    constexpr u32 kTogether =
        detail::at_most(kItems, kMostLines / (kWire == Wire::flagged ? 2 : 1));
    constexpr bool kUnrolls = In::kUnrolls && In::kHeld * kSenders <= 256;
    const u32 me = team.rank - first_sender;

    detail::each_part<Threads, In::kVectors, kPart, kUnrolls>([&](u32 held, i32 first) {
      auto round = begin(site, team, call);
      if constexpr (kWire != Wire::plain) round.announce();
      round.template will_fill<kScatters>(me * kPart, me < kSenders ? kPart : 0);
      if (first >= 0 && me < kSenders) {
#pragma unroll(kUnrolls ? kEach : 1)
        for (u32 i = 0; i < kEach; ++i) {
          const Place place(me * kPart + first, i * Threads::kSize);
          if constexpr (kScatters) {
#pragma unroll(kUnrolls ? kMembers : 1)
            for (u32 member = 0; member < kMembers; ++member) {
              if (member == me) continue;
              round.template send<kWire>(member, place, in.vectors[member * In::kHeld + held + i]);
            }
          } else {
            round.template broadcast<kWire>(place, in.vectors[held + i], false);
          }
        }
      }
      if constexpr (kWire == Wire::plain) round.publish();

      // A member's own row stays in its registers, unless the switch sends it back anyway.
      const u32 kept = !kScatters && round.template echoes<kWire>() ? kSenders : me;
#pragma unroll(kUnrolls ? (kItems + kTogether - 1) / kTogether : 1)
      for (u32 batch = 0; batch < kItems; batch += kTogether) {
        const u32 count = detail::at_most(kTogether, kItems - batch);
        const auto sender = [&](u32 j) { return (batch + j) % kSenders; };
        const auto step = [&](u32 j) { return (batch + j) / kSenders; };
        typename In::Vector vectors[kTogether] = {};
#pragma unroll
        for (u32 j = 0; j < kTogether; ++j) {
          if (j < count)
            vectors[j] = in.vectors[(kScatters ? sender(j) * In::kHeld : 0) + held + step(j)];
        }
        round.template receive<kWire>(vectors, [&](u32 j) {
          return Place(first, sender(j) * kPart + step(j) * Threads::kSize,
                       first >= 0 && j < count && sender(j) != kept);
        });
#pragma unroll
        for (u32 j = 0; j < kTogether; ++j) {
          if (first >= 0 && j < count) take(sender(j), held + step(j), vectors[j]);
        }
      }
    });
  }

  template <bool kScatters, u32... kExtents, int kMembers, class T>
  TILEWIRE_DEVICE void collect(const Site& site, const Team<kMembers>& team, Collective collective,
                               T* result, const T* rows) {
    using Out = detail::Rows<T, Threads::kSize, kMembers, kExtents...>;
    detail::Rows<T, Threads::kSize, kScatters ? kMembers : 1, kExtents...> in;
    Out out;
    in.read(rows);
    exchange_rows<kScatters, kMembers>(site, team, Out::call(collective), in, 0,
                                       [&](u32 sender, u32 held, const auto& vector) {
                                         out.vectors[sender * Out::kHeld + held] = vector;
                                       });
    out.write(result);
  }

  template <Reduction kHow, class T, bool kScatters, int kMembers, class Out, class In>
  TILEWIRE_DEVICE void reduce_in_one_shot(const Site& site, const Team<kMembers>& team, Call call,
                                          Out& out, const In& in) {
    Total<kHow, T, Out::kBytes> total;
    exchange_rows<kScatters, kMembers>(site, team, call, in, 0,
                                       [&](u32 sender, u32 held, const auto& vector) {
                                         total.take(sender == 0, vector);
                                         if (sender == kMembers - 1)
                                           out.vectors[held] = total.bits();
                                       });
  }

  /// Each member combines a share of the row and then broadcasts that, so that it moves the row
  /// twice where one shot would move it once for each member.
  template <Reduction kHow, class T, int kMembers, class Row>
  TILEWIRE_DEVICE void reduce_in_two_shots(const Site& site, const Team<kMembers>& team, Call call,
                                           Row& out, const Row& in) {
    constexpr u32 kPart = detail::at_most(Row::kVectors, kPlainPlaces);
    constexpr u32 kEach = detail::at_least_one(kPart / Threads::kSize);
    constexpr u32 kShare = (kPart + kMembers - 1) / kMembers;
    constexpr u32 kSteps = (kShare + Threads::kSize - 1) / Threads::kSize;
    const u32 mine = team.rank * kShare;
    const auto in_share = [&](u32 start, u32 step) {
      const u32 number = Threads::thread() + step * Threads::kSize;
      return Place(start + Threads::thread(), step * Threads::kSize,
                   number < kShare && mine + number < kPart);
    };

    detail::each_part<Threads, Row::kVectors, kPart, Row::kUnrolls>([&](u32 held, i32 first) {
      auto scatter = begin(site, team, call);
      scatter.template will_fill<true>(mine, kShare);
#pragma unroll(Row::kUnrolls ? kEach : 1)
      for (u32 i = 0; i < kEach; ++i) {
        const u32 number = first + i * Threads::kSize;
        if (first < 0) continue;
        scatter.template send<Wire::plain>(number / kShare, mine + number % kShare,
                                           in.vectors[held + i]);
      }
      scatter.publish();
      Bits<16> totals[kSteps];
#pragma unroll(kSteps <= 16 ? kSteps : 1)
      for (u32 step = 0; step < kSteps; ++step) {
        totals[step] = scatter.template receive_and_reduce<kHow, T, 16, Wire::plain>(
            in_share(0, step), kShare);
      }

      auto gather = begin(site, team, call);
      gather.template will_fill<false>(mine, kShare);
#pragma unroll(kSteps <= 16 ? kSteps : 1)
      for (u32 step = 0; step < kSteps; ++step) {
        const Place place = in_share(mine, step);
        if (place.is_wanted) gather.template broadcast<Wire::plain>(place, totals[step]);
      }
      gather.publish();
#pragma unroll(Row::kUnrolls ? kEach : 1)
      for (u32 i = 0; i < kEach; ++i) {
        if (first < 0) continue;
        out.vectors[held + i] =
            gather.template receive<16, Wire::plain>(Place(first, i * Threads::kSize));
      }
    });
  }

  State states_[kTeams];
};

}  // namespace tilewire::device
