#include "comm/processes/job.h"

#include "cpu/waiting.h"
#include "support/format.h"
#include "tilewire/error.h"

namespace tilewire::comm {

void require_same_terms(const Job& job, int pe, std::string_view terms) {
  if (terms == job.terms) return;
  throw Error(ErrorKind::comm, format("The PEs cannot form a world: PE {} has {}, but PE {} has {}",
                                      job.pe, job.terms, pe, terms));
}

void throw_timeout(const Job& job, const std::string& awaited) {
  throw Error(ErrorKind::comm_timeout,
              format("PE {}: {}", job.pe, cpu::timeout_message(job.timeout_seconds, awaited)));
}

}  // namespace tilewire::comm
