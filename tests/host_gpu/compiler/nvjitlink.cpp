// The emulated nvJitLink: gives back what the emulated NVRTC made.

#include <string>

#include "driver/types.h"

namespace tilewire::driver {

struct OpaqueLinkJob {
  std::string kernel;
};

#pragma GCC visibility push(default)
extern "C" {

#define TILEWIRE_FUNCTION(member, name, parameters) int name parameters;
#include "driver/libnvjitlink.def"
#undef TILEWIRE_FUNCTION

int nvJitLinkVersion(unsigned* major, unsigned* minor) {
  *major = 13;
  *minor = 0;
  return kSuccess;
}

int nvJitLinkCreate(LinkJob* job, unsigned, const char* const*) {
  *job = new OpaqueLinkJob;
  return kSuccess;
}

int nvJitLinkDestroy(LinkJob* job) {
  delete *job;
  *job = nullptr;
  return kSuccess;
}

int nvJitLinkAddData(LinkJob job, LinkInput, const void* data, std::size_t bytes, const char*) {
  if (job->kernel.empty()) job->kernel.assign(static_cast<const char*>(data), bytes);
  return kSuccess;
}

int nvJitLinkAddFile(LinkJob, LinkInput, const char*) { return kSuccess; }
int nvJitLinkComplete(LinkJob) { return kSuccess; }

int nvJitLinkGetInfoLogSize(LinkJob, std::size_t* bytes) {
  *bytes = 0;
  return kSuccess;
}

int nvJitLinkGetLinkedCubinSize(LinkJob job, std::size_t* bytes) {
  *bytes = job->kernel.size();
  return kSuccess;
}

int nvJitLinkGetLinkedCubin(LinkJob job, void* cubin) {
  job->kernel.copy(static_cast<char*>(cubin), job->kernel.size());
  return kSuccess;
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace tilewire::driver
