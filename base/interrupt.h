#pragma once

#include <chrono>

namespace quarry {

// From here on SIGINT and SIGTERM only raise a flag, so that the program can stop in good order.
// A second SIGINT ends it at once.
void CatchInterrupts();

// The signal that was caught, or 0.
int Interrupted();

// Returns early, and false, once interrupted.
bool Sleep(std::chrono::milliseconds duration);

}  // namespace quarry
