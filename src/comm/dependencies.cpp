#include "comm/dependencies.h"

#include <algorithm>
#include <bit>

namespace tilewire::comm {
namespace {

template <class Visit>
void for_each_pe(PeSet pes, Visit visit) {
  for (; pes != 0; pes &= pes - 1) visit(std::countr_zero(pes));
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

}  // namespace

Dependencies::Choice Dependencies::choose(PeSet held) const {
  const auto can_end = [this](int pe, PeSet with) {
    return has_partners(pe, with) && is_signalled(pe, with);
  };
  const PeSet two_way = those_of(held, [this](int pe) { return !waits_one_way(pe); });
  if (const PeSet pes = largest_subset(two_way, can_end)) return {pes, Reason::exchange};
  if (const PeSet pes = largest_subset(held, can_end)) {
    return {with_senders(pes, held), Reason::signalled};
  }
  // A launch that lacks a partner will wait for certain, so it goes last.
  const PeSet pes =
      largest_subset(held, [this](int pe, PeSet with) { return has_partners(pe, with); });
  return {pes != 0 ? with_senders(pes, held) : held, Reason::unknown};
}

void Dependencies::note_submitted(PeSet pes) {
  for_each_pe(pes, [&](int sender) {
    for (const Contact& contact : next_[sender]) {
      for_each_pe(contact.targets, [&](int receiver) {
        if ((pes & only(receiver)) != 0 && contact_of(receiver, contact.channel).waits) return;
        ++unread_[receiver].try_emplace(contact.channel, next_.size()).first->second[sender];
      });
    }
  });
  // A wait reads one signal of each sender: for some an earlier one, in place of that sent now.
  for_each_pe(pes, [&](int receiver) {
    for (const Contact& contact : next_[receiver]) {
      const auto found = unread_[receiver].find(contact.channel);
      if (!contact.waits || found == unread_[receiver].end()) continue;
      std::vector<std::int64_t>& counts = found->second;
      for (int sender = 0; sender < std::ssize(counts); ++sender) {
        const bool sends_now = (pes & only(sender)) != 0 &&
                               (contact_of(sender, contact.channel).targets & only(receiver)) != 0;
        if (counts[sender] > 0 && !sends_now) --counts[sender];
      }
      if (std::ranges::max(counts) == 0) unread_[receiver].erase(found);
    }
  });
}

/// A launch that signals and awaits one channel is taken to run with those whom it signals.
bool Dependencies::has_partners(int pe, PeSet with) const {
  return std::ranges::all_of(next_[pe], [&](const Contact& contact) {
    const auto waits_too = [&](int other) { return contact_of(other, contact.channel).waits; };
    return !contact.waits || those_of(contact.targets & with, waits_too) == contact.targets;
  });
}

bool Dependencies::is_signalled(int pe, PeSet with) const {
  return std::ranges::all_of(next_[pe], [&](const Contact& contact) {
    return !contact.waits || (contact.targets & only(pe)) != 0 ||
           unread_[pe].contains(contact.channel) || is_signalled_on(contact.channel, pe, with);
  });
}

bool Dependencies::is_signalled_on(std::int64_t channel, int pe, PeSet with) const {
  const auto signals = [&](int other) {
    return (contact_of(other, channel).targets & only(pe)) != 0;
  };
  return those_of(with, signals) != 0;
}

bool Dependencies::waits_one_way(int pe) const {
  const auto exchanges = [&](const Contact& contact) {
    return contact.waits && (contact.targets & ~only(pe)) != 0;
  };
  return std::ranges::any_of(next_[pe], &Contact::waits) &&
         std::ranges::none_of(next_[pe], exchanges);
}

/// One signal may not be all that a launch waits for.
PeSet Dependencies::with_senders(PeSet chosen, PeSet held) const {
  const auto is_needed = [&](int sender) {
    return std::ranges::any_of(next_[sender], [&](const Contact& contact) {
      const auto waits = [&](int pe) { return contact_of(pe, contact.channel).waits; };
      return those_of(contact.targets & chosen, waits) != 0;
    });
  };
  while (const PeSet more = those_of(held & ~chosen, is_needed)) chosen |= more;
  return chosen;
}

Contact Dependencies::contact_of(int pe, std::int64_t channel) const {
  const auto found = std::ranges::find(next_[pe], channel, &Contact::channel);
  return found != next_[pe].end() ? *found : Contact{channel};
}

}  // namespace tilewire::comm
