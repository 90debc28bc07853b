#pragma once

#include "cpu/checker/history.h"

namespace tilewire::cpu::check {

/// Turns the steps of one launch into accesses, releases and acquires.
std::unique_ptr<Monitor> make_launch_check(History& history, const LaunchContext& launch,
                                           std::shared_ptr<const Code> code,
                                           std::span<const ir::Argument> arguments);

}  // namespace tilewire::cpu::check
