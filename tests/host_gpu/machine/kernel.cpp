#include "machine/kernel.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <sstream>

#include "machine/fault.h"
#include "process.h"

namespace host_gpu {
namespace {

constexpr int kInvalidImage = 200;

/// A file in memory that holds `bytes` for as long as this object lives.
class MemoryFile {
 public:
  explicit MemoryFile(const std::string& bytes) : descriptor_(memfd_create("kernel", MFD_CLOEXEC)) {
    if (write(descriptor_, bytes.data(), bytes.size()) != static_cast<ssize_t>(bytes.size())) {
      throw Fault{kInvalidImage, "cannot write a kernel to a file in memory"};
    }
  }
  ~MemoryFile() { close(descriptor_); }

  /// `dlopen` takes equal paths for one library, and descriptors are used again. So each call
  /// spells a number of its own into the path, in steps that lead nowhere.
  [[nodiscard]] std::string unique_path() const {
    static std::atomic<unsigned> count;
    std::string path = text("/proc/%d/fd/", getpid());
    for (unsigned rest = ++count; rest != 0; rest /= 2) path += rest % 2 ? "./" : ".//";
    return path + std::to_string(descriptor_);
  }

 private:
  int descriptor_;
};

/// A line's text, and the user's line that it was generated from.
std::string line_of(const std::string& source, int number) {
  std::istringstream lines(source);
  std::string line;
  std::string origin;
  for (int i = 0; i < number; ++i) {
    if (line.starts_with("#line ")) origin = "  // " + line.substr(1);
    if (!std::getline(lines, line)) return "";
  }
  return line.erase(0, line.find_first_not_of(' ')) + origin;
}

}  // namespace

Kernel::Kernel(const void* image) {
  const char* bytes = static_cast<const char*>(image);
  if (std::memcmp(bytes, &ImageHeader::kMagic, sizeof header.magic) != 0) {
    throw Fault{kInvalidImage, "this cubin was not made by the emulated NVRTC"};
  }
  std::memcpy(&header, bytes, sizeof header);
  source_.assign(bytes + sizeof header, header.source_bytes);
  object_.assign(bytes + sizeof header + header.source_bytes, header.object_bytes);
  void* library = dlopen(MemoryFile(object_).unique_path().c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw Fault{kInvalidImage, dlerror()};
  entry = static_cast<const Entry*>(dlsym(library, "host_gpu_entry"));
}

std::string Kernel::trace(const void* frame) const {
  Dl_info ours;
  dladdr(entry, &ours);
  const MemoryFile file(object_);
  std::vector<std::string> command{"addr2line", "-e", file.unique_path()};
  const std::size_t without_addresses = command.size();
  // A frame starts with the caller's frame and the return address.
  for (auto words = static_cast<char* const*>(frame); words != nullptr;
       words = reinterpret_cast<char* const*>(words[0])) {
    Dl_info place;
    if (dladdr(words[1], &place) != 0 && place.dli_fbase == ours.dli_fbase) {
      command.push_back(text("%#tx", words[1] - 1 - static_cast<char*>(ours.dli_fbase)));
    }
  }
  if (command.size() == without_addresses) return "";
  const ProcessResult result = run_process(command);
  if (!result.succeeded) return "";

  std::string report;
  std::istringstream places(result.output);
  for (std::string place; std::getline(places, place);) {
    const bool is_instruction = place.find("/device/ptx/") != std::string::npos;
    place.erase(0, place.rfind('/') + 1);
    place = place.substr(0, place.find(' '));
    if (is_instruction || place.starts_with("prelude.h")) continue;
    report += "\n    at " + place;
    if (place.starts_with(kSourceName)) {
      report += ": " + line_of(source_, std::atoi(place.c_str() + sizeof kSourceName));
    }
  }
  return report;
}

}  // namespace host_gpu
