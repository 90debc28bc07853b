#pragma once

#include "cpu/checker/history.h"

namespace tilewire::cpu::check {

AccessKind kind_of(const Site& access);

NamedArray name_array(std::int32_t parameter, std::string name, const tilewire::ArrayView& view);
std::vector<NamedArray> name_arrays(const Code& code, std::span<const ir::Argument> arguments);

/// The memory of the arguments that are not symmetric. Only this launch can race on it, so it is
/// watched for this launch alone, and only as closely as the kernel's accesses call for.
WatchedMemory watch_private_memory(History& history, const Launch& launch);

}  // namespace tilewire::cpu::check
