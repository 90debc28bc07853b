#include "comm/gpu/affinity.h"

#include <gtest/gtest.h>
#include <sched.h>
#include <unistd.h>

#include <fstream>
#include <future>
#include <string>
#include <vector>

namespace tilewire::comm {
namespace {

namespace fs = std::filesystem;

std::vector<int> processors_of_this_thread() {
  cpu_set_t set{};
  EXPECT_EQ(sched_getaffinity(0, sizeof(set), &set), 0);
  std::vector<int> processors;
  for (int processor = 0; processor < CPU_SETSIZE; ++processor) {
    if (CPU_ISSET(processor, &set)) processors.push_back(processor);
  }
  return processors;
}

void confine_process(const std::vector<int>& processors) {
  cpu_set_t set{};
  for (const int processor : processors) CPU_SET(processor, &set);
  for (const auto& thread : fs::directory_iterator("/proc/self/task"))
    sched_setaffinity(std::stoi(thread.path().filename()), sizeof(set), &set);
}

class Affinity : public testing::Test {
 protected:
  void SetUp() override {
    if (all_.size() < 2) GTEST_SKIP() << "needs two processors";
    if (static_cast<long>(all_.size()) != sysconf(_SC_NPROCESSORS_ONLN))
      GTEST_SKIP() << "this process may be confined already";
    fs::create_directory(device_);
  }

  void TearDown() override {
    confine_process(all_);
    fs::remove_all(device_);
  }

  [[nodiscard]] bool pin_near(const std::string& list) const {
    std::ofstream(device_ / "local_cpulist") << list << '\n';
    return pin_process_near(device_);
  }

  const std::vector<int> all_ = processors_of_this_thread();
  const fs::path device_ = testing::TempDir() + "tilewire_device_" + std::to_string(getpid());
};

TEST_F(Affinity, EveryThreadMovesNearTheDevice) {
  std::promise<void> pinned;
  auto earlier_thread = std::async(std::launch::async, [done = pinned.get_future()] {
    done.wait();
    return processors_of_this_thread();
  });
  EXPECT_TRUE(pin_near("5000-5003," + std::to_string(all_.back()) + "-4000"));
  pinned.set_value();
  EXPECT_EQ(processors_of_this_thread(), std::vector{all_.back()});
  EXPECT_EQ(earlier_thread.get(), std::vector{all_.back()});
}

TEST_F(Affinity, ALaunchersChoiceStands) {
  // It must not gain the first processor, nor, given three or more, shrink to the last.
  const std::vector<int> chosen(all_.begin() + 1, all_.end());
  confine_process(chosen);
  EXPECT_FALSE(pin_near(std::to_string(all_.front()) + "," + std::to_string(all_.back())));
  EXPECT_EQ(processors_of_this_thread(), chosen);
}

TEST_F(Affinity, ADeviceThatNamesNoUsableProcessorChangesNothing) {
  EXPECT_FALSE(pin_process_near(device_));
  EXPECT_FALSE(pin_near("5000-5003"));
  EXPECT_EQ(processors_of_this_thread(), all_);
}

}  // namespace
}  // namespace tilewire::comm
