#include "api/kernel_code.h"
#include "api/worlds.h"
#include "driver/gpu.h"
#include "ir/builder/operand.h"
#include "ir/text.h"
#include "support/float_formats.h"
#include "support/format.h"

namespace tilewire {
namespace {

using runtime::Place;
using Kind = ir::Type::Kind;

template <class T>
const T& expect(const Argument& given, const char* what) {
  if (const T* value = std::get_if<T>(&given.value())) return *value;
  throw Error(ErrorKind::argument_type, format("it must be {}", what));
}

std::uint64_t bits_of(const Argument::Scalar& scalar, DType dtype) {
  if (is_float(dtype)) return encode_float(scalar.real, dtype);
  if (is_float(scalar.dtype)) {
    throw Error(ErrorKind::argument_type, format("it must be an integer for {}", name(dtype)));
  }
  const auto bits = static_cast<std::uint64_t>(scalar.integer);
  using ir::build::Integer;
  if (!ir::build::fits(is_signed_integer(scalar.dtype) ? Integer{scalar.integer} : Integer{bits},
                       dtype)) {
    throw Error(ErrorKind::argument_overflow, format("it does not fit {}", name(dtype)));
  }
  return bits;
}

/// With no arrays it is the PE's device, or else the stream decides.
Place place_for(const std::vector<Argument>& arguments, Stream stream) {
  for (const Argument& argument : arguments) {
    if (const auto* array = std::get_if<ArrayRef>(&argument.value()))
      return Place::on(array->device());
    const auto* list = std::get_if<std::span<const ArrayRef>>(&argument.value());
    if (list != nullptr && !list->empty()) return Place::on(list->front().device());
  }
  if (const comm::Pe pe = comm::current_pe(); pe.world)
    return Place::on(pe.world->device(pe.index));
  return Place::on(stream != nullptr ? Device{driver::current_gpu()} : Device{});
}

api::KernelCode::Setting setting_of(const Place& place) {
  return {place.target(), place.pe.world_size()};
}

}  // namespace

ArrayView api::view_of(const ArrayRef& array) {
  return {static_cast<std::byte*>(array.data()),
          array.dtype(),
          array.device(),
          array.is_read_only(),
          array.shape(),
          array.strides()};
}

runtime::ArraySignature api::bind(runtime::Arguments& bound, const Argument& given, Kind kind,
                                  DType index_dtype, std::optional<DType> scalar_dtype) {
  if (kind == Kind::array)
    return bound.add_array(view_of(expect<ArrayRef>(given, "an array")), {index_dtype});
  if (kind == Kind::list) {
    std::vector<ArrayView> views;
    for (const ArrayRef& array : expect<std::span<const ArrayRef>>(given, "a vector of arrays"))
      views.push_back(view_of(array));
    return bound.add_list(views, {index_dtype});
  }
  if (kind == Kind::team) {
    bound.add_team(own_team(*expect<const Team*>(given, "a team")));
    return {};
  }
  const auto& scalar = expect<Argument::Scalar>(given, "a number");
  const DType dtype = scalar_dtype.value_or(scalar.dtype);
  bound.add_scalar(dtype, bits_of(scalar, dtype));
  return {dtype};
}

Error api::about_argument(const Error& error, const std::string& argument,
                          const std::string& kernel) {
  return {error.kind(),
          format("Invalid argument \"{}\" of {}(): {}", argument, kernel, error.what())};
}

void Kernel::launch(Stream stream, Grid grid, const std::vector<Argument>& arguments) const {
  const ir::Grid extents = {runtime::grid_extent(0, grid.x), runtime::grid_extent(1, grid.y),
                            runtime::grid_extent(2, grid.z)};
  const Place place = place_for(arguments, stream);
  std::optional<runtime::Arguments> bound;
  const auto variant = code_->variant_for(arguments, setting_of(place), bound);
  runtime::launch(*variant, place, *bound, extents,
                  {.stream = static_cast<driver::Stream>(stream)});
}

std::int64_t Kernel::prepare(const std::vector<Argument>& arguments) const {
  const Place place = place_for(arguments, nullptr);
  std::optional<runtime::Arguments> bound;
  return runtime::prepare(*code_->variant_for(arguments, setting_of(place), bound), place);
}

Inspection Kernel::inspect(const std::vector<Argument>& arguments, const std::string& arch) const {
  const cuda::Target target = runtime::target_in_world(arch);
  std::optional<runtime::Arguments> bound;
  const auto variant = code_->variant_for(arguments, {target, target.n_pes}, bound);
  const cuda::Program& program = *variant->gpu_program;
  Inspection found{ir::to_text(variant->kernel), program.source,
                   program.binary.ptx,           program.registers,
                   program.spilled_bytes,        program.shared_bytes};
  for (const auto& [line, text] : program.remarks) {
    found.remarks.push_back(line ? format("{}:{}: {}", line->file, line->line, text) : text);
  }
  return found;
}

}  // namespace tilewire
