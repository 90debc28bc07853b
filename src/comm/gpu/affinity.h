#pragma once

#include <filesystem>

namespace tilewire::comm {

/// Confines this process to the processors near a PCI device, given as its folder in sysfs, so that
/// its pinned memory and its doorbell writes stay on one NUMA node. It does nothing if a launcher
/// or the user has confined the process already, or if the folder does not say. Tells if it did.
bool pin_process_near(const std::filesystem::path& device);

}  // namespace tilewire::comm
