#pragma once

#include <string_view>

#include "ir/ir.h"

namespace tilewire::ir {

/// Checks the operands, results, regions and attribute values of one operation against its row in
/// ops.def. Terminators are checked against the operation that they hand their operands to.
/// `members` is the size of its team or world.
void check_signature(const Op& op, int members);

/// Throws the verifier's error for `op` unless `condition` holds.
void require(bool condition, const Op& op, std::string_view expectation);

}  // namespace tilewire::ir
