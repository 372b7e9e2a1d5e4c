#include "worker/process.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <system_error>
#include <thread>

namespace quarry {

fs::path SiblingProgram(const std::string& name) {
  fs::path path = fs::read_symlink("/proc/self/exe").parent_path() / name;
  if (!fs::exists(path)) throw std::runtime_error(path.string() + " is missing; build it again");
  return path;
}

Process::Process(const fs::path& program, const std::vector<std::string>& arguments, int input) {
  std::vector<const char*> words = {program.c_str()};
  for (const std::string& argument : arguments) words.push_back(argument.c_str());
  words.push_back(nullptr);
  const pid_t parent = getpid();

  // Unlike fork, this runs no library's handlers; the child makes only plain system calls.
  id_ = _Fork();
  if (id_ < 0) throw std::system_error(errno, std::generic_category(), "cannot start a process");
  if (id_ > 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  setpgid(0, 0);
  // Outside the foreground group, writing to a terminal could stop it.
  signal(SIGTTOU, SIG_IGN);
  if (input >= 0) dup2(input, STDIN_FILENO);
  if (getppid() == parent) execv(words[0], const_cast<char**>(words.data()));
  _exit(127);
}

Process::~Process() { Wait(std::chrono::milliseconds(0)); }

void Process::Reap(int flags) {
  int status = 0;
  if (exit_ || TEMP_FAILURE_RETRY(waitpid(id_, &status, flags)) == 0) return;
  exit_ = {WIFSIGNALED(status), WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status)};
}

std::optional<Process::Exit> Process::Poll() {
  Reap(WNOHANG);
  return exit_;
}

void Process::Signal(int signal) {
  if (!Poll()) kill(id_, signal);
}

Process::Exit Process::Wait(std::chrono::milliseconds patience) {
  const auto end = std::chrono::steady_clock::now() + patience;
  while (!Poll() && std::chrono::steady_clock::now() < end) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  Signal(SIGKILL);
  Reap(0);
  return exit_.value_or(Exit{true, SIGKILL});
}

}  // namespace quarry
