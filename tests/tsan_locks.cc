// For the thread sanitizer, which cannot see into gRPC's own libraries, and so would take each call
// that passes between their threads for a race. These stand before Abseil's locks and gRPC's
// hand-overs, and report them.

#include <absl/synchronization/mutex.h>
#include <dlfcn.h>
#include <grpc/grpc.h>
#include <sanitizer/tsan_interface.h>

#include <cstring>

namespace {

// The function that the one at this address hides.
void* Next(void* address) {
  Dl_info symbol{};
  dladdr(address, &symbol);
  return dlsym(RTLD_NEXT, symbol.dli_sname);
}

template <typename Function>
Function* Hidden(Function* own) {
  return reinterpret_cast<Function*>(Next(reinterpret_cast<void*>(own)));
}

template <typename Result, typename Class, typename... Arguments>
auto Hidden(Result (Class::*own)(Arguments...)) {
  void* address = nullptr;
  std::memcpy(&address, &own, sizeof(address));
  return reinterpret_cast<Result (*)(Class*, Arguments...)>(Next(address));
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

// An answer reaches gRPC's threads without a lock. The one that takes it up lets go of the call.
grpc_call_error grpc_call_start_batch(grpc_call* call, const grpc_op* ops, size_t nops, void* tag,
                                      void* reserved) {
  static const auto kStart = Hidden(&grpc_call_start_batch);
  __tsan_release(call);
  return kStart(call, ops, nops, tag, reserved);
}

void grpc_call_unref(grpc_call* call) {
  static const auto kUnref = Hidden(&grpc_call_unref);
  __tsan_acquire(call);
  kUnref(call);
}

// gRPC reads its own part of an answer before that. AWS's library leaves a thread unjoined.
extern "C" const char* __tsan_default_suppressions() {
  return "race:grpc::ServerUnaryReactor::Finish\nthread:aws_thread_launch\n";
}
