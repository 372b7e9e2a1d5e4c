#include "model/cpu/parallel.h"

#include <ATen/Parallel.h>
#include <malloc.h>
#include <omp.h>

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <exception>

namespace quarry {

void SetUpCpu(int threads) {
  // By default idle threads spin for 200 ms, on cores that other workers could use.
  setenv("KMP_BLOCKTIME", "2", /*replace=*/0);
  at::set_num_threads(threads);
  // Every step makes the same tensors again; pages fresh from the kernel cost more than using them.
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, INT_MAX);
}

void ParallelFor(int64_t count, const std::function<void(int64_t)>& task) {
  std::exception_ptr error;
#pragma omp parallel
  {
    // oneDNN picks its blocking by the threads that it could have, even where it will get only one.
    // The setting ends with this region; libtorch would overwrite it on a thread's first use.
    at::internal::lazy_init_num_threads();
    omp_set_num_threads(1);
#pragma omp for schedule(dynamic) nowait
    for (int64_t i = 0; i < count; ++i) {
      try {
        task(i);
      } catch (...) {
#pragma omp critical
        error = std::current_exception();
      }
    }
  }
  if (error) std::rethrow_exception(error);
}

void ParallelRows(int64_t rows, int64_t width, const std::function<void(int64_t)>& row) {
  constexpr int64_t kValuesPerTask = 32768;
  const int64_t run = CeilDiv(kValuesPerTask, width);
  ParallelFor(CeilDiv(rows, run), [&](int64_t task) {
    for (int64_t i = task * run; i < std::min(rows, (task + 1) * run); ++i) row(i);
  });
}

}  // namespace quarry
