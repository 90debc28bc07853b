#include "comm/dependencies.h"

#include <algorithm>
#include <bit>
#include <functional>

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
    // One that counts several signals may have only the first, so the others go ahead of it.
    const PeSet counted = largest_subset(
        pes, [&](int pe, PeSet with) { return can_end(pe, with) && has_its_counts(pe, with); });
    return {with_senders(counted != 0 ? counted : pes, held), Reason::signalled};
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
        Inbox& inbox = inboxes_[receiver][contact.channel];
        inbox.unread.resize(next_.size());
        ++inbox.unread[sender];
        ++inbox.total;
      });
    }
  });
  // A wait reads one signal of each sender: for some an earlier one, in place of that sent now.
  for_each_pe(pes, [&](int receiver) {
    for (const Contact& contact : next_[receiver]) {
      const auto found = inboxes_[receiver].find(contact.channel);
      if (!contact.waits || found == inboxes_[receiver].end()) continue;
      const PeSet sending_now = senders_to(receiver, contact.channel, pes);
      std::vector<std::int64_t>& unread = found->second.unread;
      for (int sender = 0; sender < std::ssize(unread); ++sender) {
        if (unread[sender] > 0 && (sending_now & only(sender)) == 0) --unread[sender];
      }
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
    return !contact.waits || senders_to(pe, contact.channel, with) != 0 ||
           std::ranges::any_of(inbox_of(pe, contact.channel).unread, std::identity());
  });
}

/// Takes each launch to add 1.
bool Dependencies::has_its_counts(int pe, PeSet with) const {
  return std::ranges::all_of(next_[pe], [&](const Contact& contact) {
    const int sent_now = std::popcount(senders_to(pe, contact.channel, with));
    return inbox_of(pe, contact.channel).total + sent_now >= contact.count;
  });
}

PeSet Dependencies::senders_to(int pe, std::int64_t channel, PeSet among) const {
  return those_of(among,
                  [&](int other) { return (contact_of(other, channel).targets & only(pe)) != 0; });
}

const Dependencies::Inbox& Dependencies::inbox_of(int pe, std::int64_t channel) const {
  static const Inbox kEmpty;
  const auto found = inboxes_[pe].find(channel);
  return found != inboxes_[pe].end() ? found->second : kEmpty;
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
