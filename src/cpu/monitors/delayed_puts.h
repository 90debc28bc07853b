#pragma once

#include <memory>
#include <random>

#include "cpu/monitors/monitor.h"

namespace tilewire::cpu {

/// Holds back each plain write to another PE until the rules force it to land: when its block
/// releases, touches the same bytes or writes to that PE after a fence, or else when the launch
/// ends. Those that land together do so in a random order. No other thread may run while this
/// launch does.
///
/// With `holds_adds` it also holds relaxed adds whose results are dropped, which `deliver` lands.
std::unique_ptr<Monitor> make_delayed_puts(std::mt19937_64& random, bool holds_adds);

}  // namespace tilewire::cpu
