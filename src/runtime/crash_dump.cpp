#include "runtime/crash_dump.h"

#include <fstream>
#include <random>

#include "support/format.h"

namespace tilewire::runtime {
namespace {

constexpr std::size_t kRecordBytes = 512;

/// A member of a POSIX "ustar" archive.
std::string tar_member(const std::string& name, const std::string& content) {
  std::string header(kRecordBytes, '\0');
  const auto put = [&](std::size_t offset, const std::string& field) {
    header.replace(offset, field.size(), field);
  };
  put(0, name);
  put(100, "0000644");                          // mode
  put(124, format("{:011o}", content.size()));  // size
  put(148, "        ");                         // the checksum, as it is counted
  put(156, "0");                                // a plain file
  put(257, "ustar");
  put(263, "00");
  unsigned checksum = 0;
  for (const char byte : header) checksum += static_cast<unsigned char>(byte);
  put(148, format("{:06o}", checksum) + '\0');
  return header + content + std::string(-content.size() % kRecordBytes, '\0');
}

}  // namespace

std::string write_crash_dump(const std::filesystem::path& folder,
                             const std::vector<std::pair<std::string, std::string>>& files) {
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  const std::string path = folder / format("tilewire-crash-{:08x}.tar", std::random_device()());
  std::ofstream archive(path, std::ios::binary);
  for (const auto& [name, content] : files) archive << tar_member(name, content);
  archive << std::string(2 * kRecordBytes, '\0');
  archive.close();
  return archive ? format("The crash dump is {}", path)
                 : format("The crash dump could not be written to {}", path);
}

}  // namespace tilewire::runtime
