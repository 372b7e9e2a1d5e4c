#include <ATen/DeviceAccelerator.h>

#include "model/cuda/kernels.h"

void* quarry::cuda::CurrentStream() {
  return at::accelerator::getCurrentStream(at::accelerator::getDeviceIndex()).native_handle();
}
