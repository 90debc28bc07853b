#pragma once

#include <cstdio>
#include <mutex>
#include <string>

namespace tilewire {

/// Says on stderr that something works, but more slowly than it could. Each object
/// speaks once.
class Warning {
 public:
  void print(const std::string& text) {
    std::call_once(printed_, [&] { std::fprintf(stderr, "Tilewire: %s\n", text.c_str()); });
  }

 private:
  std::once_flag printed_;
};

}  // namespace tilewire
