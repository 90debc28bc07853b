#include "runtime/settings.h"

#include <charconv>
#include <cstdlib>
#include <sstream>

#include "support/format.h"
#include "tilewire/error.h"

namespace tilewire::runtime {
namespace {

namespace fs = std::filesystem;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

/// In lower case, and with no spaces.
std::string plain(std::string text) {
  std::erase(text, ' ');
  for (char& letter : text) letter = static_cast<char>(std::tolower(letter & 0xff));
  return text;
}

bool is_on(const char* name) {
  const std::string value = plain(variable(name));
  return value == "1" || value == "true" || value == "yes" || value == "on";
}

[[noreturn]] void refuse(const char* name, const char* expected) {
  throw Error(ErrorKind::runtime,
              format("{} must be {}, not \"{}\"", name, expected, variable(name)));
}

template <class Number>
std::optional<Number> positive_number(const char* name, const char* expected) {
  const std::string text = plain(variable(name));
  if (text.empty()) return std::nullopt;
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || *end != '\0' || !(number > 0)) refuse(name, expected);
  return number;
}

fs::path choose_cache_folder() {
  if (const char* chosen = std::getenv("CUDA_TILE_CACHE_DIR")) {
    const std::string word = plain(chosen);
    if (word.empty() || word == "0" || word == "off" || word == "none") return {};
    return fs::path(chosen) / "tilewire";  // cuTile may keep its own files beside ours
  }
  if (const fs::path base = variable("XDG_CACHE_HOME"); !base.empty()) return base / "tilewire";
  if (const fs::path home = variable("HOME"); !home.empty()) return home / ".cache" / "tilewire";
  return {};
}

}  // namespace

Settings Settings::from_environment() {
  Settings settings;
  settings.cache_folder = choose_cache_folder();
  settings.cache_bytes =
      positive_number<std::uintmax_t>("CUDA_TILE_CACHE_SIZE", "a positive number of bytes")
          .value_or(settings.cache_bytes);
  settings.timeout_seconds =
      positive_number<double>("CUDA_TILE_COMPILER_TIMEOUT_SEC", "a positive number of seconds");
  settings.verify_passes = is_on("TILEWIRE_VERIFY_PASSES");
  settings.crash_dump = is_on("CUDA_TILE_ENABLE_CRASH_DUMP");

  settings.temporary_folder = variable("CUDA_TILE_TEMP_DIR");
  std::error_code ignored;
  if (settings.temporary_folder.empty())
    settings.temporary_folder = fs::temp_directory_path(ignored);

  std::istringstream logs(plain(variable("CUDA_TILE_LOGS")));
  for (std::string word; std::getline(logs, word, ',');) {
    if (word == "cutileir") {
      settings.log_ir = true;
    } else if (word == "tileir") {
      settings.log_lowered_ir = true;
    } else if (word == "passes") {
      settings.log_passes = true;
    } else if (!word.empty()) {
      refuse("CUDA_TILE_LOGS", "CUTILEIR, TILEIR or PASSES, or several with commas between");
    }
  }
  return settings;
}

const cpu::DebugOptions& debug_options_requested() {
  static const cpu::DebugOptions debug{
      is_on("TILEWIRE_CHECK"),
      positive_number<std::uint64_t>("TILEWIRE_SEED", "a positive integer")};
  return debug;
}

bool portable_requested() { return is_on("TILEWIRE_PORTABLE"); }
bool system_scope_requested() { return is_on("TILEWIRE_SYSTEM_SCOPE"); }
bool multicast_forbidden() { return is_on("TILEWIRE_NO_MULTICAST"); }
bool unmapped_peers_requested() { return is_on("TILEWIRE_UNMAPPED_PEERS"); }

std::size_t team_heap_bytes() {
  return positive_number<std::size_t>("TILEWIRE_TEAM_HEAP_BYTES", "a positive number of bytes")
      .value_or(512 << 20);
}

double nvshmem_timeout_seconds() {
  constexpr double kLongest = 1e9;  // Kernels count its nanoseconds in 64 bits.
  return std::min(
      positive_number<double>("TILEWIRE_NVSHMEM_TIMEOUT", "a positive number of seconds")
          .value_or(60),
      kLongest);
}

}  // namespace tilewire::runtime
