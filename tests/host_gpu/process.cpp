#include "process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

namespace host_gpu {

ProcessResult run_process(const std::vector<std::string>& arguments) {
  std::vector<char*> argv;
  for (const std::string& argument : arguments) argv.push_back(const_cast<char*>(argument.c_str()));
  argv.push_back(nullptr);

  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return {false, std::strerror(errno)};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDERR_FILENO);
  pid_t child = 0;
  const int error = posix_spawnp(&child, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);

  ProcessResult result;
  char buffer[4096];
  while (const ssize_t bytes = TEMP_FAILURE_RETRY(read(ends[0], buffer, sizeof buffer))) {
    if (bytes < 0) break;
    result.output.append(buffer, bytes);
  }
  close(ends[0]);
  if (error != 0) return {false, "cannot run " + arguments[0] + ": " + std::strerror(error)};
  int status = -1;
  TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
  result.succeeded = status == 0;
  return result;
}

}  // namespace host_gpu
