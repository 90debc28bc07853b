// The blocks are PEs that make ROUNDS all-reduces. The first five use one place of an inbox, and
// the others use every flagged place.
#include "tilewire/device/communication.cuh"

namespace tw = tilewire::device;

extern "C" __global__ void __launch_bounds__(256) test(char* scratch, int* sums, unsigned* dead) {
  static_assert(tw::slot_bytes(PES) == SLOT_BYTES);
  const int me = tw::cta_index<0>();
  tw::Team<PES> team{{me, 0, 1, 0, 1, scratch + me * SLOT_BYTES}};
  for (int pe = 0; pe < PES; ++pe) team.scratch_copies.offsets[pe] = (pe - me) * SLOT_BYTES;
  const tw::World world{me, 0, 20'000'000'000, dead, (tw::Failure*)(dead + 4), dead + 2};
  const tw::Caller<256> caller(world);
  const tw::Site site = caller.at(0);

  tw::Collectives<tw::Group<256>> collectives;
  collectives.claim(site, team, 0, 1);
  for (int round = 0; round < ROUNDS; ++round) {
    const int first = 4 * tw::thread_index();
    int terms[4];
    int* result = sums + (me * ROUNDS + round) * 1024 + first;
    for (int i = 0; i < 4; ++i) terms[i] = first + i + round + me;
    if (round < 5) {
      collectives.all_reduce<tw::Reduction::sum, 4>(site, team, first == 0 ? result : terms, terms);
    } else {
      collectives.all_reduce<tw::Reduction::sum, 1024>(site, team, result, terms);
    }
  }
  collectives.release(site, team);
}
