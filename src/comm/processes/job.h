#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tilewire::comm {

/// This process's place among those that are to be the PEs of one world.
struct Job {
  int pe = 0;
  int n_pes = 1;
  /// The same in all of them, and in no other world on this machine.
  std::string name;
  /// The PEs on this machine, this one too, in order.
  std::vector<int> neighbours;
  /// All that they must have in common, such as Tilewire's version, in words for an error.
  std::string terms;
  /// How long to wait for the others to start.
  double start_seconds = 60;
};

/// Throws unless `terms`, which are those of `pe`, are the job's.
void require_same_terms(const Job& job, int pe, std::string_view terms);

/// What a message between two processes is about.
enum class Topic : std::uint8_t {
  gathering,   // a part of an all-gather on the host
  collective,  // a block's part in a tile collective
  descriptor,
  update,  // a request to change memory atomically
  updated,
  probe,  // a step in the search for a deadlock
  idle,
  failed,
  finished,
};

}  // namespace tilewire::comm
