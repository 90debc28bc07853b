#include "comm/processes/network.h"

#include <sys/stat.h>

#include <array>
#include <fstream>
#include <map>
#include <numeric>
#include <random>
#include <thread>

#include "support/format.h"
#include "support/packing.h"
#include "sync/wait.h"

namespace tilewire::comm {
namespace {

/// Equal in the processes that can connect by `Sockets`, whose names belong to a network namespace.
/// Host names will not do: containers may share one, or each have their own.
std::string this_machine() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network {};
  if (boot.empty() || stat("/proc/self/ns/net", &network) != 0) {
    std::array<char, 256> host{};
    gethostname(host.data(), host.size() - 1);
    boot = host.data();
  }
  return format("{}/{}/{}", boot, network.st_ino, geteuid());
}

std::string random_name() {
  std::random_device random;
  return format("{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random());
}

}  // namespace

void exchange_greetings(Job& job, Network& network, const sync::InterruptPoll& poll) {
  const std::string machine = this_machine();
  // Every version must start with the signature, so that it can refuse the others.
  std::map<int, std::string> greetings{{job.pe, pack(job.signature, machine, random_name())}};
  std::vector<int> absent(job.n_pes);
  std::iota(absent.begin(), absent.end(), 0);
  std::erase(absent, job.pe);
  for (const int pe : absent) network.send(pe, greetings[job.pe]);

  const auto since = sync::Clock::now();
  while (!absent.empty() && !sync::has_timed_out(since, job.timeout_seconds)) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    if (poll) poll();
    std::erase_if(absent, [&](int pe) {
      std::optional<Network::Packet> packet = network.receive(pe);
      if (packet) greetings[pe] = std::move(packet->bytes);
      return packet.has_value();
    });
  }
  job.neighbours.clear();
  for (const auto& [pe, greeting] : greetings) {
    Unpacker fields(greeting);
    require_same_signature(job, pe, fields.text());
    if (fields.text() == machine) job.neighbours.push_back(pe);
    if (pe == 0) job.name = fields.text();
  }
  if (!absent.empty()) throw_timeout(job, sync::describe_pes(absent) + " to start");
}

}  // namespace tilewire::comm
