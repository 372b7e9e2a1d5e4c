// `quarry watch`.

#include <iostream>

#include "base/text.h"
#include "cli/commands.h"
#include "cli/session.h"
#include "cli/watch_view.h"
#include "recipe/recipe.h"

namespace quarry {
namespace {

int Show(const Arguments& arguments, const std::function<proto::WatchList(Client&)>& ask) {
  proto::WatchList list;
  bool is_served = false;
  WithCoordinator(arguments, [&](Client& client, const Coordinator* own) {
    list = ask(client);
    is_served = own == nullptr;
  });
  const std::string text = list.watches().empty() ? "There is no watch." : LastNightsText(list);
  std::cout << Trim(arguments.json ? WatchListJson(list) : text) << '\n';
  if (!is_served && !list.watches().empty())
    std::cerr << "quarry: no pass is made until `quarry coordinator` is running\n";
  return 0;
}

}  // namespace

int WatchAddCommand(const Arguments& arguments) {
  const proto::Watch watch = LoadWatch(arguments.file, arguments.settings);
  return Show(arguments, [&](Client& client) {
    proto::WatchList list;
    *list.add_watches() = client.AddWatch(watch);
    return list;
  });
}

int WatchListCommand(const Arguments& arguments) { return Show(arguments, &Client::ListWatches); }

int WatchRemoveCommand(const Arguments& arguments) {
  WithCoordinator(arguments,
                  [&](Client& client, Coordinator*) { client.RemoveWatch(arguments.watch); });
  return 0;
}

int WatchNowCommand(const Arguments& arguments) {
  proto::PassRequest request;
  request.set_name(arguments.watch);
  request.set_dry_run(arguments.dry_run);
  return Show(arguments, [&](Client& client) { return client.PassNow(request); });
}

}  // namespace quarry
