#include "comm/examined_world.h"

#include "comm/host_world.h"
#include "cpu/checker/checker.h"
#include "cpu/debug_state.h"

namespace tilewire::comm {
namespace {

/// Tells the checker what PEs do outside their kernels.
class CheckedWorld final : public HostWorld {
 public:
  CheckedWorld(std::unique_ptr<Rendezvous> rendezvous, cpu::DebugOptions debug,
               std::function<Location()> host_line)
      : HostWorld(std::move(rendezvous)),
        checker_(*threads().examine(debug).checker()),
        host_line_(std::move(host_line)) {}

  void read(int pe, const ArrayView& from, std::byte* to) override {
    note_copy(pe, from, false);
    HostWorld::read(pe, from, to);
  }

  void write(int pe, const ArrayView& to, const std::byte* from) override {
    note_copy(pe, to, true);
    HostWorld::write(pe, to, from);
  }

  void zero(int pe, std::byte* address, std::size_t bytes) override {
    const std::array shape{static_cast<std::int64_t>(bytes)};
    const std::array strides{std::int64_t{1}};
    note_copy(pe, {.data = address, .dtype = DType::uint8, .shape = shape, .strides = strides},
              true);
    HostWorld::zero(pe, address, bytes);
  }

  /// A PE's last signals may show that an earlier wait acquired less than it seemed to.
  void leave(int pe) noexcept override {
    try {
      if (!failure()) checker_.review();
    } catch (...) {
      unreported_ = true;
      fail(pe, std::current_exception());
    }
    HostWorld::leave(pe);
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

  Offer allocate_memory(int pe, std::size_t bytes) override {
    Offer offer = HostWorld::allocate_memory(pe, bytes);
    checker_.watch(offer.memory, bytes, true);
    return offer;
  }

  std::vector<std::shared_ptr<std::byte>> map_buffers(const Team& team, const std::string& call,
                                                      Extent mine) override {
    checker_.watch({registrations_, mine.start}, mine.bytes, false);
    return HostWorld::map_buffers(team, call, mine);
  }

  std::vector<std::string> meet(const Team& team, const std::string& what,
                                std::string bytes) override {
    throw_if_failed(team.pe);
    ending_world_on_error(team.pe, [&] { checker_.arrive(team.pe, team); });
    std::vector<std::string> gathered = HostWorld::meet(team, what, std::move(bytes));
    checker_.depart(team.pe);
    return gathered;
  }

  cpu::check::Checker& checker_;
  const std::function<Location()> host_line_;
  /// Stands for the owners of registered buffers, which stay symmetric as long as the world.
  const std::shared_ptr<void> registrations_ = std::make_shared<char>();
  std::atomic<bool> unreported_ = false;
};

}  // namespace

std::shared_ptr<World> make_examined_world(int n_pes, double timeout_seconds,
                                           cpu::DebugOptions debug,
                                           std::function<Location()> host_line) {
  if (debug.check) {
    return std::make_shared<CheckedWorld>(make_thread_rendezvous(n_pes, timeout_seconds), debug,
                                          std::move(host_line));
  }
  std::shared_ptr<World> world = make_host_world(n_pes, timeout_seconds);
  world->threads().examine(debug);
  return world;
}

}  // namespace tilewire::comm
