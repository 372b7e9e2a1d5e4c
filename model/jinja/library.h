#pragma once

#include <optional>
#include <string>

#include "model/jinja/value.h"

namespace quarry::jinja {

// What templates call: Jinja's filters, tests and functions, with transformers' `tojson`, and
// Python's methods. One that is not implemented is an error only once it is called.

Value Filter(const std::string& name, const Value& value, const Arguments& arguments);
bool Test(const std::string& name, const Value& value, const Arguments& arguments);

// Bound to `value`. Nothing if Python has no such method.
std::optional<Value> Method(const Value& value, const std::string& name);

Dict Globals();

}  // namespace quarry::jinja
