#pragma once

#include <string>
#include <string_view>

#include "ir/ir.h"

/// The text form of the IR; docs/ir.md has its grammar. Printing what was parsed gives the same
/// text.
///
///     tilewire-ir 1
///
///     kernel twice(
///       %x: array<float32, 1> aligned unit_strides=(0),
///     ) @4 {
///       %0: int32 = constant value=0 @5
///       %t: float32[64] = load %x, %0 padding=zero @5
///       %t.1: float32[64] = add %t, %t @6
///       store %x, %0, %t.1 @7
///       yield
///     }
///
///     @4 = "twice.py" 4:0-7:22 in twice
///     ...
namespace tilewire::ir {

inline constexpr int kTextVersion = 1;

std::string to_text(const Type& type);

/// Also prints a kernel that the verifier would refuse, so that it can be looked at.
std::string to_text(const Kernel& kernel);

/// Reads and verifies a kernel. Throws a syntax error that names the line and column of the text.
Kernel parse(std::string_view text);

}  // namespace tilewire::ir
