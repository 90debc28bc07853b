#pragma once

#include <gtest/gtest.h>

#include <string>
#include <string_view>

#include "ir/text.h"

namespace tilewire::ir {

/// The message with which `parse` refuses `text`, or "accepted".
inline std::string refusal(std::string_view text) {
  try {
    parse(text);
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), ErrorKind::syntax);
    return error.what();
  }
  return "accepted";
}

}  // namespace tilewire::ir
