#include <cstdint>
#include <cstdlib>

#include "ir/text.h"

/// Any text is either refused with a syntax error, or is a kernel whose text round-trips.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace tilewire;
  std::string text;
  try {
    text = ir::to_text(ir::parse({reinterpret_cast<const char*>(data), size}));
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::syntax) throw;
    return 0;
  }
  if (ir::to_text(ir::parse(text)) != text) std::abort();
  return 0;
}
