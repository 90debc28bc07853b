#pragma once

/// All of the C++ API. docs/cpp.md is its guide.

#include "tilewire/channels.h"
#include "tilewire/communication.h"
#include "tilewire/kernel.h"
#include "tilewire/language.h"
#include "tilewire/world.h"
