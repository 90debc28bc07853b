#include "driver/search.h"

#include <cstdlib>

#include "support/format.h"
#include "tilewire/error.h"

namespace tilewire::driver {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> package_folders;

}  // namespace

void set_package_folders(std::vector<std::string> folders) { package_folders = std::move(folders); }

Folders wheel_homes(const std::string& wheel) {
  Folders homes;
  for (const std::string& packages : package_folders)
    homes.push_back(fs::path(packages) / "nvidia" / wheel);
  return homes;
}

Folders cuda_homes(int major, const std::string& wheel) {
  Folders homes = wheel_homes(format("cu{}", major));
  for (const fs::path& home : wheel_homes(wheel)) homes.push_back(home);
  for (const char* toolkit :
       std::initializer_list<const char*>{std::getenv("CUDA_HOME"), std::getenv("CUDA_PATH"),
                                          std::getenv("CONDA_PREFIX"), "/usr/local/cuda"}) {
    if (toolkit && *toolkit) homes.emplace_back(toolkit);
  }
  return homes;
}

void* open_library(const std::string& path) { return dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL); }

void* open_chosen(const char* variable) {
  const char* path = std::getenv(variable);
  if (!path || !*path) return nullptr;
  if (void* library = open_library(path)) return library;
  throw Error(ErrorKind::runtime,
              format("{} cannot be loaded ({}): correct it or unset it", variable, dlerror()));
}

void* open_first(const Folders& homes, const std::string& file,
                 const std::function<bool(void* library)>& accepts) {
  std::vector<fs::path> paths;
  for (const fs::path& home : homes) {
    for (const char* folder : {"lib64", "lib"}) paths.push_back(home / folder / file);
  }
  paths.emplace_back(file);
  for (const fs::path& path : paths) {
    void* library = open_library(path);
    if (!library) continue;
    if (!accepts || accepts(library)) return library;
    dlclose(library);  // While it is loaded, it answers to the bare name.
  }
  return nullptr;
}

std::string path_of(void* function) {
  Dl_info found{};
  return dladdr(function, &found) ? found.dli_fname : "";
}

std::string identity_of(const fs::path& file) {
  std::error_code ignored;
  return format("{} {} {}", file.string(), fs::file_size(file, ignored),
                fs::last_write_time(file, ignored).time_since_epoch().count());
}

}  // namespace tilewire::driver
