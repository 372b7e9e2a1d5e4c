#pragma once

#include <functional>
#include <string>

#include "model/jinja/tokens.h"
#include "model/jinja/value.h"

namespace quarry::jinja {

// The variables of the template, of one turn of a loop, or of one call of a macro.
struct Scope {
  Dict variables;
  Scope* outer = nullptr;

  Value Get(const Value& name);
};

using Expression = std::function<Value(Scope&)>;

// With any `if` and `else` that follow, or without.
Expression ParseExpression(Tokens& tokens);
Expression ParseCondition(Tokens& tokens);

}  // namespace quarry::jinja
