#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include "driver/gpu.h"
#include "driver/linker.h"
#include "driver/nvshmem.h"
#include "runtime/disk_cache.h"
#include "runtime/settings.h"

namespace nb = nanobind;
using namespace nb::literals;

void bind_environment(nb::module_& module) {
  using namespace tilewire;

  nb::class_<driver::GpuProperties>(module, "GpuProperties")
      .def_ro("name", &driver::GpuProperties::name)
      .def_ro("sm", &driver::GpuProperties::sm)
      .def_ro("sm_count", &driver::GpuProperties::sm_count);
  module.def("has_gpu", &driver::has_gpu);
  module.def("gpu_properties", &driver::gpu_properties, "gpu"_a);

  module.def("driver_version", [] {
    int version = 0;
    driver::cuda().version(&version);
    return std::tuple{version / 1000, version % 1000 / 10};
  });
  module.def("nvrtc_version", [] {
    const driver::Nvrtc& nvrtc = driver::nvrtc();
    return std::tuple{nvrtc.major, nvrtc.minor, nvrtc.path};
  });
  module.def(
      "nvshmem_version",
      [] {
        const driver::Nvshmem& nvshmem = driver::nvshmem();
        return std::tuple{nvshmem.version, nvshmem.path.string(), !nvshmem.device_library.empty()};
      },
      "Its version, its path, and whether it ships LTO-IR.");
  module.def("linker_version", [] {
    const driver::Linker& linker = driver::linker();
    return std::tuple{linker.major, linker.minor, linker.path};
  });
  module.def(
      "cache_folder",
      [] {
        const std::string path = runtime::Settings::from_environment().cache_folder;
        return nb::bytes(path.data(), path.size());
      },
      "Empty if the disk cache is off.");
  module.def(
      "is_cache_shared",
      [] {
        return runtime::PrivateFolder::is_shared(
            runtime::Settings::from_environment().cache_folder);
      },
      "Whether its group can write it. Raises the reason why it cannot be used, and changes "
      "nothing.");
  module.def("read_timings", [](const std::string& name) {
    const auto folder = runtime::DiskCache::open_timings(runtime::Settings::from_environment());
    const std::string text = folder ? folder->read(name).value_or("") : "";
    return nb::bytes(text.data(), text.size());
  });
  module.def("write_timings", [](const std::string& name, const std::string& text) {
    if (const auto folder = runtime::DiskCache::open_timings(runtime::Settings::from_environment()))
      folder->write(name, text);
  });
}
