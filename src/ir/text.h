#pragma once

#include <string>
#include <string_view>

#include "ir/ir.h"

/// The text form of the IR. Printing what was parsed gives the same text.
namespace tilewire::ir {

std::string to_text(const Type& type);
std::string to_text(const Kernel& kernel);

/// Reads and verifies a kernel. Throws a syntax error that names the line and column of the text.
Kernel parse(std::string_view text);

}  // namespace tilewire::ir
