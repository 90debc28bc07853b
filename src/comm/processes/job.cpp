#include "comm/processes/job.h"

#include "support/format.h"
#include "sync/wait.h"
#include "tilewire/error.h"

namespace tilewire::comm {

void require_same_signature(const Job& job, int pe, std::string_view signature) {
  if (signature == job.signature) return;
  throw Error(ErrorKind::comm, format("The PEs cannot form a world: PE {} has {}, but PE {} has {}",
                                      job.pe, job.signature, pe, signature));
}

void throw_timeout(const Job& job, const std::string& awaited) {
  throw Error(ErrorKind::comm_timeout,
              format("PE {}: {}", job.pe, sync::timeout_message(job.timeout_seconds, awaited)));
}

}  // namespace tilewire::comm
