#include "machine/fault.h"

#include <cstdarg>
#include <cstdio>

#include "machine/block.h"

namespace host_gpu {

std::string text(const char* format, ...) {
  char buffer[2048];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(buffer, sizeof buffer, format, arguments);
  va_end(arguments);
  return buffer;
}

void fault(const std::string& message, int result) {
  if (running == nullptr) throw Fault{result, message};
  throw Fault{result, text("thread %u: ", running->index) + message +
                          running->block->grid.kernel->trace(__builtin_frame_address(0))};
}

}  // namespace host_gpu
