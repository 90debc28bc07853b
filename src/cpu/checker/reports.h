#pragma once

#include "cpu/checker/access.h"

/// The texts of the checker's findings. Each is an error of the kind `race`.
namespace tilewire::cpu::check {

/// `elements` are those of `newer`. It is `late` if only a later signal has shown the race.
Error race_report(const Access& older, const Access& newer, const Elements& elements, bool late);

/// For two signals of which one may wipe out the other.
Error lost_signal_report(const Access& older, const Access& newer, const Elements& flag);

Error unwritten_report(const Access& reader, const Elements& elements);

}  // namespace tilewire::cpu::check
