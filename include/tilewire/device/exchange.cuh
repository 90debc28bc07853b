#pragma once

#include "tilewire/device/comm/symmetric.cuh"
#include "tilewire/device/ptx/multimem.cuh"
#include "tilewire/device/reduction.cuh"

/// The low-latency all-to-all, between the blocks of one id on the members of a team.
namespace tilewire::device {

/// How a vector of up to 16 bytes tells its receiver that it has arrived.
enum class Wire {
  /// Every 32 bits travel in one atomic word with the round's number. Half the bytes are flags.
  flagged,
  /// A 64-bit word has arrived when it is not zero, and the receiver swaps the zero back. Words
  /// travel masked. One whose high half is then zero travels as 1, and its low half flagged.
  lamport,
  /// It does not: `publish` releases all of a round's vectors at once.
  plain,
};

/// Any pattern is right. This one is unlikely in data, so the Lamport wire's detour is rare.
enum : u64 { kLamportMask = 0x7ff5'7fa3'ffc9'7f9b };

/// The number of a place in an inbox, as a sum. With its constant part kept apart, the accesses to
/// a thread's places share one address register.
struct Place {
  TILEWIRE_DEVICE Place(u32 number, u32 constant = 0, bool is_wanted = true)
      : number(number), constant(constant), is_wanted(is_wanted) {}

  u32 number;
  u32 constant;
  bool is_wanted;  // otherwise `receive` leaves it out
};

/// A block's hold on a slot of a team's scratch.
struct Slot {
  /// The rounds count from 1 to 2^32 - 1, and then from 2, which keeps them alternately odd and
  /// even.
  enum : u32 { kLastEvenRound = 0xfffffffe, kRoundAfterWrap = 2 };

  /// Every thread calls this. It waits for the earlier blocks of the launch that share the slot.
  template <class Threads, int kMembers>
  TILEWIRE_DEVICE void claim(const Site& site, const Team<kMembers>& team, u32 block,
                             u32 block_count) {
    const u32 ticket = block < team.slots ? 0 : block / team.slots;
    start = team.scratch + (block - ticket * team.slots) * slot_bytes(kMembers);
    next_ticket = block_count - block > team.slots ? ticket + 1 : 0;
    blocks = block_count;
    if (ticket != 0) {
      await_ticket<Threads>(site, ticket, block, team.slots);
      Threads::sync();
    }
    // Nothing needs this before the first round, so it overlaps the block's own loads.
    round = static_cast<u32>(load_ordered<8, Order::relaxed, Scope::device>(start));
  }

  /// The slot's last block leaves it ready for the next launch, which needs no fence to see that.
  template <class Threads>
  TILEWIRE_DEVICE void release() {
    Threads::sync();
    if (Threads::thread() == 0 && start != nullptr) {
      if (next_ticket != 0) fence<Scope::device>();
      store_ordered<8, Order::relaxed, Scope::device>(start, u64{next_ticket} << 32 | round);
    }
    start = nullptr;
  }

  char* start = nullptr;
  u32 round = 0;
  u32 next_ticket = 0;
  u32 blocks = 0;

 private:
  template <class Threads>
  TILEWIRE_DEVICE void await_ticket(const Site& site, u32 ticket, u32 block, u32 slots) const {
    u32 holder = ticket;
    Patience patience;
    Threads::spin(Threads::thread() == 0, [&] {
      const u64 header = load_ordered<8, Order::acquire, Scope::device>(start);
      if (header >> 32 != holder) patience = {};
      holder = static_cast<u32>(header >> 32);
      // If the holder is stuck, its own timeout says more, and should come first.
      return holder == ticket || patience.is_over(site.world, 2);
    });
    if (holder != ticket)
      fail(site, FailureKind::slot_timeout, -1, block - (ticket - holder) * slots);
  }
};

/// One round, in which vectors go to numbered places in the members' inboxes. Each place has one
/// sender, and every vector that is sent must be received once.
///
/// Whatever else it sends, every member tells every other its `Call`, and hears theirs before the
/// round is over. Nobody can start round r + 2 before all have spoken in r + 1, and so have
/// finished reading r: two inboxes are enough. A call that differs fails at once.
template <int kMembers, class Threads, Fabric kFabric = Fabric::peers>
class Exchange {
 public:
  static_assert(kMembers <= kMostMembers);

  /// The slot's current round.
  TILEWIRE_DEVICE Exchange(const Site& site, const Team<kMembers>& team, const Slot& slot,
                           Call call)
      : site_(site),
        team_(team),
        round_(slot.round),
        inbox_(inbox_of(slot, round_)),
        call_{call.what | u64{slot.blocks} << Call::kBlocksBit, call.shape},
        unheard_(Threads::thread()) {}

  /// Starts the next round. `announce` or `publish` must follow.
  TILEWIRE_DEVICE static Exchange begin(const Site& site, const Team<kMembers>& team, Slot& slot,
                                        Call call = {static_cast<u64>(Collective::exchange)}) {
    // A block that has failed stays silent, or it might overwrite a call that others have yet to
    // see.
    const bool speaks = Threads::thread() < kMembers && !failed();
    Threads::sync();
    if (++slot.round - Slot::kLastEvenRound <= 2) wrap(slot);
    Exchange round(site, team, slot, call);
    round.speaks_ = speaks;
    return round;
  }

  /// Says which places this member is about to send to: in each inbox the same vectors, or with
  /// `kScatters` its own. Only a network needs to know.
  template <bool kScatters>
  TILEWIRE_DEVICE void will_fill(u32 /*first*/, u32 /*count*/) {}

  /// Tells every member the call. With `Order::release`, whoever acquires that sees all that the
  /// group did before `begin`.
  template <Order kOrder = Order::relaxed>
  TILEWIRE_DEVICE void announce() const {
    if (!speaks_) return;
    Line* line = call_line(team_.rank);
    if (multicasts()) {
      if (Threads::thread() == 0) store_to_all<kOrder>(line, stamped_call());
      return;
    }
    for (u32 member = Threads::thread(); member < kMembers; member += Threads::kSize)
      store_line<kOrder, scope_of(kFabric)>(displaced(line, team_.scratch_copies.offsets[member]),
                                            stamped_call());
  }

  /// Hears whichever members are still to be heard. Every thread ends a round with this.
  template <Order kOrder = Order::relaxed>
  TILEWIRE_DEVICE void finish() {
    if constexpr (kOrder == Order::acquire && kMembers <= Threads::kSize) {
      if (acquires_calls_soon()) return;
    }
    poll<kOrder>([] {}, [] { return true; }, unheard_ < kMembers);
  }

  /// In place of `announce` and `finish`, between sending and receiving on the plain wire.
  TILEWIRE_DEVICE void publish() {
    Threads::sync();
    if (multicasts() && Threads::thread() == 0) fence_aliases();
    announce<Order::release>();
    finish<Order::acquire>();
    Threads::sync();
  }

  template <Wire kWire = Wire::flagged, int kBytes>
  TILEWIRE_DEVICE void send(i32 member, Place place, const Bits<kBytes>& vector) const {
    encode<kWire>(place, vector,
                  [&](Place line, const Line& content) { write<kWire>(member, line, content); });
  }

  /// Whether `broadcast` is one multimem store, and so reaches the sender, wanted or not.
  template <Wire kWire>
  TILEWIRE_DEVICE bool echoes() const {
    return kWire != Wire::lamport && multicasts();
  }

  template <Wire kWire = Wire::flagged, int kBytes>
  TILEWIRE_DEVICE void broadcast(Place place, const Bits<kBytes>& vector,
                                 bool to_self = true) const {
    encode<kWire>(place, vector, [&](Place line, const Line& content) {
      if (echoes<kWire>()) return store_to_all<Order::relaxed>(at(line), content);
#pragma unroll(kMembers <= 8 ? kMembers : 1)
      for (i32 member = 0; member < kMembers; ++member) {
        if (to_self || member != team_.rank) write<kWire>(member, line, content);
      }
    });
  }

  /// Polls the `place_of(i)` of every `vectors[i]` together, so that their latencies overlap. One
  /// that is not wanted keeps its value. Whole warps call it, and lanes with nothing to receive
  /// each listen for a member's call meanwhile.
  template <Wire kWire = Wire::flagged, int kBytes, int kCount, class PlaceOf>
  TILEWIRE_DEVICE void receive(Bits<kBytes> (&vectors)[kCount], PlaceOf place_of) {
    if constexpr (kWire == Wire::flagged) {
      receive_flagged(vectors, place_of);
    } else if constexpr (kWire == Wire::lamport) {
      receive_lamport(vectors, place_of);
    } else {
#pragma unroll
      for (u32 i = 0; i < kCount; ++i) {
        const Place place = place_of(i);
        if (place.is_wanted) vectors[i] = load_global<kBytes>(at(in(kPlainArea, place)));
      }
    }
  }

  template <int kBytes, Wire kWire = Wire::flagged>
  TILEWIRE_DEVICE Bits<kBytes> receive(Place place) {
    Bits<kBytes> vector[1] = {};
    receive<kWire>(vector, [&](u32) { return place; });
    return vector[0];
  }

  /// Combines the vectors at `place + member * stride`, in the members' order.
  template <Reduction kHow, class T, int kBytes, Wire kWire = Wire::flagged>
  TILEWIRE_DEVICE Bits<kBytes> receive_and_reduce(Place place, u32 stride) {
    constexpr u32 kTogether = kMembers < 8 ? kMembers : 8;
    Total<kHow, T, kBytes> total;
#pragma unroll 1
    for (u32 first = 0; first < kMembers; first += kTogether) {
      Bits<kBytes> vectors[kTogether] = {};
      receive<kWire>(vectors, [&](u32 i) {
        return Place(place.number + first * stride, place.constant + i * stride,
                     place.is_wanted && first + i < kMembers);
      });
#pragma unroll
      for (u32 i = 0; i < kTogether; ++i) {
        if (first + i < kMembers) total.take(first + i == 0, vectors[i]);
      }
    }
    return total.bits();
  }

 protected:
  // The lines at which the areas start. A flagged vector's second line is in an area of its own.
  enum : u32 {
    kFlaggedArea = 0,
    kSecondFlaggedArea = kFlaggedPlaces,
    kLamportArea = 2 * kFlaggedPlaces,
    kPlainArea = kLamportArea + kLamportPlaces,
  };

  TILEWIRE_DEVICE static Line* inbox_of(const Slot& slot, u32 round) {
    return reinterpret_cast<Line*>(slot.start + kSlotHeaderBytes) +
           round % 2 * inbox_lines(kMembers);
  }

  /// A flagged line that no round has overwritten would pass for new 2^32 rounds later. So the last
  /// two rounds before the wrap each clear the inbox that rests, before they let anyone go on to
  /// it. The round after them only needs the fence.
  TILEWIRE_DEVICE static void wrap(Slot& slot) {
    if (slot.round == 0) slot.round = Slot::kRoundAfterWrap;
    Line* resting = inbox_of(slot, slot.round + 1);
#pragma unroll 1
    for (u32 i = Threads::thread(); i < kLamportArea; i += Threads::kSize)
      store_global(resting + i, Bits<16>{});
    fence<scope_of(kFabric)>();
    Threads::sync();
  }

  /// From a place to the number of its line.
  TILEWIRE_DEVICE static Place in(u32 area, Place place) {
    return {place.number, area + place.constant};
  }

  TILEWIRE_DEVICE Line* at(Place line, i64 displacement = 0) const {
    return displaced(inbox_ + line.number, displacement) + line.constant;
  }

  TILEWIRE_DEVICE Line* call_line(u32 member) const {
    return at({member, inbox_lines(kMembers) - kMembers});
  }

  template <Wire kWire>
  TILEWIRE_DEVICE void write(i32 member, Place line, const Line& content) const {
    Line* address = at(line, team_.scratch_copies.offsets[member]);
    if constexpr (kWire == Wire::plain) {
      store_global(address, bit_cast<Bits<16>>(content));
    } else if (kWire == Wire::lamport && line.constant >= kLamportArea) {  // and not its detour
      give_line<scope_of(kFabric)>(address, content);
    } else {
      store_line<Order::relaxed, scope_of(kFabric)>(address, content);
    }
  }

  TILEWIRE_DEVICE bool multicasts() const {
    return kFabric == Fabric::switched && team_.scratch_copies.multicast_offset != kAbsent;
  }

  template <Order kOrder>
  TILEWIRE_DEVICE void store_to_all(Line* line, const Line& content) const {
    if constexpr (kFabric == Fabric::switched) {
      multimem_store<kOrder>(displaced(line, team_.scratch_copies.multicast_offset),
                             bit_cast<Bits<16>>(content));
    }
  }

  TILEWIRE_DEVICE Line flagged(u32 low, u32 high) const {
    return {{u64{round_} << 32 | low, u64{round_} << 32 | high}};
  }

  TILEWIRE_DEVICE static u32 low(u64 word) { return static_cast<u32>(word); }
  TILEWIRE_DEVICE static u32 high(u64 word) { return static_cast<u32>(word >> 32); }

  /// Zero if the line is this round's.
  TILEWIRE_DEVICE u32 staleness(const Line& line) const {
    return (high(line.words[0]) ^ round_) | (high(line.words[1]) ^ round_);
  }

  template <int kBytes>
  TILEWIRE_DEVICE Line flagged(const Bits<kBytes>& vector, u32 half) const {
    return flagged(vector.words[2 * half], vector.words[kBytes > 4 ? 2 * half + 1 : 0]);
  }

  TILEWIRE_DEVICE static Line masked(const Line& line) {
    return {{line.words[0] ^ kLamportMask, line.words[1] ^ kLamportMask}};
  }

  TILEWIRE_DEVICE static bool needs_no_detour(const Line& line) {
    return (high(line.words[0]) != 0) & (high(line.words[1]) != 0);
  }

  /// Calls `write(line, content)` for each line that stands for the vector.
  template <Wire kWire, int kBytes, class Write>
  TILEWIRE_DEVICE void encode(Place place, const Bits<kBytes>& vector, Write write) const {
    static_assert(kWire == Wire::flagged || kBytes == 16);
    if constexpr (kWire == Wire::flagged) {
      write(in(kFlaggedArea, place), flagged(vector, 0));
      if constexpr (kBytes > 8) write(in(kSecondFlaggedArea, place), flagged(vector, 1));
    } else if constexpr (kWire == Wire::lamport) {
      Line line = masked(bit_cast<Line>(vector));
      if (!needs_no_detour(line)) [[unlikely]] {
        write(in(kFlaggedArea, place), flagged(low(line.words[0]), low(line.words[1])));
        for (u64& word : line.words) word = high(word) == 0 ? 1 : word;
      }
      write(in(kLamportArea, place), line);
    } else {
      write(in(kPlainArea, place), bit_cast<Line>(vector));
    }
  }

  template <int kBytes, int kCount, class PlaceOf>
  TILEWIRE_DEVICE void receive_flagged(Bits<kBytes> (&vectors)[kCount], PlaceOf place_of) {
    constexpr u32 kLines = kBytes > 8 ? 2 : 1;
    Line lines[kCount * kLines];
#pragma unroll
    for (u32 i = 0; i < kCount * kLines; ++i) lines[i] = flagged(vectors[i / kLines], i % kLines);
    const auto look = [&] {
#pragma unroll
      for (u32 i = 0; i < kCount * kLines; ++i) {
        const Place place = place_of(i / kLines);
        if (place.is_wanted)
          lines[i] = load_relaxed(at(in(i % kLines * kSecondFlaggedArea, place)));
      }
    };
    poll<Order::relaxed>(look, [&] {
      u32 stale = 0;
#pragma unroll
      for (u32 i = 0; i < kCount * kLines; ++i) stale |= staleness(lines[i]);
      return stale == 0;
    });
#pragma unroll
    for (u32 i = 0; i < kCount * kLines; ++i) {
      u32* words = vectors[i / kLines].words + i % kLines * 2;
      words[0] = low(lines[i].words[0]);
      if constexpr (kBytes > 4) words[1] = low(lines[i].words[1]);
    }
  }

  /// Taking a word and clearing it are one atomic step, so the clearing needs no fence to precede
  /// the word of two rounds later.
  template <int kCount, class PlaceOf>
  TILEWIRE_DEVICE void receive_lamport(Bits<16> (&vectors)[kCount], PlaceOf place_of) {
    static_assert(kCount <= 32);
    Line lines[kCount];
    Line taken[kCount];
    u32 missing = 0;
#pragma unroll
    for (u32 i = 0; i < kCount; ++i) {
      const bool is_wanted = Place(place_of(i)).is_wanted;
      lines[i] = is_wanted ? Line{} : masked(bit_cast<Line>(vectors[i]));
      missing |= is_wanted ? 1U << i : 0;
    }
    const auto look = [&] {
#pragma unroll
      for (u32 i = 0; i < kCount; ++i) {
        taken[i] = take_line<scope_of(kFabric)>(at(in(kLamportArea, place_of(i))),
                                                (missing & 1U << i) != 0);
      }
    };
    poll<Order::relaxed>(look, [&] {
#pragma unroll
      for (u32 i = 0; i < kCount; ++i) {
        for (int w = 0; w < 2; ++w) lines[i].words[w] |= taken[i].words[w];
        if (needs_no_detour(lines[i])) missing &= ~(1U << i);
      }
      if (missing == 0) return true;
#pragma unroll
      for (u32 i = 0; i < kCount; ++i) {
        const bool has_come = lines[i].words[0] != 0 && lines[i].words[1] != 0;
        if ((missing & 1U << i) != 0 && has_come && end_detour(place_of(i), lines[i]))
          missing &= ~(1U << i);
      }
      return missing == 0;
    });
#pragma unroll
    for (u32 i = 0; i < kCount; ++i) vectors[i] = bit_cast<Bits<16>>(masked(lines[i]));
  }

  /// Puts the low halves in place of the ones that stand for them, if they have come.
  TILEWIRE_DEVICE bool end_detour(Place place, Line& line) const {
    const Line lows = load_relaxed(at(in(kFlaggedArea, place)));
    if (staleness(lows) != 0) return false;
    for (int w = 0; w < 2; ++w)
      line.words[w] = line.words[w] == 1 ? low(lows.words[w]) : line.words[w];
    return true;
  }

  TILEWIRE_DEVICE static Line load_relaxed(const Line* line) {
    return load_line<Order::relaxed, scope_of(kFabric)>(line);
  }

  /// Every round rewrites these lines, so the low bits of its number are flag enough.
  TILEWIRE_DEVICE Line stamped_call() const {
    const u64 stamp = u64{round_} << Call::kBits;
    return {{stamp | call_.what, stamp | call_.shape}};
  }

  TILEWIRE_DEVICE bool is_new_call(const Line& line) const {
    const Line ours = stamped_call();
    return ((line.words[0] ^ ours.words[0]) | (line.words[1] ^ ours.words[1])) >> Call::kBits == 0;
  }

  TILEWIRE_DEVICE bool is_our_call(const Line& line) const {
    const Line ours = stamped_call();
    return ((line.words[0] ^ ours.words[0]) | (line.words[1] ^ ours.words[1])) == 0;
  }

  /// For a group that has a thread for each member.
  TILEWIRE_DEVICE bool acquires_calls_soon() {
    const Line* line = call_line(unheard_);
    const bool has_heard = Threads::succeeds_soon([&] {
      return is_our_call(unheard_ < kMembers ? load_line<Order::acquire, scope_of(kFabric)>(line)
                                             : stamped_call());
    });
    if (has_heard) unheard_ = kMembers;
    return has_heard;
  }

  /// Repeats `look` until `is_complete` and this thread has heard its members. Their calls are
  /// polled along with the data, so hearing them takes no time of its own.
  template <Order kOrder, class Look, class IsComplete>
  TILEWIRE_DEVICE void poll(Look look, IsComplete is_complete, bool takes_part = true) {
    const Line ours = stamped_call();
    Patience patience;
    Threads::spin(takes_part, [&] {
      Line heard =
          unheard_ < kMembers ? load_line<kOrder, scope_of(kFabric)>(call_line(unheard_)) : ours;
      look();
      pin_line(heard);
      const bool complete = is_complete();
      const bool agrees = is_our_call(heard);
      if (agrees) {
        const bool has_more = kMembers > Threads::kSize && unheard_ + Threads::kSize < kMembers;
        unheard_ = has_more ? unheard_ + Threads::kSize : kMembers;
        if (complete && !has_more) return true;
      }
      const bool has_failed = (!agrees && is_new_call(heard)) || patience.is_over(site_.world);
      // The other lanes may be waiting for data that will never come, and this ends their wait.
      if (has_failed) report();
      return has_failed;
    });
  }

  /// Names the first member whose call differs, or else the first that is silent.
  TILEWIRE_DEVICE void report() {
    constexpr u64 kUnstamped = (u64{1} << Call::kBits) - 1;
    unheard_ = kMembers;
    if (failed()) return;
    FailureKind kind = FailureKind::collective_timeout;
    i32 culprit = team_.rank;
    Line theirs{};
#pragma unroll 1
    for (i32 member = kMembers - 1; member >= 0; --member) {
      const Line heard = load_relaxed(call_line(member));
      if (is_our_call(heard)) continue;
      if (is_new_call(heard)) {
        kind = FailureKind::collective_mismatch;
      } else if (kind == FailureKind::collective_mismatch) {
        continue;
      }
      culprit = member;
      theirs = heard;
    }
    record_failure(site_, kind, [&](Failure& failure) {
      failure.other_pe = pe_of(team_, culprit);
      failure.ours = call_;
      failure.theirs = {theirs.words[0] & kUnstamped, theirs.words[1] & kUnstamped};
    });
  }

  Site site_;
  const Team<kMembers>& team_;
  u32 round_;
  Line* inbox_;
  Call call_;
  u32 unheard_;  // the next member that this thread listens for
  bool speaks_ = false;
};

}  // namespace tilewire::device
