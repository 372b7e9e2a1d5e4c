#pragma once

#include <google/protobuf/message.h>
#include <yaml-cpp/yaml.h>

#include <map>
#include <span>
#include <string>

#include "base/file.h"

namespace quarry {

// A file of up to 1 MiB with one document. `what` names its kind in messages.
YAML::Node LoadYaml(const fs::path& path, std::string_view what);

// As a user would have written it.
YAML::Node ToYaml(const google::protobuf::Message& message);

// Fills messages from YAML by their field names. A fault is an InputError that names the line, or
// the setting that gave the value. A `path` is the dotted keys that lead to a node.
class Reader {
 public:
  explicit Reader(fs::path file) : file_(std::move(file)) {}

  // `root` with each KEY.PATH=VALUE applied.
  YAML::Node Set(YAML::Node root, std::span<const std::string> settings);

  // Each key replaces what the message has there, or adds to it if it has keys of its own. Fields
  // that are maps are left to the caller.
  void ReadMessage(const YAML::Node& node, const std::string& path,
                   google::protobuf::Message& message);

  [[noreturn]] void Fail(const YAML::Node& node, const std::string& path,
                         std::string_view message) const;

 private:
  using Field = google::protobuf::FieldDescriptor;
  using Message = google::protobuf::Message;

  YAML::Node With(const YAML::Node& node, const std::string& path, const std::string& keys,
                  const YAML::Node& value, const std::string& origin);
  const std::string* Setting(const std::string& path) const;

  void ReadField(const YAML::Node& node, const std::string& path, const Field& field,
                 Message& message);
  bool ReadShortForm(const YAML::Node& node, const std::string& path, const Field& field,
                     Message& message);
  void ReadValue(const YAML::Node& node, const std::string& path, const Field& field,
                 Message& message) const;
  void ReadItem(const YAML::Node& node, const std::string& path, Message& item);

  bool Boolean(const YAML::Node& node, const std::string& path) const;
  int64_t Number(const YAML::Node& node, const std::string& path, const Field& field) const;
  double Real(const YAML::Node& node, const std::string& path, const Field& field) const;
  uint64_t Amount(const YAML::Node& node, const std::string& path, const Field& field) const;
  std::string Text(const YAML::Node& node, const std::string& path, const Field& field) const;

  fs::path file_;
  // Key path -> the --set that gave it.
  std::map<std::string, std::string> settings_;
  int values_ = 0;
};

}  // namespace quarry
