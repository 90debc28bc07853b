#pragma once

#include <array>
#include <optional>
#include <string>
#include <utility>

namespace tilewire::comm {

/// What torchrun, mpirun or srun has told this process of its place in their job.
struct Launched {
  std::string launcher;  // "torchrun", "openmpi", "mpich" or "slurm"
  int pe = 0;
  int n_pes = 1;
  /// Of the job, if the launcher gives one and says that all of the job is on this machine.
  std::optional<std::string> name;
};

/// Nothing if no launcher started this process. Throws if the environment makes no sense.
std::optional<Launched> find_launcher();

/// Says that this process is a PE. To the processes that it starts from here on, the variables that
/// they inherit name no launcher. Gives the name and value of the variable that tells them.
std::pair<std::string, std::string> occupy_launchers_place();

/// What each launcher's variable gives as this process's rank on its machine, innermost first.
using LocalRanks = std::array<std::optional<int>, 4>;
LocalRanks find_local_ranks();

/// A `Job::name`. Every process of a job makes its worlds in the same order, so a count tells them
/// apart.
std::string name_next_world(const std::string& job);

}  // namespace tilewire::comm
