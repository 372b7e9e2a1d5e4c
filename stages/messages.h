#pragma once

#include "model/layers.h"
#include "proto/tasks.pb.h"
#include "quant/grid.h"

namespace quarry {

// Between jobs' settings and the types of model/ and quant/, which know nothing of Protobuf.

inline Grid FromMessage(const proto::Grid& grid) {
  return {.bits = static_cast<int>(grid.bits()),
          .group_size = grid.group_size(),
          .symmetric = grid.symmetric(),
          .number = static_cast<Number>(grid.number()),
          .balanced = grid.balanced()};
}

inline proto::Grid ToMessage(const Grid& grid) {
  proto::Grid message;
  message.set_bits(grid.bits);
  message.set_group_size(grid.group_size);
  message.set_symmetric(grid.symmetric);
  message.set_balanced(grid.balanced);
  message.set_number(static_cast<uint32_t>(grid.number));
  return message;
}

inline Unit FromMessage(const proto::Unit& unit) {
  return {unit.block(), static_cast<Unit::Span>(unit.span())};
}

inline proto::Unit ToMessage(const Unit& unit) {
  proto::Unit message;
  message.set_block(unit.block);
  message.set_span(unit.span);
  return message;
}

// By index of LayerSet, from grids by layer name.
inline std::map<int, Grid> SetGrids(const std::vector<LayerSet>& sets,
                                    const google::protobuf::Map<std::string, proto::Grid>& layers) {
  std::map<int, Grid> grids;
  for (int set = 0; set < std::ssize(sets); ++set) {
    const auto found = layers.find(sets[set].layers.front().name);
    if (found != layers.end()) grids[set] = FromMessage(found->second);
  }
  return grids;
}

}  // namespace quarry
