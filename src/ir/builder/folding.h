#pragma once

#include <optional>

#include "ir/builder/operand.h"

/// Arithmetic on constants.
namespace tilewire::ir::build {

/// Two loose constants combine as Python's numbers do, exactly, and give a loose one.
Operand fold_loose(OpCode code, const Operand& x, const Operand& y, bool propagate_nan);

/// Two strict constants of one dtype combine as the IR's operation does, but an integer that
/// overflows is an error. Gives nothing unless both are constants.
std::optional<Operand> fold_strict(OpCode code, const Operand& x, const Operand& y,
                                   bool propagate_nan);

/// The add, sub or mul of two strict integer constants of one dtype, modulo its range.
Operand fold_wrapping(OpCode code, const Operand& x, const Operand& y);

bool fold_comparison(Compare how, const Number& x, const Number& y);

}  // namespace tilewire::ir::build
