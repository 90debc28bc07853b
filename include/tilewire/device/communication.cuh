#pragma once

/// All that hand-written CUDA needs to communicate. docs/device-library.md is its manual.

#include "tilewire/device/collective.cuh"
#include "tilewire/device/multicast.cuh"
#include "tilewire/device/signal.cuh"
#include "tilewire/device/transfer.cuh"
