#include "cli/completion.h"

#include <CLI/CLI.hpp>
#include <format>
#include <map>
#include <ranges>
#include <vector>

#include "base/text.h"

namespace quarry {
namespace {

// What may follow each command, by its path, such as "quarry watch add".
using Words = std::map<std::string, std::vector<std::string>>;

void Gather(const CLI::App& command, const std::string& path, Words& words) {
  for (const CLI::Option* option : command.get_options()) {
    for (const std::string& name : option->get_lnames()) words[path].push_back("--" + name);
  }
  for (const CLI::App* inner : command.get_subcommands(nullptr)) {
    words[path].push_back(inner->get_name());
    Gather(*inner, path + " " + inner->get_name(), words);
  }
}

// Where no word fits, the shell completes file names.
constexpr std::string_view kBash = R"sh(_quarry() {{
  local words word=${{COMP_WORDS[COMP_CWORD]}}
  case "quarry ${{COMP_WORDS[*]:1:$COMP_CWORD-1}} " in
{}  esac
  [[ $word != -* && " $words" != *\ [a-z]* ]] || COMPREPLY=($(compgen -W "$words" -- "$word"))
}}
complete -o default -F _quarry quarry
)sh";

constexpr std::string_view kFish = R"sh(function __quarry_words
  switch (string join ' ' quarry (commandline -opc)[2..] '')
{}  end
end
complete -c quarry -a '(__quarry_words)'
)sh";

}  // namespace

std::string CompletionScript(const CLI::App& app, const std::string& shell) {
  Words words;
  Gather(app, "quarry", words);
  std::string cases;
  // Backwards, so that a command comes before those that it lies in.
  for (const auto& [path, own] : std::views::reverse(words)) {
    cases += shell == "fish"
                 ? std::format("    case '{} *'\n      printf '%s\\n' {}\n", path, Join(own, " "))
                 : std::format("    '{} '*) words='{}' ;;\n", path, Join(own, " "));
  }
  if (shell == "fish") return std::format(kFish, cases);
  return (shell == "zsh" ? "autoload -U +X bashcompinit && bashcompinit\n" : "") +
         std::format(kBash, cases);
}

}  // namespace quarry
