#pragma once

#include <sys/types.h>

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"

namespace quarry {

// A program that is installed beside this one.
fs::path SiblingProgram(const std::string& name);

// A child process that never outlives this object, or the thread that made it. It has a process
// group of its own, so Ctrl-C reaches only its parent, which stops it in good order.
class Process {
 public:
  // `input`, if given, becomes its standard input.
  Process(const fs::path& program, const std::vector<std::string>& arguments, int input = -1);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  // How it ended, once it has.
  struct Exit {
    bool by_signal;
    int code;
  };
  std::optional<Exit> Poll();

  void Signal(int signal);

  // Kills it if it is still running after `patience`.
  Exit Wait(std::chrono::milliseconds patience);

 private:
  void Reap(int flags);

  pid_t id_;
  std::optional<Exit> exit_;
};

}  // namespace quarry
