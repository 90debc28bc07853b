#include "runtime/crash_dump.h"

#include <cstdlib>
#include <fstream>

#include "support/format.h"

namespace tilewire::runtime {

std::string write_crash_dump(const std::filesystem::path& parent,
                             const std::vector<std::pair<std::string, std::string>>& files) {
  std::error_code ignored;
  std::filesystem::create_directories(parent, ignored);
  std::string folder = parent / "tilewire-crash-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) {
    return format("The crash dump could not be written to {}", parent.string());
  }
  for (const auto& [name, content] : files) {
    const std::filesystem::path path = std::filesystem::path(folder) / name;
    std::filesystem::create_directories(path.parent_path(), ignored);
    if (!(std::ofstream(path, std::ios::binary) << content << std::flush)) {
      return format("The crash dump could not be written to {}", path.string());
    }
  }
  return format("The crash dump is {}", folder);
}

}  // namespace tilewire::runtime
