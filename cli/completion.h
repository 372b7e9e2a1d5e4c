#pragma once

#include <string>

namespace CLI {
class App;
}

namespace quarry {

// A script that completes the app's commands and options in "bash", "zsh" or "fish".
std::string CompletionScript(const CLI::App& app, const std::string& shell);

}  // namespace quarry
