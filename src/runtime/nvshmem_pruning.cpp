#include "runtime/nvshmem_pruning.h"

namespace tilewire::runtime {
namespace {

/// The library's instances of templates are weak symbols, so a specialisation here replaces one.
/// The declarations need only mangle as those of NVSHMEM 3.9 do. In a release whose names differ,
/// nothing calls these, and the link is as right as ever, but slow. Its plain functions are strong
/// symbols, and cannot be replaced.
constexpr const char* kReplacements = R"(
enum threadgroup_t { kThread };
enum nvshmemi_op_t { kPut = 1, kGet = 4 };
enum nvshmemi_region_operation_t { kPlain, kBatched };
enum nvshmemi_amo_t {};
enum nvshmemi_selected_device_transport_t {};
struct nvshmemi_region_info_t;

// A region batches the messages of the block that opens it, and no block of ours opens one.
#define BATCHED_RMA(...)                                        \
  bool nvshmemi_transfer_try_direct_region_rma_nbi __VA_ARGS__( \
      nvshmemi_selected_device_transport_t, void*, void*, size_t, int, int)
template <threadgroup_t, nvshmemi_op_t, nvshmemi_region_operation_t> BATCHED_RMA();
template <> BATCHED_RMA(<kThread, kPut, kBatched>) { return false; }
template <> BATCHED_RMA(<kThread, kGet, kBatched>) { return false; }
template <threadgroup_t> bool nvshmemi_transfer_submit_active_region_slow();
template <> bool nvshmemi_transfer_submit_active_region_slow<kThread>() { return false; }

#define NEVER { asm volatile("trap;"); __builtin_unreachable(); }

#define RMA(t, ...) \
  void nvshmemi_##t##_rma_nbi __VA_ARGS__(void*, void*, size_t, int, int, const nvshmemi_region_info_t*)

#define ELEMENT_CALLS(t, prefix, T, body)                 \
  prefix void nvshmemi_##t##_rma_p(void*, T, int, int) body \
  prefix T nvshmemi_##t##_rma_g(void*, int, int) body

#define WORD_CALLS(t, prefix, T, body)                                             \
  ELEMENT_CALLS(t, prefix, T, body)                                                \
  prefix void nvshmemi_##t##_amo_nonfetch(void*, T, int, nvshmemi_amo_t, int) body \
  prefix T nvshmemi_##t##_amo_fetch(void*, T, T, int, nvshmemi_amo_t, int) body

#define DROP_TRANSPORT(t)                                                       \
  template <threadgroup_t, nvshmemi_op_t, nvshmemi_region_operation_t> RMA(t);  \
  template <> RMA(t, <kThread, kPut, kPlain>) NEVER                             \
  template <> RMA(t, <kThread, kGet, kPlain>) NEVER                             \
  template <threadgroup_t> void nvshmemi_##t##_qp_quiet(bool, int, int*, int);  \
  template <> void nvshmemi_##t##_qp_quiet<kThread>(bool, int, int*, int) NEVER \
  template <threadgroup_t> void nvshmemi_##t##_qp_fence(int, int*, int);        \
  template <> void nvshmemi_##t##_qp_fence<kThread>(int, int*, int) NEVER       \
  WORD_CALLS(t, template <class T>, T, ;)                                       \
  ELEMENT_CALLS(t, template <>, unsigned char, NEVER)                           \
  ELEMENT_CALLS(t, template <>, unsigned short, NEVER)                          \
  WORD_CALLS(t, template <>, unsigned, NEVER)                                   \
  WORD_CALLS(t, template <>, unsigned long long, NEVER)
)";

}  // namespace

std::string nvshmem_pruning(std::optional<driver::DeviceTransport> transport) {
  using enum driver::DeviceTransport;
  std::string source = kReplacements;
  // NVSHMEM gives a module the state of no other transport. The proxy's code is small, and stays.
  if (transport.value_or(ibgda) != ibgda) source += "DROP_TRANSPORT(ibgda)\n";
  if (transport.value_or(gpunetio) != gpunetio) source += "DROP_TRANSPORT(gdaki)\n";
  return source;
}

}  // namespace tilewire::runtime
