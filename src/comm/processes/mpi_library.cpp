#include "comm/processes/mpi_library.h"

#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <sstream>
#include <vector>

#include "support/format.h"
#include "tilewire/error.h"

namespace tilewire::comm {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> file_names(std::string_view launcher) {
  std::vector<std::string> names;
  if (launcher != "mpich") names = {"libmpi.so.40"};
  if (launcher != "openmpi") names.insert(names.end(), {"libmpi.so.12", "libmpich.so.12"});
  return names;
}

/// The folder above that of the `mpiexec` on the PATH; empty if there is none.
fs::path prefix_of_mpiexec() {
  const char* path = std::getenv("PATH");
  std::istringstream folders(path != nullptr ? path : "");
  for (std::string folder; std::getline(folders, folder, ':');) {
    std::error_code missing;
    const fs::path program = fs::canonical(fs::path(folder) / "mpiexec", missing);
    if (!missing && access(program.c_str(), X_OK) == 0) return program.parent_path().parent_path();
  }
  return {};
}

std::vector<std::string> candidates(std::string_view launcher, const fs::path& program_prefix) {
  const std::vector<std::string> names = file_names(launcher);
  std::vector<std::string> paths;
  for (const fs::path& prefix : {prefix_of_mpiexec(), program_prefix}) {
    if (prefix.empty()) continue;
    for (const char* folder : {"lib", "lib64"}) {
      for (const std::string& name : names) {
        const fs::path file = prefix / folder / name;
        if (access(file.c_str(), F_OK) == 0) paths.push_back(file);
      }
    }
  }
  paths.insert(paths.end(), names.begin(), names.end());
  return paths;
}

}  // namespace

const driver::Mpi& find_mpi(std::string_view launcher, const std::string& program_prefix) {
  const char* chosen = std::getenv("TILEWIRE_LIBMPI");
  if (chosen != nullptr && *chosen != '\0') return driver::load_mpi(chosen);
  std::string first_refusal;
  for (const std::string& path : candidates(launcher, program_prefix)) {
    try {
      return driver::load_mpi(path);
    } catch (const Error& error) {
      if (first_refusal.empty()) first_refusal = error.what();
    }
  }
  throw Error(ErrorKind::runtime,
              format("A job on several machines needs Open MPI or MPICH, unless torchrun starts "
                     "it: install one, or name its library in TILEWIRE_LIBMPI ({})",
                     first_refusal));
}

}  // namespace tilewire::comm
