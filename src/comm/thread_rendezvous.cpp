#include <fcntl.h>

#include <cerrno>
#include <system_error>

#include "comm/rendezvous.h"
#include "support/format.h"
#include "support/packing.h"
#include "tilewire/error.h"

namespace tilewire::comm {
namespace {

/// PEs meet where their kernels wait, so that a deadlock between the two is seen too.
class ThreadRendezvous final : public Rendezvous {
 public:
  using Rendezvous::Rendezvous;

  [[nodiscard]] bool is_local(int /*pe*/) const override { return true; }
  [[nodiscard]] bool is_neighbour(int /*pe*/) const override { return true; }

  std::vector<std::string> all_gather(int pe, const ir::Team& team, std::string_view what,
                                      std::string bytes, const cpu::InterruptPoll& poll) override {
    return threads().all_gather(pe, team, what, std::move(bytes), poll);
  }

  std::vector<Descriptor> exchange_descriptors(int pe, const ir::Team& team,
                                               const Descriptor& mine) override {
    constexpr std::string_view kWhat = "an exchange of descriptors";
    std::vector<Descriptor> copies;
    int error = 0;
    for (const std::string& given : all_gather(pe, team, kWhat, pack(mine.get()), {})) {
      const int number = unpack<int>(given);
      const bool wanted = number >= 0 && number != mine.get();
      copies.emplace_back(wanted ? fcntl(number, F_DUPFD_CLOEXEC, 0) : -1);
      if (wanted && !copies.back()) error = errno;
    }
    all_gather(pe, team, kWhat, "", {});  // so that none is closed before all have copied it
    if (error == 0) return copies;
    throw Error(ErrorKind::runtime,
                "cannot copy a descriptor: " + std::generic_category().message(error));
  }
};

}  // namespace

std::unique_ptr<Rendezvous> make_thread_rendezvous(int n_pes, double timeout_seconds) {
  if (n_pes < 1 || n_pes > kMaxPes) {
    throw Error(ErrorKind::argument_value,
                format("n_pes must be from 1 to {}, not {}", kMaxPes, n_pes));
  }
  return std::make_unique<ThreadRendezvous>(n_pes, timeout_seconds);
}

}  // namespace tilewire::comm
