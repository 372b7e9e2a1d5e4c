// For the thread sanitizer, which cannot see into gRPC's own libraries, and so would take each call
// that passes between their threads for a race. These stand before Abseil's locks, and report them.

#include <absl/synchronization/mutex.h>
#include <dlfcn.h>
#include <sanitizer/tsan_interface.h>

#include <cstring>

namespace {

// The function that `own` hides.
template <typename Result, typename Class, typename... Arguments>
auto Hidden(Result (Class::*own)(Arguments...)) {
  void* address = nullptr;
  std::memcpy(&address, &own, sizeof(address));
  Dl_info symbol{};
  dladdr(address, &symbol);
  return reinterpret_cast<Result (*)(Class*, Arguments...)>(dlsym(RTLD_NEXT, symbol.dli_sname));
}

}  // namespace

void absl::Mutex::lock() {
  static const auto kLock = Hidden(&Mutex::lock);
  kLock(this);
  __tsan_acquire(this);
}

void absl::Mutex::unlock() {
  static const auto kUnlock = Hidden(&Mutex::unlock);
  __tsan_release(this);
  kUnlock(this);
}

bool absl::CondVar::WaitCommon(Mutex* mutex, synchronization_internal::KernelTimeout timeout) {
  static const auto kWait = Hidden(&CondVar::WaitCommon);
  __tsan_release(mutex);
  const bool timed_out = kWait(this, mutex, timeout);
  __tsan_acquire(mutex);
  return timed_out;
}

// An answer reaches gRPC's threads without a lock.
extern "C" const char* __tsan_default_suppressions() {
  return "race:grpc::ServerUnaryReactor::Finish\n";
}
