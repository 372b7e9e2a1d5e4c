#pragma once

#include <format>
#include <map>
#include <string>
#include <vector>

namespace quarry {

// A result's file may be stored in pieces, to be read one after the other. Jobs then write their
// shares of one large file, and it is put together only where it is delivered.

// No path has the two slashes.
inline std::string PieceName(const std::string& file, size_t piece) {
  return std::format("{}//{:06}", file, piece);
}

// From a map by stored name: each file's pieces in order. One that is stored whole has one.
template <typename Map>
auto GroupPieces(const Map& stored) {
  using Piece = Map::mapped_type;
  std::map<std::string, std::vector<Piece>> files;
  for (const auto& [name, piece] : std::map<std::string, Piece>(stored.begin(), stored.end())) {
    files[name.substr(0, name.find("//"))].push_back(piece);
  }
  return files;
}

}  // namespace quarry
