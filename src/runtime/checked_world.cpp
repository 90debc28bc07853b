#include "runtime/checked_world.h"

#include "cpu/checker/checker.h"
#include "cpu/debug_state.h"

namespace tilewire::runtime {
namespace {

/// Tells the checker which memory is symmetric.
class CheckedAllocator final : public comm::HostAllocator {
 public:
  explicit CheckedAllocator(cpu::check::Checker& checker) : checker_(checker) {}

  comm::ExportedMemory allocate(std::size_t bytes) override {
    comm::ExportedMemory exported = HostAllocator::allocate(bytes);
    checker_.watch(exported.memory, bytes, true);
    return exported;
  }

  void admit_local_buffer(const comm::Team& /*team*/, const std::string& /*call*/,
                          Extent mine) override {
    checker_.watch({registrations_, mine.start}, mine.bytes, false);
  }

 private:
  cpu::check::Checker& checker_;
  /// Stands for the owners of registered buffers, which stay symmetric as long as the world.
  const std::shared_ptr<void> registrations_ = std::make_shared<char>();
};

/// Tells the checker what PEs do outside their kernels.
class CheckedWorld final : public CpuWorld {
 public:
  CheckedWorld(std::unique_ptr<sync::Rendezvous> threads, std::optional<std::uint64_t> seed,
               std::function<Location()> host_line)
      : CpuWorld(std::move(threads), {.check = true, .seed = seed}),
        checker_(*state().debug_state->checker()),
        host_line_(std::move(host_line)) {}

  void read(int pe, const ArrayView& from, std::byte* to) override {
    note_copy(pe, from, false);
    CpuWorld::read(pe, from, to);
  }

  void write(int pe, const ArrayView& to, const std::byte* from) override {
    note_copy(pe, to, true);
    CpuWorld::write(pe, to, from);
  }

  void zero(int pe, std::byte* address, std::size_t bytes) override {
    const std::array shape{static_cast<std::int64_t>(bytes)};
    const std::array strides{std::int64_t{1}};
    note_copy(pe, {.data = address, .dtype = DType::uint8, .shape = shape, .strides = strides},
              true);
    CpuWorld::zero(pe, address, bytes);
  }

  /// A PE's last signals may show that an earlier wait acquired less than it seemed to.
  void leave(int pe) noexcept override {
    try {
      if (!failure()) checker_.review();
    } catch (...) {
      unreported_ = true;
      fail(pe, std::current_exception());
    }
    CpuWorld::leave(pe);
  }

  [[nodiscard]] bool has_unreported_failure() const override { return unreported_; }

 private:
  void note_copy(int pe, const ArrayView& view, bool writes) {
    if (closed()) return;
    throw_if_failed(pe);
    ending_world_on_error(
        pe, [&] { checker_.copy_on_host(pe, view, writes, host_line_ ? host_line_() : nullptr); });
  }

  /// A race leaves the checker's history incomplete, so a program cannot catch it and go on.
  template <class Call>
  void ending_world_on_error(int pe, Call call) {
    try {
      call();
    } catch (...) {
      fail(pe, std::current_exception());
      throw;
    }
  }

  std::unique_ptr<comm::Allocator> attach(const comm::Team& /*everyone*/) override {
    return std::make_unique<CheckedAllocator>(checker_);
  }

  std::vector<std::string> all_gather(const comm::Team& team, const std::string& what,
                                      std::string bytes) override {
    throw_if_failed(team.pe);
    ending_world_on_error(team.pe, [&] { checker_.arrive(team.pe, team); });
    std::vector<std::string> gathered = CpuWorld::all_gather(team, what, std::move(bytes));
    checker_.depart(team.pe);
    return gathered;
  }

  cpu::check::Checker& checker_;
  const std::function<Location()> host_line_;
  std::atomic<bool> unreported_ = false;
};

}  // namespace

std::shared_ptr<CpuWorld> make_checked_world(std::unique_ptr<sync::Rendezvous> threads,
                                             std::optional<std::uint64_t> seed,
                                             std::function<Location()> host_line) {
  return std::make_shared<CheckedWorld>(std::move(threads), seed, std::move(host_line));
}

}  // namespace tilewire::runtime
