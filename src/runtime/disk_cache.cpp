#include "runtime/disk_cache.h"

#include <sys/file.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>
#include <vector>

#include "support/fingerprint.h"
#include "support/format.h"
#include "support/packing.h"
#include "support/warning.h"

namespace tilewire::runtime {
namespace {

// An entry is this line, four fields (key, PTX, cubin, log) each after its size, and the
// fingerprint of all that. Numbers are 8 bytes, in the machine's order.
constexpr std::string_view kFormat = "tilewire kernel 1\n";
constexpr std::string_view kEntrySuffix = ".kernel";
constexpr std::string_view kClaimSuffix = ".claim";
constexpr std::size_t kNumberBytes = sizeof(std::uint64_t);
constexpr std::time_t kAbandonedSeconds = 3600;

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

std::string name_of(std::string_view key, std::string_view suffix) {
  return format("{:016x}{}", fingerprint(key), suffix);
}

template <class Folder>
std::shared_ptr<const Folder> try_open(const auto& where) {
  try {
    return std::make_shared<Folder>(where);
  } catch (const Error& error) {
    static Warning warning;
    warning.print(
        format("the cache is unused, since {}. Delete that folder, or set CUDA_TILE_CACHE_DIR to "
               "one of your own",
               error.what()));
  } catch (const std::system_error&) {
    // A missing or read-only home is common in containers, and `tilewire info` tells of it.
  }
  return nullptr;
}

void warn_of_closing(const std::filesystem::path& folder, std::string_view consequence) {
  static Warning warning;
  warning.print(format("removed the group's right to write {}, since a cache must be private{}",
                       folder.string(), consequence));
}

}  // namespace

DiskCache::DiskCache(const Settings& settings)
    : folder_(settings.cache_folder), limit_bytes_(settings.cache_bytes) {
  if (!folder_.was_shared()) return;
  warn_of_closing(settings.cache_folder, ", and deleted its kernels, which will be compiled again");
  // The group could have moved in files that are ours, but that we never compiled.
  trim(0);
}

std::shared_ptr<const DiskCache> DiskCache::open(const Settings& settings) {
  return settings.cache_folder.empty() ? nullptr : try_open<DiskCache>(settings);
}

std::shared_ptr<const PrivateFolder> DiskCache::open_timings(const Settings& settings) {
  const std::filesystem::path path = settings.cache_folder / "tuning";
  auto folder = open(settings) ? try_open<PrivateFolder>(path) : nullptr;
  if (folder && folder->was_shared()) warn_of_closing(path, "");
  return folder;
}

std::optional<cuda::Binary> DiskCache::load(std::string_view key) const {
  const std::string name = name_of(key, kEntrySuffix);
  std::optional<cuda::Binary> binary = decode(folder_.read(name).value_or(""), key);
  if (binary) folder_.touch(name);
  return binary;
}

void DiskCache::store(std::string_view key, const cuda::Binary& binary) const {
  folder_.write(name_of(key, kEntrySuffix), encode(key, binary));
  trim(limit_bytes_);
}

void DiskCache::trim(std::uintmax_t limit_bytes) const {
  using File = PrivateFolder::File;
  std::vector<File> entries;
  std::uintmax_t total_bytes = 0;
  const std::time_t abandoned = std::time(nullptr) - kAbandonedSeconds;
  for (File& file : folder_.files()) {
    const bool is_temporary =
        file.name.ends_with(PrivateFolder::kPartialSuffix) || file.name.ends_with(kClaimSuffix);
    if (is_temporary && file.modified.tv_sec < abandoned) folder_.remove(file.name);
    if (!file.name.ends_with(kEntrySuffix)) continue;
    total_bytes += file.bytes;
    entries.push_back(std::move(file));
  }
  if (total_bytes <= limit_bytes) return;
  std::ranges::sort(entries, {}, [](const File& entry) {
    return std::pair(entry.modified.tv_sec, entry.modified.tv_nsec);
  });
  for (const File& entry : entries) {
    if (total_bytes <= limit_bytes) break;
    folder_.remove(entry.name);
    total_bytes -= entry.bytes;
  }
}

DiskCache::Claim::Claim(const DiskCache& cache, std::string_view key)
    : folder_(cache.folder_), name_(name_of(key, kClaimSuffix)), file_(folder_.open(name_)) {}

bool DiskCache::Claim::try_take() {
  if (!file_) return true;
  taken_ = flock(file_.get(), LOCK_EX | LOCK_NB) == 0;
  return taken_ || errno != EWOULDBLOCK;
}

DiskCache::Claim::~Claim() {
  if (!taken_) return;
  folder_.remove(name_);
  flock(file_.get(), LOCK_UN);  // a child that was forked meanwhile shares the open file
}

}  // namespace tilewire::runtime
