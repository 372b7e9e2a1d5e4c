#pragma once

#include <cstdint>

namespace quarry {

// This machine's memory, or that of this process's control group if it is less.
uint64_t MachineMemory();

// How many processes the kernel has killed for want of memory.
uint64_t OutOfMemoryKills();

// Makes this process's allocations fail beyond `bytes`.
void LimitMemory(uint64_t bytes);

}  // namespace quarry
