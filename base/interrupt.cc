#include "base/interrupt.h"

#include <atomic>
#include <csignal>
#include <thread>

namespace quarry {
namespace {

std::atomic<int> caught = 0;

}  // namespace

void CatchInterrupts() {
  struct sigaction action{};
  action.sa_handler = [](int signal) { caught = signal; };
  // Schedulers send SIGTERM more than once, and end with SIGKILL.
  action.sa_flags = SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
  action.sa_flags |= SA_RESETHAND;
  sigaction(SIGINT, &action, nullptr);
}

int Interrupted() { return caught; }

bool Sleep(std::chrono::milliseconds duration) {
  const auto end = std::chrono::steady_clock::now() + duration;
  while (caught == 0 && std::chrono::steady_clock::now() < end) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return caught == 0;
}

}  // namespace quarry
