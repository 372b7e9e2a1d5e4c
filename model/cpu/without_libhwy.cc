// The few functions of Highway that are not in its headers, for a build that has only those.

#include <hwy/aligned_allocator.h>
#include <hwy/targets.h>

#include <new>

namespace hwy {
namespace {

int64_t targets_for_test = 0;

}  // namespace

int64_t SupportedTargets() {
  if (targets_for_test != 0) return targets_for_test;
  int64_t targets = HWY_STATIC_TARGET;
#if HWY_ARCH_X86
  if (__builtin_cpu_supports("avx2")) targets |= HWY_AVX2;
  if (__builtin_cpu_supports("avx512bw")) targets |= HWY_AVX3;
#endif
  return targets;
}

void SetSupportedTargetsForTest(int64_t targets) {
  targets_for_test = targets;
  GetChosenTarget().DeInit();
}

ChosenTarget& GetChosenTarget() {
  static ChosenTarget chosen;
  return chosen;
}

void* AllocateAlignedBytes(size_t payload_size, AllocPtr, void*) {
  return operator new(payload_size, std::align_val_t{HWY_ALIGNMENT});
}

void FreeAlignedBytes(const void* aligned_pointer, FreePtr, void*) {
  operator delete(const_cast<void*>(aligned_pointer), std::align_val_t{HWY_ALIGNMENT});
}

}  // namespace hwy
