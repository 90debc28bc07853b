#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "tilewire/array_ref.h"

/// The host's side of communication: worlds, teams and symmetric arrays.
namespace tilewire {

namespace comm {
class World;
struct Team;
}  // namespace comm
namespace runtime {
class Workspace;
}
namespace api {
struct MadeChannel;
struct Worlds;
enum class Takes : std::uint8_t;
}  // namespace api

/// This PE's copy of an array that every member of a team has. The memory is reclaimed at a later
/// collective allocation, once every member has dropped its copies of this object.
class SymmetricArray : public ArrayRef {
 public:
  /// A host copy in row-major order, after all that this PE has launched. `T` is the C++ type of
  /// the dtype, or for a dtype that has none, any type of its width.
  template <class T>
  [[nodiscard]] std::vector<T> to_vector() const {
    std::vector<T> values(size());
    require_elements(dtype_like<T>(), sizeof(T), values.size());
    read(values.data());
    return values;
  }

  /// Refills this PE's copy, after all that it has launched.
  template <std::ranges::contiguous_range Values>
  void copy_from(const Values& values) const {
    using T = std::ranges::range_value_t<Values>;
    require_elements(dtype_like<T>(), sizeof(T), std::ranges::size(values));
    write(std::ranges::data(values));
  }

 private:
  friend class Team;

  SymmetricArray(ArrayRef array, std::shared_ptr<comm::World> world, int pe,
                 std::shared_ptr<const void> memory)
      : ArrayRef(std::move(array)), world_(std::move(world)), pe_(pe), memory_(std::move(memory)) {}

  template <class T>
  static std::optional<DType> dtype_like() {
    static_assert(std::is_trivially_copyable_v<T>);
    if constexpr (Number<T>) return dtype_of<T>();
    return std::nullopt;
  }
  void require_elements(std::optional<DType> dtype, std::size_t width, std::size_t count) const;
  void read(void* to) const;
  void write(const void* from) const;

  std::shared_ptr<comm::World> world_;
  int pe_;
  std::shared_ptr<const void> memory_;
};

/// The argument for a kernel's parameter of channels.h. It does not keep a shard alive.
class Channel {
 public:
  [[nodiscard]] const api::MadeChannel& made() const { return *made_; }

 private:
  friend class Team;

  explicit Channel(std::shared_ptr<const api::MadeChannel> made) : made_(std::move(made)) {}

  std::shared_ptr<const api::MadeChannel> made_;
};

class SumChannel : public Channel {
 public:
  /// The number of tiles of all owners: the grid for `tile_order`.
  [[nodiscard]] std::int64_t tiles() const;

 private:
  friend class Team;

  explicit SumChannel(Channel channel) : Channel(std::move(channel)) {}
};

struct SumOptions {
  /// `tile_order` finishes so many rows of every owner before it begins the next.
  std::optional<std::int64_t> round_rows{};
  std::string name{};
};

struct MessageArray {
  Shape shape;
  DType dtype;
};

struct QueueOptions {
  /// There is room for so many messages. It must be given.
  std::int64_t slots = 0;
  /// The calls of `send` or `forward` that make up a message.
  std::int64_t writers = 1;
  /// The calls of `release` that free its slot.
  std::int64_t readers = 1;
  /// Messages go to the member so many places on.
  std::int64_t shift = 1;
  std::string name{};
};

/// One PE's handle on evenly spaced PEs of its world. It belongs to that PE's thread, and can be a
/// kernel's argument. Every member makes the collective calls in the same order.
class Team {
 public:
  [[nodiscard]] int my_pe() const;
  [[nodiscard]] int n_pes() const;
  [[nodiscard]] Device device() const;
  /// The stream to launch on; null on the CPU.
  [[nodiscard]] Stream stream() const;
  /// The number in `other` of this team's member `pe`, or -1 if either team lacks it.
  [[nodiscard]] int translate(int pe, const Team& other) const;

  /// Waits for all that this PE has launched, and throws what its kernels reported.
  void synchronize() const;

  // The rest are collective.

  /// On the stream: what any member launched before is complete and visible after.
  void barrier() const;
  /// Nothing on a PE outside.
  [[nodiscard]] std::optional<Team> split(int start, int stride, int size) const;
  /// Lays the members out in rows of `x`, and gives this PE's row and column.
  [[nodiscard]] std::pair<Team, Team> split_2d(int x) const;

  [[nodiscard]] SymmetricArray empty(const Shape& shape, DType dtype) const;
  [[nodiscard]] SymmetricArray zeros(const Shape& shape, DType dtype) const;
  /// With this PE's `values`, which are as for `SymmetricArray::copy_from`.
  template <std::ranges::contiguous_range Values>
  [[nodiscard]] SymmetricArray array(const Values& values, const Shape& shape, DType dtype) const {
    return allocate(shape, dtype, [&](const SymmetricArray& made) { made.copy_from(values); });
  }

  // Channels. Two of one kind in one launch need different names.

  /// The members' shards, as one matrix.
  [[nodiscard]] Channel gathered(const ArrayRef& shard, const std::string& name = "") const;
  /// A matrix that the blocks store.
  [[nodiscard]] Channel gathered(const Shape& shape, DType dtype,
                                 const std::string& name = "") const;
  /// Sums, for each member, a matrix of `shape` from every member. The parts travel in `dtype`, a
  /// `tile` at a time.
  [[nodiscard]] SumChannel scattered_sum(const Shape& shape, DType dtype, const Shape& tile,
                                         const SumOptions& options = {}) const;
  [[nodiscard]] Channel queue(const std::vector<MessageArray>& arrays,
                              const QueueOptions& options) const;
  [[nodiscard]] Channel counters(std::int64_t count, const std::string& name = "") const;

 protected:
  Team(std::shared_ptr<comm::World> world, std::shared_ptr<const comm::Team> team)
      : world_(std::move(world)), team_(std::move(team)) {}

 private:
  friend api::Worlds;

  using Workspaces =
      std::map<std::pair<api::Takes, std::string>, std::shared_ptr<runtime::Workspace>>;

  /// Throws unless the calling thread is this handle's PE.
  [[nodiscard]] const comm::Team& own() const;
  SymmetricArray allocate(const Shape& shape, DType dtype,
                          const std::function<void(const SymmetricArray&)>& fill,
                          const std::string& purpose = "") const;
  template <class Make>
  Channel channel(api::Takes kind, const std::string& name, const Make& make,
                  const std::optional<ArrayRef>& shard = std::nullopt) const;

  std::shared_ptr<comm::World> world_;
  std::shared_ptr<const comm::Team> team_;
  std::shared_ptr<Workspaces> workspaces_ = std::make_shared<Workspaces>();  // copies share them
};

/// The team of all PEs.
class World : public Team {
  friend api::Worlds;
  using Team::Team;
};

enum class Backend : std::uint8_t { any, cpu, cuda };

struct WorldOptions {
  /// Zero stands for the number of GPUs, and no fewer than 2. A launcher overrides it.
  int n_pes = 0;
  /// `any` is the GPU if there is one.
  Backend backend = Backend::any;
  /// Bounds each wait.
  double timeout_seconds = 60;
  /// Looks for races, on the CPU.
  bool check = false;
  /// Shuffles the run, unless it is zero.
  std::uint64_t seed = 0;
};

/// Calls `main` once for each PE, each on a thread. Under mpirun or srun this process is one PE
/// instead. The first PE to throw stops the others at their next call, and `run` throws the same.
void run(const std::function<void(const World&)>& main, const WorldOptions& options = {});

}  // namespace tilewire
