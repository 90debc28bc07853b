#pragma once

#include "tilewire/device/registers.cuh"

/// The counter of a `range`. Its last step goes to the stop, so that it cannot overflow.
namespace tilewire::device {

template <class T>
TILEWIRE_DEVICE T count_up(T counter, T stop, T step) {
  using Unsigned = WordFor<T>;
  return Unsigned(stop) - Unsigned(counter) > Unsigned(step) ? counter + step : stop;
}

template <class T>
TILEWIRE_DEVICE T count_on(T counter, T stop, T step) {
  using Unsigned = WordFor<T>;
  if (step > 0) return count_up(counter, stop, step);
  return Unsigned(counter) - Unsigned(stop) > -Unsigned(step) ? counter + step : stop;
}

template <class T>
TILEWIRE_DEVICE bool in_range(T counter, T stop, T step) {
  return step > 0 ? counter < stop : step < 0 && counter > stop;
}

}  // namespace tilewire::device
