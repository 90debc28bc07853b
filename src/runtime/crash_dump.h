#pragma once

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

namespace tilewire::runtime {

/// Writes files, each a name of under 100 bytes and a content, to a new tar archive in `folder`.
/// Returns a sentence that says where, or that it could not.
std::string write_crash_dump(const std::filesystem::path& folder,
                             const std::vector<std::pair<std::string, std::string>>& files);

}  // namespace tilewire::runtime
