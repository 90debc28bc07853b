#include "cuda/launch/parameters.h"

#include "support/format.h"
#include "tilewire/device/abi.h"

namespace tilewire::cuda {
namespace {

struct Size {
  std::size_t bytes;
  std::size_t alignment = 8;
};

std::size_t copies_bytes(int count) { return sizeof(std::int64_t) * (count + 1); }

Size size_of(const ir::Type& type) {
  const auto width = [](DType dtype) { return static_cast<std::size_t>(byte_width(dtype)); };
  if (type.is_tile()) return {width(type.dtype), width(type.dtype)};
  if (type.is_team()) return {sizeof(device::Membership) + copies_bytes(type.members)};
  if (type.is_array()) return {sizeof(void*) + width(type.index_dtype) * 2 * type.rank};
  return {sizeof(void*) + sizeof(std::int32_t)};
}

Size size_of(const Interface& interface, Parameter parameter, std::size_t index) {
  switch (parameter) {
    case Parameter::argument: return size_of(interface.parameters[index]);
    case Parameter::grid: return {sizeof(device::Grid)};
    case Parameter::world: return {sizeof(device::World)};
    case Parameter::peers: return {sizeof(void*) + copies_bytes(interface.n_pes)};
    case Parameter::everyone: return size_of(ir::Type::team(interface.n_pes));
    case Parameter::network: return {sizeof(device::Network)};
    case Parameter::emulated_link:
      return {sizeof(device::LinkModel) + copies_bytes(interface.n_pes)};
    case Parameter::observation: return {sizeof(device::Observation)};
    case Parameter::tensor_map: return {sizeof(device::TensorMap), alignof(device::TensorMap)};
    case Parameter::map_slots: break;
  }
  return {sizeof(void*)};
}

}  // namespace

void check_parameter_bytes(const Interface& interface, const Location& kernel) {
  std::size_t used = 0;
  for_each_parameter(interface, [&](Parameter parameter, std::size_t index) {
    const auto [bytes, alignment] = size_of(interface, parameter, index);
    used = (used + alignment - 1) / alignment * alignment + bytes;
  });
  if (used <= kMostParameterBytes) return;
  throw Error(ErrorKind::unsupported,
              format("the arguments take {} bytes or more, and a GPU kernel's may take at most {}; "
                     "pass many arrays as a list, not as a tuple",
                     used, kMostParameterBytes),
              kernel);
}

}  // namespace tilewire::cuda
