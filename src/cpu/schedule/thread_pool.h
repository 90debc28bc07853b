#pragma once

namespace tilewire::cpu {

/// Those that the process may run on.
int usable_cores();

/// How many threads a launch may use, its caller included: one for each core, or
/// TILEWIRE_CPU_THREADS.
int thread_count();

/// Work that the process's spare threads may join. They start when first needed, and again in the
/// child of a fork. The owner must be able to do all the work alone, since they may all be busy.
class SharedWork {
 public:
  /// Lets up to `helpers` more threads call `help`.
  void offer(int helpers);
  /// Returns once no thread is in `help`, and none will enter it.
  void withdraw();

 protected:
  ~SharedWork() = default;

 private:
  friend class ThreadPool;

  /// Works until there is nothing more to do for now.
  virtual void help() noexcept = 0;

  bool offered_ = false;  // only the owner uses this; the pool's lock guards the others
  int wanted_ = 0;
  int helping_ = 0;
};

}  // namespace tilewire::cpu
