#pragma once

#include <cstddef>
#include <functional>
#include <stdexcept>

// Runs a kernel's threads as fibers, a block at a time. Each goes as far as it can before another
// moves, and launches take them in alternating order, so a missing barrier changes the result.
namespace emulator {

struct dim3 {
  constexpr dim3(unsigned across = 1, unsigned down = 1) noexcept : x(across), y(down) {}
  unsigned x, y;
};
inline thread_local dim3 gridDim, blockDim, blockIdx, threadIdx;

// An H100's.
inline constexpr size_t kSharedBytes = size_t{227} * 1024;

// Shared memory starts as NaN. Throws if a block writes past its share of that, or if some of its
// threads wait for others that never come.
void Run(dim3 blocks, unsigned threads, size_t shared_bytes, const std::function<void()>& kernel);

inline unsigned Lane() { return threadIdx.x % 32; }

void MeetBlock();
// With the lanes of `mask`. Gives what each lane of the warp has brought.
const void* const* MeetLanes(unsigned mask, const void* brought);

// Gives `read(of)`, where `of(lane)` is that lane's `own`.
template <typename T, typename Read>
auto Exchange(unsigned mask, const T& own, const Read& read) {
  const void* const* all = MeetLanes(mask, static_cast<const void*>(&own));
  const auto result = read([&](unsigned lane) -> const T& {
    if ((mask >> lane & 1) == 0) throw std::logic_error("a lane outside the mask is read");
    return *static_cast<const T*>(all[lane]);
  });
  MeetLanes(mask, static_cast<const void*>(&own));
  return result;
}

}  // namespace emulator
