#include "driver/mpi.h"

#include <dlfcn.h>

#include <atomic>
#include <map>
#include <mutex>
#include <sstream>

#include "support/format.h"
#include "tilewire/error.h"

namespace tilewire::driver {
namespace {

constexpr int kLongestText = 8192;  // of a version or an error, in either interface

/// Of the library loaded last. A process can start only one.
std::atomic<int (*)(int, char*, int*)> error_text = nullptr;

[[noreturn]] void refuse(const std::string& path, const std::string& reason) {
  throw Error(ErrorKind::runtime, format("{} cannot serve as MPI: {}", path, reason));
}

/// The first phrase of the library's description of itself.
std::string name_of(const Mpi& mpi) {
  std::string text(kLongestText, 0);
  int length = 0;
  mpi.get_library_version(text.data(), &length);
  std::istringstream words(text.substr(0, text.find_first_of(std::string_view(",\n\0", 3))));
  std::string name;
  for (std::string word; words >> word;) {
    if (word != "Version:") name += name.empty() ? word : " " + word;
  }
  return name;
}

void use_open_mpi_interface(Mpi& mpi, void* library) {
  const auto object = [&](const char* symbol) {
    return reinterpret_cast<Mpi::Handle>(dlsym(library, symbol));
  };
  mpi.comm_world = object("ompi_mpi_comm_world");
  mpi.byte = object("ompi_mpi_byte");
  mpi.info_null = object("ompi_mpi_info_null");
  mpi.errors_return = object("ompi_mpi_errors_return");
  mpi.any_source = -1;
  mpi.mode_nocheck = 1;
  mpi.win_model = 11;
  mpi.win_unified = 0;
  mpi.source_in_status = 0;
}

void use_mpich_interface(Mpi& mpi) {
  mpi.comm_world = 0x44000000;
  mpi.byte = 0x4c00010d;
  mpi.info_null = 0x1c000000;
  mpi.errors_return = 0x54000001;
  mpi.any_source = -2;
  mpi.mode_nocheck = 1024;
  mpi.win_model = 0x66000009;
  mpi.win_unified = 2;
  mpi.source_in_status = 2;
}

/// The interface of MPI 5, which is a third. A library that has another gives -1.
bool has_standard_interface(void* library) {
  const auto version = reinterpret_cast<int (*)(int*, int*)>(dlsym(library, "MPI_Abi_get_version"));
  int major = -1;
  int minor = -1;
  return version != nullptr && version(&major, &minor) == 0 && major >= 0;
}

Mpi load(const std::string& path) {
  // Open MPI's plug-ins look for its symbols among the global ones.
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_GLOBAL);
  if (library == nullptr) refuse(path, dlerror());
  Mpi mpi{};
  const auto resolve = [&](auto& entry) {
    entry.address = reinterpret_cast<decltype(entry.address)>(dlsym(library, entry.name));
    if (entry.address == nullptr) refuse(path, format("it has no {}", entry.name));
  };
#define TILEWIRE_FUNCTION(member, symbol, parameters) resolve(mpi.member);
#include "driver/libmpi.def"
#undef TILEWIRE_FUNCTION
  Dl_info file{};
  mpi.path = dladdr(reinterpret_cast<void*>(mpi.finalize.address), &file) ? file.dli_fname : path;
  mpi.name = name_of(mpi);

  const auto is_named = [&](const char* part) { return mpi.name.find(part) != std::string::npos; };
  if (has_standard_interface(library)) {
    refuse(mpi.path, "it has the binary interface of MPI 5; use the libmpi.so beside it");
  } else if (dlsym(library, "ompi_mpi_comm_world") != nullptr) {
    use_open_mpi_interface(mpi, library);
  } else if (is_named("MPICH") || is_named("MVAPICH") || is_named("Intel")) {
    use_mpich_interface(mpi);
  } else {
    refuse(mpi.path, format("{} has the binary interface of neither Open MPI nor MPICH", mpi.name));
  }
  error_text = reinterpret_cast<int (*)(int, char*, int*)>(dlsym(library, "MPI_Error_string"));
  return mpi;
}

}  // namespace

void throw_mpi_error(const char* function, int result) {
  std::string text(kLongestText, 0);
  int length = 0;
  if (const auto describe = error_text.load()) describe(result, text.data(), &length);
  throw Error(ErrorKind::comm,
              format("{} failed with error {}: {}", function, result, text.substr(0, length)));
}

const Mpi& load_mpi(const std::string& path) {
  static std::mutex mutex;
  static auto* const loaded = new std::map<std::string, Mpi>;  // threads may use it at the exit
  const std::lock_guard lock(mutex);
  if (!loaded->contains(path)) loaded->emplace(path, load(path));
  return loaded->at(path);
}

}  // namespace tilewire::driver
