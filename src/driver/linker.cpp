#include "driver/linker.h"

#include "driver/search.h"
#include "support/format.h"
#include "tilewire/error.h"

namespace tilewire::driver {
namespace {

Linker load_linker() {
  const int major = nvrtc().major;
  void* library = open_chosen("TILEWIRE_LIBNVJITLINK");
  if (!library)
    library = open_first(cuda_homes(major, "nvjitlink"), format("libnvJitLink.so.{}", major));
  if (!library) {
    throw Error(ErrorKind::runtime,
                format("nvJitLink {} was not found: run `pip install nvidia-nvjitlink{}`, or set "
                       "TILEWIRE_LIBNVJITLINK to its path",
                       major, major == 12 ? "-cu12" : ""));
  }
  Linker table;
#define TILEWIRE_FUNCTION(member, symbol, parameters) resolve(library, table.member);
#include "driver/libnvjitlink.def"
#undef TILEWIRE_FUNCTION
  table.version(&table.major, &table.minor);
  table.path = path_of(reinterpret_cast<void*>(table.version.address));
  return table;
}

}  // namespace

const Linker& linker() {
  // A compile may outlast `main`, so it is never destroyed.
  static const Linker& table = *new Linker(load_linker());
  return table;
}

}  // namespace tilewire::driver
