#include "model/jinja/expression.h"

#include <algorithm>
#include <charconv>

#include "model/jinja/library.h"
#include "model/jinja/operators.h"

namespace quarry::jinja {
namespace {

// Each function parses one level of precedence, as Jinja has them.

Expression Constant(Value value) {
  return [value = std::move(value)](Scope&) { return value; };
}

// Calls `item` for each of a list that has commas, and ends with `end`.
void ParseItems(Tokens& tokens, std::string_view end, const std::function<void()>& item) {
  while (!tokens.Accept(end)) {
    item();
    if (!tokens.Sees(end)) tokens.Expect(",");
  }
}

List Evaluate(const std::vector<Expression>& items, Scope& scope) {
  List values;
  for (const Expression& item : items) values.push_back(item(scope));
  return values;
}

struct Call {
  Arguments operator()(Scope& scope) const {
    Arguments arguments{Evaluate(positional, scope)};
    for (const auto& [name, value] : named) arguments.named.emplace_back(name, value(scope));
    return arguments;
  }

  std::vector<Expression> positional;
  std::vector<std::pair<std::string, Expression>> named;
};

// Without arguments, unless a bracket comes next.
Call ParseCall(Tokens& tokens) {
  Call call;
  if (!tokens.Accept("(")) return call;
  ParseItems(tokens, ")", [&] {
    if (!tokens.Sees("=", 1)) return call.positional.push_back(ParseExpression(tokens));
    const std::string name = tokens.Name();
    tokens.Take();
    call.named.emplace_back(name, ParseExpression(tokens));
  });
  return call;
}

Expression ParseArray(Tokens& tokens, std::string_view end, std::vector<Expression> items = {}) {
  ParseItems(tokens, end, [&] { items.push_back(ParseExpression(tokens)); });
  const Value::Kind kind = end == ")" ? Value::Kind::kTuple : Value::Kind::kPlain;
  return [=](Scope& scope) { return Value(Evaluate(items, scope), kind); };
}

Expression ParseDict(Tokens& tokens) {
  std::vector<Expression> items;
  ParseItems(tokens, "}", [&] {
    items.push_back(ParseExpression(tokens));
    tokens.Expect(":");
    items.push_back(ParseExpression(tokens));
  });
  return [=](Scope& scope) {
    const List values = Evaluate(items, scope);
    Dict dict;
    for (size_t i = 0; i < values.size(); i += 2) Set(dict, values[i], values[i + 1]);
    return Value(dict);
  };
}

template <typename Number>
Expression ParseNumber(Tokens& tokens) {
  const std::string text = tokens.Take().text;
  Number number = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc())
    Unsupported("the number " + text);
  return Constant(number);
}

Expression ParsePrimary(Tokens& tokens) {
  if (tokens.Peek().kind == Token::kInteger) return ParseNumber<int64_t>(tokens);
  if (tokens.Peek().kind == Token::kFloat) return ParseNumber<double>(tokens);
  if (tokens.Peek().kind == Token::kString) {
    std::string text;
    while (tokens.Peek().kind == Token::kString) text += tokens.Take().text;
    return Constant(text);
  }
  if (tokens.Accept("[")) return ParseArray(tokens, "]");
  if (tokens.Accept("{")) return ParseDict(tokens);
  if (tokens.Accept("(")) {
    if (tokens.Sees(")")) return ParseArray(tokens, ")");
    Expression first = ParseExpression(tokens);
    if (tokens.Accept(",")) return ParseArray(tokens, ")", {first});
    tokens.Expect(")");
    return first;
  }
  const std::string name = tokens.Name();
  if (name == "true" || name == "True") return Constant(true);
  if (name == "false" || name == "False") return Constant(false);
  if (name == "none" || name == "None") return Constant(nullptr);
  if (name == "varargs" || name == "kwargs" || name == "caller") Unsupported("'" + name + "'");
  return [name = Value(name)](Scope& scope) { return scope.Get(name); };
}

Expression ParseSubscript(Tokens& tokens, const Expression& subject) {
  std::vector<Expression> bounds;
  do {
    const bool left_out = tokens.Sees(":") || tokens.Sees("]");
    bounds.push_back(left_out ? Constant(nullptr) : ParseExpression(tokens));
  } while (bounds.size() < 3 && tokens.Accept(":"));
  tokens.Expect("]");
  return [=](Scope& scope) {
    const Value value = subject(scope);
    const List at = Evaluate(bounds, scope);
    if (at.size() == 1) return Item(value, at[0]);
    return Slice(value, at[0], at[1], at.size() == 3 ? at[2] : nullptr);
  };
}

Expression ParsePostfix(Tokens& tokens, Expression left) {
  for (;;) {
    if (tokens.Accept("[")) {
      left = ParseSubscript(tokens, left);
    } else if (tokens.Sees("(")) {
      left = [left, call = ParseCall(tokens)](Scope& s) { return left(s).Call(call(s)); };
    } else if (!tokens.Accept(".")) {
      return left;
    } else if (tokens.Peek().kind == Token::kInteger) {
      left = [left, at = ParseNumber<int64_t>(tokens)](Scope& s) { return Item(left(s), at(s)); };
    } else {
      left = [left, name = tokens.Name()](Scope& s) { return Attribute(left(s), name); };
    }
  }
}

Expression ParseTest(Tokens& tokens, const Expression& subject) {
  const bool negated = tokens.Accept("not");
  const std::string name = tokens.Name();
  const bool has_bare_argument =
      tokens.Peek().kind == Token::kSign
          ? tokens.Sees("[") || tokens.Sees("{")
          : !tokens.Sees("else") && !tokens.Sees("or") && !tokens.Sees("and");
  const Call call =
      has_bare_argument ? Call{{ParsePostfix(tokens, ParsePrimary(tokens))}} : ParseCall(tokens);
  return [=](Scope& scope) { return Value(Test(name, subject(scope), call(scope)) != negated); };
}

Expression ParseSigned(Tokens& tokens) {
  if (!tokens.Sees("-") && !tokens.Sees("+")) return ParsePostfix(tokens, ParsePrimary(tokens));
  const int64_t sign = tokens.Take().text == "-" ? -1 : 1;
  return [sign, operand = ParseSigned(tokens)](Scope& scope) {
    const Value value = operand(scope);
    return value.is_integer() ? Calculate("*", sign, value) : Value(sign * value.Number());
  };
}

Expression ParseFiltered(Tokens& tokens) {
  Expression left = ParseSigned(tokens);
  for (;;) {
    if (tokens.Accept("is")) {
      left = ParseTest(tokens, left);
    } else if (tokens.Accept("|")) {
      const std::string name = tokens.Name();
      left = [left, name, call = ParseCall(tokens)](Scope& scope) {
        return Filter(name, left(scope), call(scope));
      };
    } else {
      return left;
    }
  }
}

Expression ParseArithmetic(Tokens& tokens, size_t level = 0) {
  static const std::vector<std::vector<std::string>> kLevels = {
      {"+", "-"}, {"~"}, {"*", "/", "//", "%"}};
  if (level == kLevels.size()) return ParseFiltered(tokens);
  Expression left = ParseArithmetic(tokens, level + 1);
  while (std::ranges::any_of(kLevels[level], [&](auto& sign) { return tokens.Sees(sign); })) {
    const std::string sign = tokens.Take().text;
    left = [left, sign, right = ParseArithmetic(tokens, level + 1)](Scope& scope) {
      const Value first = left(scope);
      return Calculate(sign, first, right(scope));
    };
  }
  return left;
}

// `a < b < c` is `a < b and b < c`.
Expression ParseComparison(Tokens& tokens) {
  struct Link {
    bool negated;
    std::string sign;
    Expression right;
  };
  Expression first = ParseArithmetic(tokens);
  std::vector<Link> links;
  for (;;) {
    const bool negated = tokens.Sees("in", 1) && tokens.Accept("not");
    constexpr std::array kSigns = {"==", "!=", "<", "<=", ">", ">=", "in"};
    if (std::ranges::none_of(kSigns, [&](const char* sign) { return tokens.Sees(sign); })) break;
    links.push_back({negated, tokens.Take().text, ParseArithmetic(tokens)});
  }
  if (links.empty()) return first;
  return [=](Scope& scope) -> Value {
    Value left = first(scope);
    for (const Link& link : links) {
      const Value right = link.right(scope);
      if (Compare(link.sign, left, right) == link.negated) return false;
      left = right;
    }
    return true;
  };
}

Expression ParseNot(Tokens& tokens) {
  if (!tokens.Accept("not")) return ParseComparison(tokens);
  return [operand = ParseNot(tokens)](Scope& scope) { return Value(!operand(scope).IsTrue()); };
}

Expression ParseLogic(Tokens& tokens, bool is_or) {
  const auto operand = [&] { return is_or ? ParseLogic(tokens, false) : ParseNot(tokens); };
  Expression left = operand();
  while (tokens.Accept(is_or ? "or" : "and")) {
    left = [left, is_or, right = operand()](Scope& scope) {
      const Value first = left(scope);
      return first.IsTrue() == is_or ? first : right(scope);
    };
  }
  return left;
}

}  // namespace

Value Scope::Get(const Value& name) {
  const Value* own = Find(variables, name);
  return own ? *own : outer ? outer->Get(name) : Value();
}

Expression ParseCondition(Tokens& tokens) { return ParseLogic(tokens, /*is_or=*/true); }

Expression ParseExpression(Tokens& tokens) {
  Expression chosen = ParseCondition(tokens);
  while (tokens.Accept("if")) {
    const Expression test = ParseCondition(tokens);
    const Expression other = tokens.Accept("else") ? ParseExpression(tokens) : Constant({});
    chosen = [=](Scope& scope) { return test(scope).IsTrue() ? chosen(scope) : other(scope); };
  }
  return chosen;
}

}  // namespace quarry::jinja
