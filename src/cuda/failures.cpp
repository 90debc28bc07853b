#include "cuda/element_bits.h"
#include "cuda/interface.h"
#include "cuda/invocation.h"
#include "support/format.h"

namespace tilewire::cuda {
namespace {

using device::FailureKind;

// A signature's fields, from the low end. The rest is a hash of the shape.
constexpr int kDTypeBits = 5;
constexpr int kCombineBits = 3;
constexpr int kSizeBits = 5;

}  // namespace

std::uint32_t collective_signature(const ir::Op& collective) {
  const ir::Type& tile = collective.result()->type;
  std::uint32_t signature = 1;
  for (const std::int64_t extent : tile.shape) signature = signature * 23 + log2_of(extent) + 1;
  signature = signature << kSizeBits | log2_of(tile.size());
  signature = signature << kCombineBits | collective.attrs.get<std::uint32_t>(ir::Attr::combine);
  return signature << kDTypeBits | static_cast<std::uint32_t>(tile.dtype);
}

std::string describe_signature(std::uint32_t signature) {
  const auto take = [&](int bits) {
    return std::exchange(signature, signature >> bits) & ((1U << bits) - 1);
  };
  const auto dtype = static_cast<DType>(take(kDTypeBits) % kDTypeCount);
  const std::string_view combine = ir::info(ir::Attr::combine).choices[take(kCombineBits)];
  return format("all_reduce ({}) of {} {} elements",
                combine == "add"   ? "sum"
                : combine == "mul" ? "prod"
                                   : combine,
                1U << take(kSizeBits), name(dtype));
}

Error explain(const Program& program, const device::Failure& failure, int pe, double timeout_s) {
  const Interface& interface = *program.interface;
  const Interface::Site& site = interface.sites.at(failure.site);
  const auto error = [&](ErrorKind kind, const std::string& what) {
    const std::string place =
        site.location ? format(", at {}:{}", site.location->file, site.location->line) : "";
    return Error(kind, format("PE {}, block ({}){}: {}", pe, join(failure.block), place, what),
                 site.location);
  };
  const auto timeout = [&](const std::string& what) {
    return error(ErrorKind::comm_timeout, format("timed out after {:g} s {}", timeout_s, what));
  };
  switch (failure.kind) {
    case FailureKind::wait_timeout:
      return timeout(format("waiting for {}[{}] {} {}; saw {}", site.array, failure.index,
                            ir::info(ir::Attr::compare).choices[static_cast<int>(site.compare)],
                            failure.awaited, failure.seen));
    case FailureKind::collective_timeout:
      return timeout(format("in a collective, waiting for PE {}", failure.other_pe));
    case FailureKind::loop_timeout: return timeout("in a loop that polls memory");
    case FailureKind::collective_mismatch: {
      const std::string ours = describe_signature(failure.awaited);
      const std::string theirs = describe_signature(failure.seen);
      return error(
          ErrorKind::comm,
          format("the PEs disagree on a collective: this one is in an {}, and PE {} in an {}{}",
                 ours, failure.other_pe, theirs, ours == theirs ? " of another shape" : ""));
    }
    case FailureKind::pe_out_of_range:
      return error(ErrorKind::comm, format("pe {} is out of range: the world has {} PEs",
                                           failure.other_pe, interface.n_pes));
    case FailureKind::flag_out_of_range:
      return error(ErrorKind::comm,
                   format("flag index {} is out of range: axis {} of {} has {} elements",
                          failure.index, failure.seen, site.array, failure.awaited));
    case FailureKind::none: break;
  }
  return error(ErrorKind::internal, "a kernel recorded a failure of no known kind");
}

}  // namespace tilewire::cuda
