#include "runtime/assembler.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <exception>
#include <future>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "cpu/schedule/thread_pool.h"
#include "driver/library.h"
#include "driver/search.h"
#include "runtime/disk_cache.h"
#include "runtime/nvrtc.h"
#include "runtime/nvshmem_link.h"
#include "support/fingerprint.h"
#include "support/format.h"

namespace tilewire::runtime {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr auto kPollPeriod = 10ms;

/// A process that holds a claim may be stopped, so nobody waits for it longer than this.
constexpr auto kClaimTimeout = 30s;

/// A compile that is cancelled usually notices within this. Nothing can interrupt the wait for it.
constexpr auto kCancelTimeout = 2s;

/// One compile. It runs on a thread of its own, since NVRTC can be cancelled only between phases,
/// and whoever waits for it must be able to leave at any time.
struct Job {
  std::string key;
  std::string source;
  std::vector<std::string> options;
  std::optional<NvshmemLink> link;
  std::shared_ptr<const DiskCache> cache;
  std::promise<cuda::Binary> promise;
  std::shared_future<cuda::Binary> result = promise.get_future().share();
  int waiters = 0;  // guarded by `Jobs::mutex`
  std::atomic<bool> cancelled = false;
};

struct Jobs {
  std::mutex mutex;
  std::map<std::string, std::shared_ptr<Job>> wanted;
  std::atomic<int> abandoned = 0;  // still running, with nobody waiting
};

Jobs& jobs() {
  static Jobs& instance = *new Jobs;  // an abandoned job may outlast `main`
  return instance;
}

/// What, besides a source and its options, decides the result.
const std::string& toolchain() {
  static const std::string text = [] {
    const driver::Nvrtc& nvrtc = driver::nvrtc();
    std::string headers;
    for (const cuda::Header& header : cuda::device_headers()) {
      headers += format("{}\n{}\n", header.name, header.text);
    }
    return format("NVRTC {}.{} {}\nheaders {:016x}\n", nvrtc.major, nvrtc.minor,
                  driver::identity_of(nvrtc.path), fingerprint(headers));
  }();
  return text;
}

cuda::Binary compile(const Job& job) {
  const std::vector<std::string> options = with_supported_architecture(job.options);
  cuda::Binary binary = run_nvrtc(job.source, options, job.cancelled);
  return job.link ? job.link->run(binary.cubin, options, job.cancelled) : binary;
}

std::optional<cuda::Binary> stored_result(const Job& job) {
  return job.cache ? job.cache->load(job.key) : std::nullopt;
}

cuda::Binary compile_and_store(Job& job) {
  if (!job.cache) return compile(job);
  DiskCache::Claim claim(*job.cache, job.key);
  const Clock::time_point deadline = Clock::now() + kClaimTimeout;
  while (!claim.try_take() && !job.cancelled && Clock::now() < deadline) {
    std::this_thread::sleep_for(kPollPeriod);
  }
  if (std::optional<cuda::Binary> stored = stored_result(job)) return std::move(*stored);
  cuda::Binary binary = compile(job);
  job.cache->store(job.key, binary);
  return binary;
}

void run(const std::shared_ptr<Job>& job) {
  std::optional<cuda::Binary> binary;
  std::exception_ptr error;
  try {
    binary = compile_and_store(*job);
  } catch (...) {
    error = std::current_exception();
  }
  const std::lock_guard lock(jobs().mutex);
  binary ? job->promise.set_value(std::move(*binary)) : job->promise.set_exception(error);
  if (job->cancelled) --jobs().abandoned;
}

void stop_waiting(Job& job) {
  const std::lock_guard lock(jobs().mutex);
  if (--job.waiters > 0) return;
  jobs().wanted.erase(job.key);
  if (job.result.wait_for(0s) == std::future_status::ready) return;
  job.cancelled = true;
  ++jobs().abandoned;
}

std::shared_ptr<Job> make_job(const std::string& source, const std::vector<std::string>& options,
                              const Settings& settings) {
  std::optional<NvshmemLink> link;
  if (std::ranges::count(options, cuda::kLinkOption) > 0) link.emplace(options);
  std::string key =
      format("{}{}{}\n\n{}", toolchain(), link ? link->key() : "", join(options, "\n"), source);
  return std::shared_ptr<Job>(
      new Job{std::move(key), source, options, link, DiskCache::open(settings)});
}

/// Gives the like job that is under way, or else starts this one.
std::shared_ptr<Job> start_waiting(std::shared_ptr<Job> job) {
  const std::lock_guard lock(jobs().mutex);
  if (const auto found = jobs().wanted.find(job->key); found != jobs().wanted.end()) {
    job = found->second;
  } else {
    std::thread(run, job).detach();
    jobs().wanted.emplace(job->key, job);
  }
  ++job->waiters;
  return job;
}

bool has_spare_core() {
  const std::lock_guard lock(jobs().mutex);
  return std::ssize(jobs().wanted) < cpu::usable_cores();
}

}  // namespace

void wait_for_abandoned_compiles() {
  while (jobs().abandoned > 0) std::this_thread::sleep_for(kPollPeriod);
}

cuda::Binary assemble(const std::string& source, const std::vector<std::string>& options,
                      const Settings& settings, const std::function<void()>& poll) {
  std::shared_ptr<Job> job = make_job(source, options, settings);
  if (std::optional<cuda::Binary> stored = stored_result(*job)) return std::move(*stored);

  const Clock::time_point start = Clock::now();
  job = start_waiting(job);
  const std::shared_ptr<void> leave(nullptr, [&](void*) { stop_waiting(*job); });

  const Seconds limit(settings.timeout_seconds.value_or(1e9));
  while (job->result.wait_for(std::min<Seconds>(kPollPeriod, limit)) != std::future_status::ready) {
    if (poll) poll();
    if (Clock::now() - start < limit) continue;
    throw Error(ErrorKind::compiler_timeout,
                format("Compiling the kernel took more than the limit of {} s; use smaller tiles, "
                       "or raise ct.compiler_timeout or CUDA_TILE_COMPILER_TIMEOUT_SEC",
                       limit.count()));
  }
  return job->result.get();
}

cuda::HeadStart start_assembling(const std::string& source, const std::vector<std::string>& options,
                                 const Settings& settings) {
  const std::shared_ptr<Job> job = make_job(source, options, settings);
  if (!has_spare_core() || stored_result(*job)) return nullptr;
  const std::shared_ptr<Job> started = start_waiting(job);
  return {started.get(), [started](void*) {
            stop_waiting(*started);
            // NVRTC should not be running when the program exits or forks, but an error must not
            // wait for it.
            if (started->cancelled && std::uncaught_exceptions() == 0)
              started->result.wait_for(kCancelTimeout);
          }};
}

}  // namespace tilewire::runtime
