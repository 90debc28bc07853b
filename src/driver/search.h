#pragma once

#include <dlfcn.h>

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

/// Where NVIDIA's libraries are found. A *home* is a folder with `include`, and `lib` or `lib64`.
namespace tilewire::driver {

using Folders = std::vector<std::filesystem::path>;

/// Says where Python packages, and so NVIDIA's wheels, are installed.
void set_package_folders(std::vector<std::string> folders);

/// The homes that a wheel of this name may have.
Folders wheel_homes(const std::string& wheel);

/// Those of CUDA's wheels for a major release, in which `wheel` had a home of its own up to CUDA
/// 12, and then those of toolkits.
Folders cuda_homes(int major, const std::string& wheel);

// These three give null if there is no such library.

void* open_library(const std::string& path);
/// The one that an environment variable names. It throws if that cannot be loaded.
void* open_chosen(const char* variable);
/// From the first home that has it, or else the library path. A copy that `accepts` turns down is
/// closed, and the search goes on.
void* open_first(const Folders& homes, const std::string& file,
                 const std::function<bool(void* library)>& accepts = {});

/// Of the library that holds a function.
std::string path_of(void* function);

/// Names one build of a file that does not tell its own patch level.
std::string identity_of(const std::filesystem::path& file);

template <class Entry>
void resolve(void* library, Entry& entry) {
  entry.address = reinterpret_cast<decltype(entry.address)>(dlsym(library, entry.name));
}

}  // namespace tilewire::driver
