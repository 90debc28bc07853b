#pragma once

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

namespace tilewire::runtime {

/// Writes files, each a relative path and a content, to a new folder in `parent` that only this
/// user can read. Returns a sentence that says where, or that it could not.
std::string write_crash_dump(const std::filesystem::path& parent,
                             const std::vector<std::pair<std::string, std::string>>& files);

}  // namespace tilewire::runtime
