#pragma once

#include <bit>
#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <vector>

#include "sync/rendezvous.h"

namespace tilewire::comm {

/// Bit p stands for PE p of the world.
using PeSet = unsigned __int128;
static_assert(sync::kMaxPes <= 8 * sizeof(PeSet));

constexpr PeSet only(int pe) { return PeSet{1} << pe; }

constexpr int size_of(PeSet pes) {
  return std::popcount(static_cast<std::uint64_t>(pes)) +
         std::popcount(static_cast<std::uint64_t>(pes >> 64));
}

/// What one launch does with one channel: an allocation of flags, or a team's collectives.
struct ChannelUse {
  std::int64_t channel = 0;  // negative for collectives
  /// On whose copy it may signal.
  PeSet targets = 0;
  bool waits = false;
  /// The largest value that it is known to await.
  std::int64_t count = 0;
  /// Who can signal on it.
  PeSet members = 0;
};

/// No channel appears twice.
using ChannelUses = std::span<const ChannelUse>;

/// Tells which of the launches that wait can end without one that no PE has made yet.
///
/// It knows who signals whom, and not what the flags hold, so its answer is a forecast. It falls
/// back on a plain schedule: in each round, all held launches go together. A launch is *deferred*
/// if that schedule would have submitted it by now. The oldest go first, and only launches that can
/// end overtake them. If a deferred launch is submitted although what it seemed to lack never came,
/// its kernel is taken to end from then on. So a kernel is misjudged at most once.
class Dependencies {
 public:
  struct Choice {
    PeSet pes = 0;
    /// Whether each has its partners and its signals. If not, they are merely the best guess.
    bool can_end = false;
    bool lacks_partners = false;
  };

  explicit Dependencies(int n_pes) : next_(n_pes), inboxes_(n_pes), awaited_(n_pes), lag_(n_pes) {}

  /// Says what the next launch of `pe` does. `uses` must last until that has been submitted.
  void propose(int pe, std::uint32_t kernel, ChannelUses uses) { next_[pe] = {kernel, uses}; }

  /// Those of `held` whose proposed launches are best submitted now; at least one.
  [[nodiscard]] Choice choose(PeSet held) const;
  /// Those of `held` that are deferred and have what they lacked; perhaps none.
  [[nodiscard]] Choice choose_deferred(PeSet held) const;

  /// Says that the chosen launches have been submitted, and that the rest of `held` have not.
  void note_submitted(Choice choice, PeSet held);
  /// Says that all PEs are ready for a round, but none of `held` goes.
  void defer(PeSet held);
  [[nodiscard]] PeSet deferred(PeSet held) const;

  /// Whether the launch of `pe` exchanges with a PE that is not at that exchange.
  [[nodiscard]] bool lacks_partner(int pe, PeSet held) const { return !has_partners(pe, held); }

  /// Those for whose future launches a kernel that has been submitted may be waiting.
  [[nodiscard]] PeSet awaited() const;
  /// Says that all the kernels of `pe` have ended.
  void note_drained(int pe) {
    awaited_[pe] = 0;
    note_caught_up(pe);
  }

  /// Says that `pe` waits for others, which makes up for the rounds that it has lost.
  void note_caught_up(int pe) { lag_[pe] = 0; }

  /// Drops what it knows of the signals to `pe` on `channel`.
  void forget(int pe, std::int64_t channel) { inboxes_[pe].erase(channel); }

 private:
  struct Launch {
    std::uint32_t kernel = 0;
    ChannelUses uses;
  };

  /// Counts the launches that have signalled a PE on a channel.
  struct Inbox {
    std::vector<std::int64_t> unread;  // by sender: those for which no launch has waited yet
    std::int64_t total = 0;
  };

  void count_signals(PeSet pes);
  [[nodiscard]] PeSet furthest_behind(PeSet among) const;
  [[nodiscard]] PeSet oldest_that_can_end(PeSet held) const;

  /// These three take `with` to be submitted together with `pe`.
  [[nodiscard]] bool has_partners(int pe, PeSet with) const;
  [[nodiscard]] bool is_signalled(int pe, PeSet with) const;
  [[nodiscard]] bool has_its_counts(int pe, PeSet with) const;

  /// Whether each of its waits is part of an exchange, or has a count.
  [[nodiscard]] bool has_known_needs(int pe) const;
  [[nodiscard]] PeSet senders_to(int pe, std::int64_t channel, PeSet among) const;
  [[nodiscard]] const Inbox& inbox_of(int pe, std::int64_t channel) const;
  [[nodiscard]] PeSet with_senders(PeSet chosen, PeSet held) const;
  [[nodiscard]] ChannelUse use_of(int pe, std::int64_t channel) const;

  std::vector<Launch> next_;                            // by PE
  std::vector<std::map<std::int64_t, Inbox>> inboxes_;  // by PE and channel
  std::vector<PeSet> awaited_;                          // by PE
  /// By PE: how many rounds it is behind the plain schedule.
  std::vector<int> lag_;
  std::set<std::uint32_t> misjudged_;  // kernels
};

}  // namespace tilewire::comm
