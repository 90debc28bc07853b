#include "api/kernel_code.h"
#include "api/worlds.h"
#include "comm/gpu/gpu_world.h"
#include "support/format.h"

namespace tilewire {

namespace api {

/// The way in to a `Team` for the rest of this folder.
struct Worlds {
  static const comm::Team& own(const Team& team) { return team.own(); }
  static World wrap(std::shared_ptr<comm::World> world, std::shared_ptr<const comm::Team> team) {
    return {std::move(world), std::move(team)};
  }
};

const comm::Team& own_team(const Team& team) { return Worlds::own(team); }

World enter_world(const std::shared_ptr<comm::World>& world, int pe) {
  return Worlds::wrap(world, world->enter(pe));
}

}  // namespace api

void SymmetricArray::require_elements(std::optional<DType> given, std::size_t width,
                                      std::size_t count) const {
  const bool has_cpp_type =
      !is_float(dtype()) || dtype() == DType::float32 || dtype() == DType::float64;
  if (std::cmp_not_equal(width, byte_width(dtype())) ||
      (has_cpp_type && given && given != dtype())) {
    throw Error(ErrorKind::argument_type,
                format("The array holds {}, and not {}", name(dtype()),
                       given ? std::string(name(*given)) : format("values of {} bytes", width)));
  }
  if (std::cmp_not_equal(count, size())) {
    throw Error(ErrorKind::argument_value,
                format("{} values do not fill the shape ({})", count, join(shape())));
  }
}

void SymmetricArray::read(void* to) const {
  world_->read(pe_, api::view_of(*this), static_cast<std::byte*>(to));
}
void SymmetricArray::write(const void* from) const {
  world_->write(pe_, api::view_of(*this), static_cast<const std::byte*>(from));
}

const comm::Team& Team::own() const {
  const comm::Pe pe = comm::current_pe();
  if (pe.world == world_.get() && pe.index == team_->pe) return *team_;
  throw Error(
      ErrorKind::comm,
      format("PE {}: a world and its teams can only be used by their own PE's thread, inside run()",
             team_->pe));
}

int Team::my_pe() const { return team_->rank(); }
int Team::n_pes() const { return team_->size; }
Device Team::device() const { return world_->device(own().pe); }

Stream Team::stream() const {
  return device().is_gpu() ? static_cast<const comm::GpuWorld&>(*world_).stream(team_->pe)
                           : nullptr;
}

int Team::translate(int pe, const Team& other) const {
  if (other.world_ != world_)
    throw Error(ErrorKind::comm, "translate needs two teams of one world");
  return pe < 0 || pe >= n_pes() ? -1 : other.team_->members().rank_of(team_->members()[pe]);
}

void Team::synchronize() const { world_->synchronize(own().pe); }
void Team::barrier() const { world_->barrier(own()); }

std::optional<Team> Team::split(int start, int stride, int size) const {
  const std::string call = format("split({}, {}, {})", start, stride, size);
  if (size == 1) stride = 1;
  if (size < 1 || start < 0 || stride < 1 || start + std::int64_t{size - 1} * stride >= n_pes()) {
    throw Error(ErrorKind::argument_value,
                format("{} names no members of the PEs 0 to {}", call, n_pes() - 1));
  }
  const bool is_member = comm::Members{start, stride, size}.rank_of(my_pe()) >= 0;
  auto team = world_->teams(team_->pe).split(own(), call, is_member ? "member" : "");
  return team ? std::optional(Team(world_, std::move(team))) : std::nullopt;
}

std::pair<Team, Team> Team::split_2d(int x) const {
  if (x < 1)
    throw Error(ErrorKind::argument_value,
                format("split_2d needs rows of at least 1 PE, not {}", x));
  const auto split_by = [&](int colour) {
    return Team(world_, world_->teams(team_->pe).split(own(), format("split_2d({})", x),
                                                       std::to_string(colour)));
  };
  return {split_by(my_pe() / x), split_by(my_pe() % x)};
}

SymmetricArray Team::allocate(const Shape& shape, DType dtype,
                              const std::function<void(const SymmetricArray&)>& fill,
                              const std::string& purpose) const {
  const comm::Team& team = own();
  const auto at = [&](void* data, std::shared_ptr<const void> memory) {
    return SymmetricArray({data, dtype, shape, device()}, world_, team.pe, std::move(memory));
  };
  const std::size_t bytes = at(nullptr, nullptr).size() * byte_width(dtype);
  const auto allocation = world_->heap(team.pe).allocate(
      team, format("an allocation of shape ({}) and dtype {}{}", join(shape), name(dtype), purpose),
      bytes, [&](std::byte* memory) { fill(at(memory, nullptr)); });
  return at(allocation->data, allocation);
}

SymmetricArray Team::empty(const Shape& shape, DType dtype) const {
  return allocate(shape, dtype, [](const SymmetricArray&) {});
}

SymmetricArray Team::zeros(const Shape& shape, DType dtype) const {
  return allocate(shape, dtype, [&](const SymmetricArray& made) {
    world_->zero(team_->pe, static_cast<std::byte*>(made.data()), made.size() * byte_width(dtype));
  });
}

}  // namespace tilewire
