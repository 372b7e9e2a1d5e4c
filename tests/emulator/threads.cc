#include "tests/emulator/threads.h"

#include <cuda_runtime.h>
#include <ucontext.h>

#include <array>
#include <csetjmp>
#include <exception>
#include <map>
#include <memory>
#include <span>
#include <utility>
#include <vector>

namespace quarry::cuda {

thread_local uint4 shared_memory[emulator::kSharedBytes / sizeof(uint4)];

void* CurrentStream() { return nullptr; }

}  // namespace quarry::cuda

namespace emulator {
namespace {

constexpr unsigned kMostThreads = 512;
constexpr size_t kStackBytes = 1 << 16;

// swapcontext only starts a fiber: it makes a system call, which _longjmp does not.
class Block {
 public:
  Block() {
    for (unsigned thread = 0; thread < kMostThreads; ++thread) {
      ucontext_t& start = starts_[thread];
      getcontext(&start);
      start.uc_stack = {.ss_sp = &stacks_[thread * kStackBytes], .ss_size = kStackBytes};
      makecontext(&start, [] { own->Serve(); }, 0);
    }
  }

  void Run(unsigned threads, bool backwards, const std::function<void()>& kernel) {
    kernel_ = &kernel;
    ended_ = 0;
    for (unsigned i = 0; i < threads; ++i) ready_.push_back(backwards ? i : threads - 1 - i);
    Switch(caller_);
    if (error_) std::rethrow_exception(error_);
    if (ended_ != threads) throw std::logic_error("threads wait for others that never come");
  }

  void MeetBlock() { Meet(at_barrier_, blockDim.x); }

  const void* const* MeetLanes(unsigned mask, const void* brought) {
    brought_[threadIdx.x] = brought;
    Meet(at_exchanges_[threadIdx.x / 32][mask], std::popcount(mask));
    return &brought_[threadIdx.x / 32 * 32];
  }

  static thread_local std::unique_ptr<Block> own;

 private:
  [[noreturn]] void Serve() {
    while (true) {
      try {
        (*kernel_)();
      } catch (...) {
        error_ = std::current_exception();
      }
      ++ended_;
      Switch(places_[threadIdx.x]);
    }
  }

  void Meet(std::vector<unsigned>& waiting, size_t count) {
    waiting.push_back(threadIdx.x);
    if (waiting.size() == count) {
      ready_.insert(ready_.end(), waiting.rbegin(), waiting.rend());
      waiting.clear();
    }
    Switch(places_[threadIdx.x]);
  }

  // To a thread that can go on, or else back to Run.
  [[gnu::noinline]] void Switch(std::jmp_buf& from) {
    if (_setjmp(from) != 0) return;
    if (ready_.empty()) _longjmp(caller_, 1);
    threadIdx = {ready_.back(), 0};
    ready_.pop_back();
    if (std::exchange(started_[threadIdx.x], true)) _longjmp(places_[threadIdx.x], 1);
    setcontext(&starts_[threadIdx.x]);
  }

  std::unique_ptr<char[]> stacks_ =
      std::make_unique_for_overwrite<char[]>(kMostThreads * kStackBytes);
  std::array<ucontext_t, kMostThreads> starts_;
  std::array<bool, kMostThreads> started_{};
  std::array<std::jmp_buf, kMostThreads> places_;
  std::jmp_buf caller_;

  const std::function<void()>* kernel_ = nullptr;
  std::vector<unsigned> ready_;
  std::vector<unsigned> at_barrier_;
  // By warp and mask.
  std::array<std::map<unsigned, std::vector<unsigned>>, kMostThreads / 32> at_exchanges_;
  std::array<const void*, kMostThreads> brought_;
  unsigned ended_ = 0;
  std::exception_ptr error_;
};

thread_local std::unique_ptr<Block> Block::own;

}  // namespace

void Run(dim3 blocks, unsigned threads, size_t shared_bytes, const std::function<void()>& kernel) {
  thread_local bool backwards = false;
  backwards = !backwards;
  if (threads > kMostThreads) throw std::logic_error("a block has too many threads");
  std::unique_ptr<Block>& block = Block::own;
  if (!block) block = std::make_unique<Block>();
  const auto shared = std::as_writable_bytes(std::span(quarry::cuda::shared_memory))
                          .first(std::min(shared_bytes + 1024, kSharedBytes));
  constexpr std::byte kNan{0xFF};
  gridDim = blocks;
  blockDim = threads;
  try {
    for (unsigned i = 0; i < blocks.x * blocks.y; ++i) {
      blockIdx = {i % blocks.x, i / blocks.x};
      std::ranges::fill(shared, kNan);
      block->Run(threads, backwards, kernel);
      if (std::cmp_not_equal(std::ranges::count(shared.subspan(shared_bytes), kNan),
                             shared.size() - shared_bytes))
        throw std::logic_error("a block wrote past its shared memory");
    }
  } catch (...) {
    // Its threads are left half way.
    block.reset();
    throw;
  }
}

void MeetBlock() { Block::own->MeetBlock(); }

const void* const* MeetLanes(unsigned mask, const void* brought) {
  return Block::own->MeetLanes(mask, brought);
}

}  // namespace emulator
