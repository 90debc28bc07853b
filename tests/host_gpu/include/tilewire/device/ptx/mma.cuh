#pragma once

#include "host_gpu/instructions.h"

namespace tilewire::device {

using host_gpu::Input;
using host_gpu::wgmma_commit;
using host_gpu::wgmma_fence;

template <Input kA, Input kB, class Acc>
void mma_sync(Acc* d, const u32* a, const u32* b) {
  host_gpu::mma_sync(kA, kB, d, a, b);
}

template <int kPending>
void wgmma_wait() {
  host_gpu::wgmma_wait(kPending);
}

inline void pin(float& value) { host_gpu::pin(&value); }
inline void pin(i32& value) { host_gpu::pin(&value); }
inline void pin(u32&) {}

template <int kN, Input kA, Input kB, bool kTransposeA, bool kTransposeB, bool kAdds = true,
          class Acc, class A>
void wgmma(Acc* d, A a, u64 b) {
  if constexpr (requires { a & 1; }) {
    host_gpu::wgmma({kN, kA, kB, kTransposeA, kTransposeB, kAdds, d, nullptr, a, b});
  } else {
    host_gpu::wgmma({kN, kA, kB, false, kTransposeB, kAdds, d, a, 0, b});
  }
}

}  // namespace tilewire::device
