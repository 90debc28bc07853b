#include "comm/gpu/dependencies.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace tilewire::comm {
namespace {

template <class Visit>
void for_each_pe(PeSet pes, Visit visit) {
  for (; pes != 0; pes &= pes - 1) visit(size_of(~pes & (pes - 1)));  // the lowest
}

template <class Test>
PeSet those_of(PeSet pes, Test test) {
  PeSet passed = 0;
  for_each_pe(pes, [&](int pe) { passed |= test(pe) ? only(pe) : 0; });
  return passed;
}

/// The largest subset of `pes` in which `test(pe, subset)` holds for each.
template <class Test>
PeSet largest_subset(PeSet pes, Test test) {
  while (true) {
    const PeSet kept = those_of(pes, [&](int pe) { return test(pe, pes); });
    if (kept == pes) return pes;
    pes = kept;
  }
}

bool signals_others(const ChannelUse& use, int pe) { return (use.targets & ~only(pe)) != 0; }

}  // namespace

Dependencies::Choice Dependencies::choose(PeSet held) const {
  if (const PeSet pes = oldest_that_can_end(held)) return {pes, true};
  const PeSet oldest = furthest_behind(held);
  // A launch may add more than 1 to a flag, and the host may have set one. But a launch that lacks
  // a partner is all but sure to wait, so it goes last.
  const PeSet partnered =
      largest_subset(oldest, [this](int pe, PeSet with) { return has_partners(pe, with); });
  if (partnered == 0) return {.pes = oldest, .lacks_partners = true};
  const PeSet signalled = largest_subset(partnered, [this](int pe, PeSet with) {
    return has_partners(pe, with) && is_signalled(pe, with);
  });
  return {with_senders(signalled != 0 ? signalled : partnered, oldest)};
}

Dependencies::Choice Dependencies::choose_deferred(PeSet held) const {
  return {oldest_that_can_end(deferred(held)), true};
}

PeSet Dependencies::deferred(PeSet held) const {
  return those_of(held, [this](int pe) { return lag_[pe] > 0; });
}

void Dependencies::defer(PeSet held) {
  if (deferred(held) != held) for_each_pe(held, [this](int pe) { ++lag_[pe]; });
}

PeSet Dependencies::furthest_behind(PeSet among) const {
  int most = 0;
  for_each_pe(among, [&](int pe) { most = std::max(most, lag_[pe]); });
  return those_of(among, [&](int pe) { return lag_[pe] == most; });
}

PeSet Dependencies::oldest_that_can_end(PeSet held) const {
  const PeSet oldest = furthest_behind(held);
  const auto can_end = [&](int pe, PeSet with) {
    const bool is_served =
        has_partners(pe, with) && is_signalled(pe, with) && has_its_counts(pe, with);
    if ((oldest & only(pe)) != 0) return is_served || misjudged_.contains(next_[pe].kernel);
    // If one that overtakes did wait, it would block the loads of the PEs that are behind.
    return is_served && has_known_needs(pe) && (with_senders(only(pe), held) & ~with) == 0;
  };
  for (PeSet among = 0; among != held;) {
    among |= furthest_behind(held & ~among);
    if (const PeSet pes = largest_subset(among, can_end)) return with_senders(pes, among);
  }
  return 0;
}

void Dependencies::note_submitted(Choice choice, PeSet held) {
  for_each_pe(choice.pes, [&](int pe) {
    if (!choice.can_end && lag_[pe] > 0) misjudged_.insert(next_[pe].kernel);
    for (const ChannelUse& use : next_[pe].uses) {
      const bool is_whole_collective = use.channel < 0 && has_partners(pe, choice.pes);
      if (use.waits && !is_whole_collective) awaited_[pe] |= use.members;
    }
  });
  const PeSet were_held = choice.pes & held;
  if (deferred(were_held) != were_held) defer(held);
  for_each_pe(were_held, [&](int pe) { --lag_[pe]; });
  count_signals(choice.pes);
}

PeSet Dependencies::awaited() const {
  return std::reduce(awaited_.begin(), awaited_.end(), PeSet{0}, std::bit_or());
}

void Dependencies::count_signals(PeSet pes) {
  for_each_pe(pes, [&](int sender) {
    for (const ChannelUse& use : next_[sender].uses) {
      for_each_pe(use.targets, [&](int receiver) {
        Inbox& inbox = inboxes_[receiver][use.channel];
        inbox.unread.resize(next_.size());
        ++inbox.total;
        if ((pes & only(receiver)) != 0 && use_of(receiver, use.channel).waits) return;
        ++inbox.unread[sender];
      });
    }
  });
  // A wait reads one signal of each sender: for some an earlier one, in place of that sent now.
  for_each_pe(pes, [&](int receiver) {
    for (const ChannelUse& use : next_[receiver].uses) {
      const auto found = inboxes_[receiver].find(use.channel);
      if (!use.waits || found == inboxes_[receiver].end()) continue;
      const PeSet sending_now = senders_to(receiver, use.channel, pes);
      std::vector<std::int64_t>& unread = found->second.unread;
      for (int sender = 0; sender < std::ssize(unread); ++sender) {
        if (unread[sender] > 0 && (sending_now & only(sender)) == 0) --unread[sender];
      }
    }
  });
}

/// A launch that signals and awaits one channel is taken to run with those whom it signals.
bool Dependencies::has_partners(int pe, PeSet with) const {
  return std::ranges::all_of(next_[pe].uses, [&](const ChannelUse& use) {
    const auto waits_too = [&](int other) { return use_of(other, use.channel).waits; };
    return !use.waits || those_of(use.targets & with, waits_too) == use.targets;
  });
}

bool Dependencies::is_signalled(int pe, PeSet with) const {
  return std::ranges::all_of(next_[pe].uses, [&](const ChannelUse& use) {
    return !use.waits || senders_to(pe, use.channel, with) != 0 ||
           std::ranges::any_of(inbox_of(pe, use.channel).unread, std::identity());
  });
}

/// Takes each launch to add 1, but for an exchange, whose partners are taken to send enough.
bool Dependencies::has_its_counts(int pe, PeSet with) const {
  return std::ranges::all_of(next_[pe].uses, [&](const ChannelUse& use) {
    if (signals_others(use, pe)) return true;
    const int sent_now = size_of(senders_to(pe, use.channel, with));
    return inbox_of(pe, use.channel).total + sent_now >= use.count;
  });
}

bool Dependencies::has_known_needs(int pe) const {
  return std::ranges::all_of(next_[pe].uses, [&](const ChannelUse& use) {
    return !use.waits || use.count > 0 || signals_others(use, pe);
  });
}

PeSet Dependencies::senders_to(int pe, std::int64_t channel, PeSet among) const {
  return those_of(among,
                  [&](int other) { return (use_of(other, channel).targets & only(pe)) != 0; });
}

const Dependencies::Inbox& Dependencies::inbox_of(int pe, std::int64_t channel) const {
  static const Inbox kEmpty;
  const auto found = inboxes_[pe].find(channel);
  return found != inboxes_[pe].end() ? found->second : kEmpty;
}

/// One signal may not be all that a launch waits for. But an exchange is taken to need only its
/// partners, since another sender may be waiting for the next exchange.
PeSet Dependencies::with_senders(PeSet chosen, PeSet held) const {
  const auto is_needed = [&](int sender) {
    return std::ranges::any_of(next_[sender].uses, [&](const ChannelUse& use) {
      const auto waits_one_way = [&](int pe) {
        const ChannelUse theirs = use_of(pe, use.channel);
        return theirs.waits && !signals_others(theirs, pe);
      };
      return those_of(use.targets & chosen, waits_one_way) != 0;
    });
  };
  while (const PeSet more = those_of(held & ~chosen, is_needed)) chosen |= more;
  return chosen;
}

ChannelUse Dependencies::use_of(int pe, std::int64_t channel) const {
  const auto found = std::ranges::find(next_[pe].uses, channel, &ChannelUse::channel);
  return found != next_[pe].uses.end() ? *found : ChannelUse{channel};
}

}  // namespace tilewire::comm
