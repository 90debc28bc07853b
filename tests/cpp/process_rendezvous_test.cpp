#include "comm/processes/process_rendezvous.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <future>

namespace tilewire::comm {
namespace {

std::unique_ptr<ProcessRendezvous> join_as(int pe) {
  return ProcessRendezvous::join(
      {.pe = pe, .n_pes = 2, .name = "rendezvous-test-" + std::to_string(getpid())}, nullptr, {});
}

TEST(ProcessRendezvous, KeepsMessagesThatComeBeforeTheirReceiver) {
  const auto barrier = [](sync::Rendezvous& rendezvous, int pe) {
    rendezvous.all_gather(pe, {.size = 2}, "a barrier", "", {});
  };
  auto sender = std::async(std::launch::async, [&] {
    const auto rendezvous = join_as(1);
    rendezvous->transport()->send(0, "first", {});
    rendezvous->transport()->send(0, "second", {});
    barrier(*rendezvous, 1);
    barrier(*rendezvous, 1);
    rendezvous->transport()->send(0, "third", {});
    rendezvous->finish(1);
  });

  std::vector<std::string> received;
  const auto rendezvous = join_as(0);
  barrier(*rendezvous, 0);  // Messages keep their order, so the first two are here.
  rendezvous->transport()->set_receiver([&](const std::string& text) { received.push_back(text); });
  barrier(*rendezvous, 0);
  rendezvous->finish(0);
  sender.get();
  EXPECT_EQ(received, (std::vector<std::string>{"first", "second", "third"}));
}

}  // namespace
}  // namespace tilewire::comm
