#include "comm/processes/launchers.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <map>
#include <mutex>
#include <vector>

#include "support/fingerprint.h"
#include "support/format.h"
#include "tilewire/error.h"

namespace tilewire::comm {
namespace {

/// Each field but the name holds names of environment variables.
struct Launcher {
  std::string_view name;
  const char* rank;
  const char* size;
  std::vector<const char*> marks;  // without which the two above may be another launcher's
  const char* local_size;          // null for Slurm
  std::vector<const char*> identity;
};

/// Launchers nest, as in `srun torchrun`. The innermost comes first.
std::vector<Launcher> launchers() {
  return {
      {"torchrun",
       "RANK",
       "WORLD_SIZE",
       {"MASTER_ADDR", "MASTER_PORT"},
       "LOCAL_WORLD_SIZE",
       {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"}},
      {"openmpi",
       "OMPI_COMM_WORLD_RANK",
       "OMPI_COMM_WORLD_SIZE",
       {},
       "OMPI_COMM_WORLD_LOCAL_SIZE",
       {"PMIX_NAMESPACE", "PMIX_SERVER_URI2"}},
      {"mpich", "PMI_RANK", "PMI_SIZE", {"MPI_LOCALNRANKS"}, "MPI_LOCALNRANKS", {}},
      {"slurm",
       "SLURM_PROCID",
       "SLURM_STEP_NUM_TASKS",
       {},
       nullptr,
       {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
  };
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

[[noreturn]] void refuse(const std::string& message) {
  throw Error(ErrorKind::argument_value, message);
}

std::optional<int> number_in(const char* name) {
  const std::string text = variable(name);
  int number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && *end == '\0' && number >= 0 ? std::optional(number) : std::nullopt;
}

int required_number(const char* name) {
  if (const std::optional<int> number = number_in(name)) return *number;
  refuse(format("{} is '{}', but a launcher would have made it a number", name, variable(name)));
}

/// MPICH names no job, but each has one process a machine at the other end of this socket.
std::string hydra_proxy() {
  ucred peer{};
  socklen_t size = sizeof(peer);
  getsockopt(number_in("PMI_FD").value_or(-1), SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer.pid > 0 ? format(" {}", peer.pid) : "";
}

Launched read_place(const Launcher& launcher) {
  Launched place{std::string(launcher.name), required_number(launcher.rank),
                 required_number(launcher.size)};
  if (place.pe >= place.n_pes)
    refuse(
        format("{} is {}, but {} is only {}", launcher.rank, place.pe, launcher.size, place.n_pes));
  const bool on_one_machine = launcher.local_size != nullptr
                                  ? number_in(launcher.local_size) == place.n_pes
                                  : number_in("SLURM_STEP_NUM_NODES") == 1;
  std::string identity = launcher.name == "mpich" ? hydra_proxy() : "";
  for (const char* name : launcher.identity) {
    if (std::getenv(name) != nullptr) identity += " " + variable(name);
  }
  if (on_one_machine && !identity.empty()) place.name = place.launcher + identity;
  return place;
}

/// Holds the id of a process that is a PE, and then `inherited_place()` as it was there.
constexpr const char* kOccupant = "TILEWIRE_PE_PROCESS";

/// It changes if a PE starts a job of its own.
std::string inherited_place() {
  std::string values;
  for (const Launcher& launcher : launchers()) {
    values += format("{} {} ", variable(launcher.rank), variable(launcher.size));
    for (const char* name : launcher.identity) values += variable(name) + " ";
  }
  return format(":{:016x}", fingerprint(values));
}

bool is_place_occupied_by_ancestor() {
  const std::string occupant = variable(kOccupant);
  return occupant.ends_with(inherited_place()) && !occupant.starts_with(format("{}:", getpid()));
}

}  // namespace

std::pair<std::string, std::string> occupy_launchers_place() {
  if (!is_place_occupied_by_ancestor()) {
    setenv(kOccupant, format("{}{}", getpid(), inherited_place()).c_str(), /*overwrite=*/1);
  }
  return {kOccupant, variable(kOccupant)};
}

LocalRanks find_local_ranks() {
  return {number_in("LOCAL_RANK"), number_in("OMPI_COMM_WORLD_LOCAL_RANK"),
          number_in("MPI_LOCALRANKID"), number_in("SLURM_LOCALID")};
}

std::optional<Launched> find_launcher() {
  const std::string chosen = variable("TILEWIRE_LAUNCHER");
  if (chosen == "none" || is_place_occupied_by_ancestor()) return std::nullopt;
  const std::vector<Launcher> all = launchers();
  for (const Launcher& launcher : all) {
    if (!chosen.empty() && chosen != launcher.name) continue;
    std::vector<const char*> needed{launcher.rank, launcher.size};
    needed.insert(needed.end(), launcher.marks.begin(), launcher.marks.end());
    const auto missing = std::ranges::find(needed, "", variable);
    if (missing != needed.end()) {
      if (!chosen.empty())
        refuse(format("TILEWIRE_LAUNCHER is '{}', but {} is not set", chosen, *missing));
      continue;
    }
    Launched place = read_place(launcher);
    // That is also how Slurm gives a user a shell, or a program a whole machine.
    if (launcher.name == "slurm" && place.n_pes == 1) return std::nullopt;
    return place;
  }
  if (chosen.empty()) return std::nullopt;
  refuse(format("TILEWIRE_LAUNCHER is '{}'; it must be none, {}", chosen,
                join(all, ", ", [](const Launcher& one) { return std::string(one.name); })));
}

std::string name_next_world(const std::string& job) {
  static std::mutex mutex;
  static std::map<std::string, int> worlds;
  const std::lock_guard lock(mutex);
  return format("{:016x}.{}", fingerprint(job), ++worlds[job]);
}

}  // namespace tilewire::comm
