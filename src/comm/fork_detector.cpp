#include "comm/fork_detector.h"

#include <pthread.h>

namespace tilewire::comm {

int ForkDetector::forks() {
  static int count = 0;  // it changes only while the child has one thread
  [[maybe_unused]] static const int kRegistered = pthread_atfork(nullptr, nullptr, [] { ++count; });
  return count;
}

}  // namespace tilewire::comm
