#include <cstdlib>
#include <thread>

#include "api/worlds.h"
#include "comm/processes/launchers.h"
#include "comm/processes/mpi_library.h"
#include "comm/processes/mpi_network.h"
#include "comm/processes/process_rendezvous.h"
#include "driver/gpu.h"
#include "runtime/settings.h"
#include "runtime/worlds.h"
#include "support/format.h"

namespace tilewire {
namespace {

using Main = std::function<void(const World&)>;

constexpr double kLongestTimeoutSeconds = 1e9;  // its nanoseconds fit 64 bits

int count_gpus(Backend backend) {
  if (backend == Backend::cpu) return 0;
  // Streams share this many hardware queues, and a kernel that spins stalls its whole queue. A
  // process that is one PE needs few, and under MPS it takes them from a pool that all share.
  if (!comm::find_launcher()) setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  return backend == Backend::cuda || driver::has_gpu() ? driver::gpu_count() : 0;
}

/// The other PEs learn of an `Error` only.
std::exception_ptr as_error(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::exception& error) {
    return std::make_exception_ptr(Error(ErrorKind::comm, error.what()));
  } catch (...) {
    return std::make_exception_ptr(Error(ErrorKind::comm, "it threw an exception"));
  }
}

/// Returns what `main` threw.
std::exception_ptr run_pe(const std::shared_ptr<comm::World>& world, int pe, const Main& main) {
  std::exception_ptr thrown;
  try {
    main(api::enter_world(world, pe));
  } catch (...) {
    thrown = std::current_exception();
    world->collect_kernel_failure();  // it came first, and may be the cause
    world->fail(pe, as_error(thrown));
    if (auto* processes = dynamic_cast<comm::ProcessRendezvous*>(&world->rendezvous()))
      processes->abandon();
  }
  world->leave(pe);
  return thrown;
}

void run_threads(const std::shared_ptr<comm::World>& world, const Main& main) {
  std::vector<std::exception_ptr> thrown(world->n_pes());
  {
    std::vector<std::jthread> threads;
    try {
      for (int pe = 0; pe < world->n_pes(); ++pe)
        threads.emplace_back([&, pe] { thrown[pe] = run_pe(world, pe, main); });
    } catch (...) {
      world->fail(-1, std::current_exception());
      throw;
    }
  }
  world->close();
  const auto failure = world->failure();
  if (!failure) return;
  if (thrown[failure->pe] && !world->has_unreported_failure())
    std::rethrow_exception(thrown[failure->pe]);
  // If all caught their errors, the run has succeeded.
  const bool any_threw = std::ranges::count(thrown, std::exception_ptr()) < std::ssize(thrown);
  if (any_threw || world->has_unreported_failure()) world->rendezvous().throw_if_dead(failure->pe);
}

void run_process(const comm::Launched& place, bool on_gpu, double timeout_seconds,
                 const cpu::DebugOptions& debug, const Main& main) {
  const auto refuse = [](const std::string& reason) {
    throw Error(ErrorKind::unsupported, reason);
  };
  if (debug.check || (debug.seed && !on_gpu))
    refuse(
        "The checker, and a seed on the CPU, need all the PEs in one process: run without a "
        "launcher");
  if (place.n_pes > sync::kMaxPes)
    refuse(format("A world has at most {} PEs, but this job has {} processes", sync::kMaxPes,
                  place.n_pes));
  comm::Job job{.pe = place.pe,
                .n_pes = place.n_pes,
                .signature = format("Tilewire {} in C++ on {} for {} PEs", TILEWIRE_VERSION,
                                    on_gpu ? "cuda" : "cpu", place.n_pes),
                .timeout_seconds = timeout_seconds};
  std::shared_ptr<comm::Network> network;
  if (place.name) {
    job.name = comm::name_next_world(*place.name);
  } else if (place.launcher == "torchrun") {
    refuse(
        "On several machines a C++ program needs mpirun or srun, since torchrun's store is "
        "Python's");
  } else {
    network = comm::make_mpi_network(job, comm::find_mpi(place.launcher), std::nullopt, {});
    [[maybe_unused]] static const int kRegistered = std::atexit(comm::finalize_mpi);
  }
  auto rendezvous = comm::ProcessRendezvous::join(job, std::move(network), {});
  const comm::ProcessRendezvous& processes = *rendezvous;
  const auto world = runtime::make_process_world(std::move(rendezvous), on_gpu, debug.seed);
  const std::exception_ptr thrown = run_pe(world, place.pe, main);
  world->close();
  if (thrown) std::rethrow_exception(thrown);
  if (processes.is_abandoned() || world->has_unreported_failure())
    processes.throw_if_dead(place.pe);
}

}  // namespace

void run(const Main& main, const WorldOptions& options) {
  if (comm::current_pe().world) throw Error(ErrorKind::comm, "run() cannot be called by a PE");
  if (!(options.timeout_seconds > 0)) {
    throw Error(ErrorKind::argument_value,
                format("timeout_seconds must be positive, not {}", options.timeout_seconds));
  }
  cpu::DebugOptions debug = runtime::debug_options_requested();
  debug.check = debug.check || options.check;
  if (options.seed != 0) debug.seed = options.seed;
  const int gpus = debug.check && options.backend == Backend::any ? 0 : count_gpus(options.backend);
  const double timeout_seconds = std::min(options.timeout_seconds, kLongestTimeoutSeconds);
  if (const auto place = comm::find_launcher())
    return run_process(*place, gpus > 0, timeout_seconds, debug, main);
  const int n_pes = options.n_pes != 0 ? options.n_pes : std::max(gpus, 2);
  run_threads(runtime::make_world(gpus > 0, n_pes, timeout_seconds, debug), main);
}

}  // namespace tilewire
