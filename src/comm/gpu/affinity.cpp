#include "comm/gpu/affinity.h"

#include <sched.h>

#include <cstring>
#include <fstream>
#include <thread>

namespace tilewire::comm {
namespace {

/// Reads a list such as "0-23,48-71".
cpu_set_t read_processors(const std::filesystem::path& file) {
  cpu_set_t processors{};
  std::ifstream text(file);
  for (unsigned first = 0; text >> first; text.ignore()) {
    unsigned last = first;
    if (text.peek() == '-') text.ignore() >> last;
    for (; first <= last && first < CPU_SETSIZE; ++first) CPU_SET(first, &processors);
  }
  return processors;
}

/// All that the process's control group allows: what a thread gets when it asks for every one.
cpu_set_t allowed_processors() {
  cpu_set_t allowed{};
  std::thread([&] {
    std::memset(&allowed, 0xff, sizeof(allowed));
    sched_setaffinity(0, sizeof(allowed), &allowed);
    sched_getaffinity(0, sizeof(allowed), &allowed);
  }).join();
  return allowed;
}

}  // namespace

bool pin_process_near(const std::filesystem::path& device) {
  cpu_set_t present{};
  if (sched_getaffinity(0, sizeof(present), &present) != 0) return false;
  const cpu_set_t allowed = allowed_processors();
  cpu_set_t near = read_processors(device / "local_cpulist");
  CPU_AND(&near, &near, &present);
  if (!CPU_EQUAL(&present, &allowed) || CPU_COUNT(&near) == 0 || CPU_EQUAL(&near, &present)) {
    return false;
  }
  std::error_code ignored;
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task", ignored)) {
    sched_setaffinity(std::stoi(thread.path().filename()), sizeof(near), &near);
  }
  return true;
}

}  // namespace tilewire::comm
