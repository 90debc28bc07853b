#include "comm/team.h"

#include "comm/host_collectives.h"

namespace tilewire::comm {

int Members::rank_of(int pe) const {
  const int offset = pe - start;
  return offset >= 0 && offset % stride == 0 && offset / stride < size ? offset / stride : -1;
}

bool Members::contain(const Members& others) const {
  for (int rank = 0; rank < others.size; ++rank) {
    if (rank_of(others[rank]) < 0) return false;
  }
  return true;
}

std::string Members::describe() const {
  std::vector<int> pes(size);
  for (int rank = 0; rank < size; ++rank) pes[rank] = (*this)[rank];
  return sync::describe_pes(pes);
}

sync::Rendezvous& Team::rendezvous() const { return collectives->rendezvous(); }

std::vector<std::string> Team::run_collective(const std::string& call,
                                              const std::function<std::string()>& step) const {
  return collectives->run(*this, call, step);
}

}  // namespace tilewire::comm
