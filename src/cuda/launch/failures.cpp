#include <array>
#include <bit>

#include "cuda/launch/interface.h"
#include "cuda/launch/invocation.h"
#include "support/format.h"

namespace tilewire::cuda {
namespace {

using device::Call;
using device::Collective;
using device::FailureKind;

std::uint64_t field(const Call& call, int first_bit, int end_bit) {
  return call.what % (std::uint64_t{1} << end_bit) >> first_bit;
}

std::uint64_t blocks_of(const Call& call) { return field(call, Call::kBlocksBit, Call::kBits); }

/// The call as the user wrote it, with the type of what each member sends another.
std::string spell(const Call& call) {
  static constexpr std::array kNames{"barrier",        "all_reduce", "broadcast", "all_gather",
                                     "reduce_scatter", "all_to_all", "exchange",  "unknown"};
  static constexpr std::array kReductions{"sum", "min", "max", "prod", "and", "or", "xor", ""};
  const auto collective = static_cast<Collective>(field(call, 0, Call::kTypeBit));
  if (collective == Collective::barrier) return "barrier()";
  ir::Shape shape;
  for (std::uint64_t rest = call.shape; rest != 0; rest >>= std::countr_zero(rest) + 1)
    shape.insert(shape.begin(), std::int64_t{1} << std::countr_zero(rest));
  const auto dtype =
      static_cast<DType>(field(call, Call::kTypeBit, Call::kReductionBit) % kDTypeCount);
  const bool takes_rows =
      collective == Collective::reduce_scatter || collective == Collective::all_to_all;
  std::string text = format("{}({}{}[{}]", kNames.at(static_cast<int>(collective)),
                            takes_rows ? "rows of " : "", name(dtype), join(shape));
  if (collective == Collective::all_reduce || collective == Collective::reduce_scatter)
    text += format(", op='{}'", kReductions.at(field(call, Call::kReductionBit, Call::kRootBit)));
  if (collective == Collective::broadcast)
    text += format(", root={}", field(call, Call::kRootBit, Call::kBlocksBit));
  return text + ")";
}

std::string describe_mismatch(const device::Failure& failure, int pe) {
  const std::string ours = spell(failure.ours);
  const std::string theirs = spell(failure.theirs);
  if (ours != theirs)
    return format("PE {} is in {}, but PE {} is in {}", pe, ours, failure.other_pe, theirs);
  if (((blocks_of(failure.ours) | blocks_of(failure.theirs)) & Call::kHashedGrid) != 0) {
    return format("{} needs equal grids, but those of PE {} and PE {} differ", ours, pe,
                  failure.other_pe);
  }
  return format("{} needs equal grids, but the block count of PE {} is {} and that of PE {} is {}",
                ours, pe, blocks_of(failure.ours), failure.other_pe, blocks_of(failure.theirs));
}

}  // namespace

Error explain(const Program& program, const device::Failure& failure, int pe, double timeout_s) {
  static constexpr std::array kComparisons{">=", ">", "<=", "<", "==", "!="};
  const Interface::Site& site = program.interface->sites.at(failure.site);
  const auto error = [&](const std::string& what, ErrorKind kind = ErrorKind::comm) {
    const std::string place =
        site.location ? format(", at {}:{}", site.location->file, site.location->line) : "";
    return Error(kind, format("PE {}, block ({}){}: {}", pe, join(failure.block), place, what),
                 site.location);
  };
  const auto timeout = [&](const std::string& what) {
    return error(format("timed out after {:g} s {}", timeout_s, what), ErrorKind::comm_timeout);
  };
  const std::string condition =
      format("{} {}, and saw {}", kComparisons.at(static_cast<int>(site.compare)), failure.awaited,
             failure.seen);
  switch (failure.kind) {
    case FailureKind::wait_timeout:
      return timeout(format("waiting for {}[{}] {}", site.array, failure.index, condition));
    case FailureKind::wait_any_timeout:
      return timeout(format("waiting for any of the {} flags of {} {} in the first", failure.index,
                            site.array, condition));
    case FailureKind::collective_timeout:
      return timeout(
          format("waiting for PE {} to reach {}", failure.other_pe, spell(failure.ours)));
    case FailureKind::slot_timeout:
      return timeout(
          format("waiting for block number {} to finish its collectives", failure.index));
    case FailureKind::loop_timeout: return timeout("in a loop that polls memory");
    case FailureKind::collective_mismatch:
      return error("the PEs disagree on a collective: " + describe_mismatch(failure, pe));
    case FailureKind::pe_out_of_range:
      return error(format("pe {} is out of range: the PEs are 0 to {}", failure.other_pe,
                          failure.awaited - 1));
    case FailureKind::no_copy:
      return error(format("PE {} has no copy of '{}': it is outside the team that allocated it",
                          failure.other_pe, site.array));
    case FailureKind::flag_out_of_range:
      return error(format("flag index {} is out of range: axis {} of {} has {} elements",
                          failure.index, failure.seen, site.array, failure.awaited));
    case FailureKind::second_arrive:
      return error("arrive() was called again before await_arrivals()");
    case FailureKind::await_without_arrive:
      return error("await_arrivals() has no arrive() before it");
    case FailureKind::assertion:
      return error("assertion failed" + (site.text.empty() ? "" : ": " + site.text),
                   ErrorKind::runtime);
    case FailureKind::check: return error(site.text, ErrorKind::runtime);
    case FailureKind::none: break;
  }
  return error("a kernel recorded a failure of no known kind", ErrorKind::internal);
}

}  // namespace tilewire::cuda
