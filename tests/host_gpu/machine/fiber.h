#pragma once

#include <cstddef>

namespace host_gpu {

/// A stack, and the place where its code stopped. Only the device's one host thread uses fibers.
class Fiber {
 public:
  /// The first `resume` calls `body`, which must never return.
  void prepare(std::size_t stack_bytes, void (*body)());
  Fiber() = default;
  Fiber(const Fiber&) = delete;
  ~Fiber();

  /// Runs the fiber until it calls `suspend`.
  void resume();
  void suspend();

  /// Of the call that suspended it. The chain of frames ends with a null.
  [[nodiscard]] const void* frame() const { return *static_cast<void**>(stack_pointer_); }

 private:
  std::byte* stack_ = nullptr;
  int size_class_ = 0;
  void* stack_pointer_ = nullptr;
};

}  // namespace host_gpu
