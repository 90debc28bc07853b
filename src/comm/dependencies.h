#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

namespace tilewire::comm {

/// Bit p stands for PE p of the world.
using PeSet = std::uint64_t;

constexpr PeSet only(int pe) { return PeSet{1} << pe; }

/// What one launch does with one channel: an allocation of flags, or a team's collectives.
struct Contact {
  std::int64_t channel = 0;
  /// On whose copy it may signal.
  PeSet targets = 0;
  bool waits = false;
  /// The largest value that it is known to await.
  std::int64_t count = 0;
};

/// No channel appears twice.
using Contacts = std::span<const Contact>;

/// Tells which of the launches that wait can end without one that no PE has made yet.
///
/// It knows who signals whom, and not what the flags hold. So its answer is a forecast, and may
/// decide only the order of launches.
class Dependencies {
 public:
  /// Why the chosen launches should end, from the best reason to none.
  enum class Reason {
    exchange,   // they signal and await each other, as the members of a collective do
    signalled,  // on each channel that one awaits a signal has been sent, or one of them sends it
    unknown,
  };

  struct Choice {
    PeSet pes;
    Reason reason;
  };

  explicit Dependencies(int n_pes) : next_(n_pes), inboxes_(n_pes) {}

  /// Says what the next launch of `pe` does. `contacts` must last until that has been submitted.
  void propose(int pe, Contacts contacts) { next_[pe] = contacts; }

  /// Those of `held` whose proposed launches are best submitted now; at least one.
  [[nodiscard]] Choice choose(PeSet held) const;

  /// Says that the proposed launches of `pes` have been submitted.
  void note_submitted(PeSet pes);

  /// Drops what it knows of the signals to `pe` on `channel`.
  void forget(int pe, std::int64_t channel) { inboxes_[pe].erase(channel); }

 private:
  /// Counts the launches that have signalled a PE on a channel ahead of its own launch.
  struct Inbox {
    std::vector<std::int64_t> unread;  // by sender: those for which no launch has waited yet
    std::int64_t total = 0;
  };

  /// These three take `with` to be submitted together with `pe`.
  [[nodiscard]] bool has_partners(int pe, PeSet with) const;
  [[nodiscard]] bool is_signalled(int pe, PeSet with) const;
  [[nodiscard]] bool has_its_counts(int pe, PeSet with) const;

  [[nodiscard]] PeSet senders_to(int pe, std::int64_t channel, PeSet among) const;
  [[nodiscard]] const Inbox& inbox_of(int pe, std::int64_t channel) const;
  [[nodiscard]] bool waits_one_way(int pe) const;
  [[nodiscard]] PeSet with_senders(PeSet chosen, PeSet held) const;
  [[nodiscard]] Contact contact_of(int pe, std::int64_t channel) const;

  std::vector<Contacts> next_;                          // by PE
  std::vector<std::map<std::int64_t, Inbox>> inboxes_;  // by PE and channel
};

}  // namespace tilewire::comm
