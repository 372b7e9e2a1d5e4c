#pragma once

#include <string>
#include <string_view>

#include "model/jinja/value.h"

namespace quarry::jinja {

// One of + - * / // % ~.
Value Calculate(std::string_view sign, const Value& left, const Value& right);

// One of == != < <= > >= in.
bool Compare(std::string_view sign, const Value& left, const Value& right);

// `value.name`, which prefers a method to an item, and `value[key]`, which prefers the item.
Value Attribute(const Value& value, const std::string& name);
Value Item(const Value& value, const Value& key);

// Bounds that were left out are none.
Value Slice(const Value& value, const Value& start, const Value& stop, const Value& step);

}  // namespace quarry::jinja
