#include "driver/linker.h"

#include <utility>

#include "driver/search.h"
#include "support/format.h"
#include "tilewire/error.h"

namespace tilewire::driver {
namespace {

Linker resolve_linker(void* library) {
  Linker table;
#define TILEWIRE_FUNCTION(member, symbol, parameters) resolve(library, table.member);
#include "driver/libnvjitlink.def"
#undef TILEWIRE_FUNCTION
  // The first releases cannot tell their version.
  if (table.version.address) table.version(&table.major, &table.minor);
  table.path = path_of(reinterpret_cast<void*>(table.version.address));
  return table;
}

Linker load_linker() {
  if (void* chosen = open_chosen("TILEWIRE_LIBNVJITLINK")) return resolve_linker(chosen);
  const int major = nvrtc().major;
  const int minor = nvrtc().minor;
  // It cannot read the LTO-IR of a later NVRTC.
  const auto is_new_enough = [&](void* library) {
    return std::cmp_greater_equal(resolve_linker(library).minor, minor);
  };
  const std::string file = format("libnvJitLink.so.{}", major);
  if (void* library = open_first(cuda_homes(major, "nvjitlink"), file, is_new_enough))
    return resolve_linker(library);
  throw Error(ErrorKind::runtime,
              format("No nvJitLink as new as NVRTC {0}.{1} was found: run `pip install "
                     "'{2}>={0}.{1}'`, or set TILEWIRE_LIBNVJITLINK to the path of one",
                     major, minor, wheel_name("nvjitlink", major)));
}

}  // namespace

std::string nvshmem_extra() { return format("tilewire[nvshmem-cu{}]", nvrtc().major); }

const Linker& linker() {
  // A compile may outlast `main`, so it is never destroyed.
  static const Linker& table = *new Linker(load_linker());
  return table;
}

}  // namespace tilewire::driver
