#include "runtime/private_folder.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <random>
#include <system_error>

#include "support/format.h"
#include "tilewire/error.h"

namespace tilewire::runtime {
namespace {

namespace fs = std::filesystem;
using Status = struct stat;

constexpr mode_t kFolderMode = 0700;
constexpr mode_t kFileMode = 0644;
/// A link could lead out of the folder, and opening a pipe would block.
constexpr int kFileFlags = O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC;

bool has_trusted_owner(const Status& status) {
  return status.st_uid == geteuid() || status.st_uid == 0;
}

/// The group's bit also shows what an access control list gives to named users.
bool others_can_write(const Status& status) { return (status.st_mode & (S_IWGRP | S_IWOTH)) != 0; }

bool make_folders(const fs::path& path) {
  fs::path partial;
  for (const fs::path& name : path) {
    partial /= name;
    if (access(partial.c_str(), F_OK) == 0) continue;
    if (mkdir(partial.c_str(), kFolderMode) != 0 && errno != EEXIST) return false;
  }
  return true;
}

bool only_group_can_write(const Status& status) {
  return (status.st_mode & (S_IWGRP | S_IWOTH)) == S_IWGRP;
}

void check(bool succeeded, const fs::path& path) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), path.string());
}

Status status_of(const Descriptor& folder, const fs::path& path) {
  Status status{};
  check(folder && fstat(folder.get(), &status) == 0, path);
  return status;
}

void require_trusted_owner(const Status& status, const fs::path& path) {
  if (has_trusted_owner(status)) return;
  throw Error(ErrorKind::runtime,
              format("{} belongs to another user (uid {})", path.string(), status.st_uid));
}

void require_closed(const Status& status, const fs::path& path) {
  if (others_can_write(status))
    throw Error(ErrorKind::runtime, format("other users can write {}", path.string()));
}

Descriptor open_trusted(const fs::path& path) {
  Status link{};
  check(lstat(path.c_str(), &link) == 0, path);
  require_trusted_owner(link, path);  // since a link chooses the folder
  Descriptor folder(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  require_trusted_owner(status_of(folder, path), path);
  return folder;
}

}  // namespace

PrivateFolder::PrivateFolder(const fs::path& path) {
  check(make_folders(path), path);
  folder_ = open_trusted(path);
  const Status status = status_of(folder_, path);
  was_shared_ = only_group_can_write(status);
  if (was_shared_) fchmod(folder_.get(), status.st_mode & ALLPERMS & ~S_IWGRP);
  require_closed(status_of(folder_, path), path);  // Some file systems ignore modes.
}

bool PrivateFolder::is_shared(const fs::path& path) {
  const Status status = status_of(open_trusted(path), path);
  if (only_group_can_write(status) && status.st_uid == geteuid()) return true;
  require_closed(status, path);
  return false;
}

std::optional<std::string> PrivateFolder::read(const std::string& name) const {
  const Descriptor file(openat(folder_.get(), name.c_str(), O_RDONLY | kFileFlags));
  Status status{};
  if (!file || fstat(file.get(), &status) != 0 || !S_ISREG(status.st_mode)) return {};
  if (!has_trusted_owner(status) || others_can_write(status)) return {};
  std::string bytes(status.st_size, '\0');
  if (::read(file.get(), bytes.data(), bytes.size()) != status.st_size) return {};
  return bytes;
}

void PrivateFolder::write(const std::string& name, std::string_view bytes) const {
  // Process ids repeat across the machines that share a home, so the name is random.
  const std::string partial = format("{}.{:x}{}", name, std::random_device()(), kPartialSuffix);
  Descriptor file(
      openat(folder_.get(), partial.c_str(), O_WRONLY | O_CREAT | O_EXCL | kFileFlags, kFileMode));
  if (!file) return;
  const bool is_whole = ::write(file.get(), bytes.data(), bytes.size()) == std::ssize(bytes);
  file = {};  // on NFS, other machines see the data only after this
  if (!is_whole || renameat(folder_.get(), partial.c_str(), folder_.get(), name.c_str()) != 0)
    remove(partial);
}

Descriptor PrivateFolder::open(const std::string& name) const {
  return Descriptor(openat(folder_.get(), name.c_str(), O_RDWR | O_CREAT | kFileFlags, kFileMode));
}

void PrivateFolder::touch(const std::string& name) const {
  utimensat(folder_.get(), name.c_str(), nullptr, AT_SYMLINK_NOFOLLOW);
}

void PrivateFolder::remove(const std::string& name) const {
  unlinkat(folder_.get(), name.c_str(), 0);
}

std::vector<PrivateFolder::File> PrivateFolder::files() const {
  std::vector<File> found;
  // A descriptor of its own, since a listing moves the position.
  DIR* listing = fdopendir(openat(folder_.get(), ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!listing) return found;
  while (const dirent* entry = readdir(listing)) {
    Status status{};
    if (fstatat(folder_.get(), entry->d_name, &status, AT_SYMLINK_NOFOLLOW) != 0) continue;
    found.push_back({entry->d_name, static_cast<std::uintmax_t>(status.st_size), status.st_mtim});
  }
  closedir(listing);
  return found;
}

}  // namespace tilewire::runtime
