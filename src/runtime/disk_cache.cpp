#include "runtime/disk_cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <random>
#include <sstream>
#include <vector>

#include "support/fingerprint.h"
#include "support/format.h"
#include "support/packing.h"

namespace tilewire::runtime {
namespace {

namespace fs = std::filesystem;

// An entry is this line, four fields (key, PTX, cubin, log) each after its size, and the
// fingerprint of all that. Numbers are 8 bytes, in the machine's order.
constexpr std::string_view kFormat = "tilewire kernel 1\n";
constexpr std::string_view kEntrySuffix = ".kernel";
constexpr std::string_view kPartialSuffix = ".partial";
constexpr std::string_view kClaimSuffix = ".claim";
constexpr std::size_t kNumberBytes = sizeof(std::uint64_t);

std::string encode(std::string_view key, const cuda::Binary& binary) {
  const std::string entry = std::string(kFormat) + pack(key, binary.ptx, binary.cubin, binary.log);
  return entry + pack(fingerprint(entry));
}

std::optional<cuda::Binary> decode(std::string_view entry, std::string_view key) {
  if (!entry.starts_with(kFormat) || entry.size() < kFormat.size() + kNumberBytes) return {};
  const std::string_view checked = entry.substr(0, entry.size() - kNumberBytes);
  if (!entry.ends_with(pack(fingerprint(checked)))) return {};
  try {
    Unpacker fields(checked.substr(kFormat.size()));
    if (fields.text() != key) return {};
    cuda::Binary binary;
    for (std::string* field : {&binary.ptx, &binary.cubin, &binary.log}) *field = fields.text();
    return binary;
  } catch (const Error&) {
    return {};  // a field is cut short
  }
}

}  // namespace

fs::path DiskCache::path_of(std::string_view key, std::string_view suffix) const {
  return folder_ / format("{:016x}{}", fingerprint(key), suffix);
}

std::optional<cuda::Binary> DiskCache::load(std::string_view key) const {
  const fs::path path = path_of(key, kEntrySuffix);
  std::ostringstream entry;
  entry << std::ifstream(path, std::ios::binary).rdbuf();
  std::optional<cuda::Binary> binary = decode(entry.view(), key);
  std::error_code ignored;
  if (binary) fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
  return binary;
}

void DiskCache::store(std::string_view key, const cuda::Binary& binary) const {
  std::error_code error;
  fs::create_directories(folder_, error);
  // Process ids repeat across the machines that share a home, so the name is random.
  const fs::path partial = path_of(key, format(".{:x}{}", std::random_device()(), kPartialSuffix));
  std::ofstream file(partial, std::ios::binary);
  file << encode(key, binary);
  file.close();
  if (file) fs::rename(partial, path_of(key, kEntrySuffix), error);
  if (!file || error) fs::remove(partial, error);
  trim();
}

void DiskCache::trim() const {
  struct Entry {
    fs::file_time_type used;
    std::uintmax_t bytes;
    fs::path path;
  };
  std::vector<Entry> entries;
  std::uintmax_t total_bytes = 0;
  const auto abandoned = fs::file_time_type::clock::now() - std::chrono::hours(1);
  std::error_code error;
  for (fs::directory_iterator at(folder_, error), end; !error && at != end; at.increment(error)) {
    std::error_code gone;
    const fs::file_time_type used = at->last_write_time(gone);
    const std::uintmax_t bytes = gone ? 0 : at->file_size(gone);
    if (gone) continue;
    const std::string suffix = at->path().extension();
    if (suffix == kEntrySuffix) {
      entries.push_back({used, bytes, at->path()});
      total_bytes += bytes;
    } else if ((suffix == kPartialSuffix || suffix == kClaimSuffix) && used < abandoned) {
      fs::remove(at->path(), gone);
    }
  }
  if (total_bytes <= limit_bytes_) return;
  std::ranges::sort(entries, {}, &Entry::used);
  for (const Entry& entry : entries) {
    if (total_bytes <= limit_bytes_) break;
    fs::remove(entry.path, error);
    total_bytes -= entry.bytes;
  }
}

DiskCache::Claim::Claim(const DiskCache& cache, std::string_view key)
    : path_(cache.path_of(key, kClaimSuffix)) {
  std::error_code ignored;
  fs::create_directories(cache.folder_, ignored);
  file_ = open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
}

bool DiskCache::Claim::try_take() {
  if (file_ < 0) return true;
  taken_ = flock(file_, LOCK_EX | LOCK_NB) == 0;
  return taken_ || errno != EWOULDBLOCK;
}

DiskCache::Claim::~Claim() {
  if (taken_) {
    unlink(path_.c_str());
    flock(file_, LOCK_UN);  // a child that was forked meanwhile shares the open file
  }
  if (file_ >= 0) close(file_);
}

}  // namespace tilewire::runtime
