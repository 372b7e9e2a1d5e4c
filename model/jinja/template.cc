#include "model/jinja/template.h"

#include <algorithm>

#include "base/error.h"
#include "model/jinja/expression.h"
#include "model/jinja/library.h"

namespace quarry::jinja {
namespace {

constexpr int kDeepestBlocks = 64;
constexpr int kDeepestCalls = 32;
constexpr int64_t kMostSteps = 10'000'000;

// One rendering.
struct Run {
  void Write(std::string_view more) {
    CheckLength(text.size() + more.size());
    text += more;
  }

  void Step() {
    if (++steps > kMostSteps || calls > kDeepestCalls)
      throw InputError("the model's chat template does not come to an end");
  }

  std::string text;
  int64_t steps = 0;
  int calls = 0;
};

enum class Flow { kNext, kBreak, kContinue };
using Statement = std::function<Flow(Scope&, Run&)>;
using Names = std::vector<std::string>;

// What the body writes, as a value.
Value Capture(const Statement& body, Scope& scope, Run& run) {
  std::string before = std::exchange(run.text, "");
  if (body(scope, run) != Flow::kNext) Unsupported("'break' or 'continue' out of a block");
  return std::exchange(run.text, std::move(before));
}

void Assign(const Names& names, const Value& value, Scope& scope) {
  const List values = names.size() == 1 ? List{value} : value.Items();
  if (values.size() != names.size()) throw Refusal("the template unpacks a list of another length");
  for (size_t i = 0; i < names.size(); ++i) Set(scope.variables, names[i], values[i]);
}

Value LoopVariable(const List& items, int64_t i) {
  const int64_t size = std::ssize(items);
  const Function cycle = [i](const Arguments& given) {
    if (given.positional.empty()) throw Refusal("the template cycles through nothing");
    return given.positional[i % std::ssize(given.positional)];
  };
  return {Dict{{"index0", i},
               {"index", i + 1},
               {"first", i == 0},
               {"last", i + 1 == size},
               {"length", size},
               {"revindex0", size - i - 1},
               {"revindex", size - i},
               {"previtem", i > 0 ? items[i - 1] : Value()},
               {"nextitem", i + 1 < size ? items[i + 1] : Value()},
               {"depth0", int64_t{0}},
               {"depth", int64_t{1}},
               {"cycle", cycle}},
          Value::Kind::kNamespace};
}

class Parser {
 public:
  explicit Parser(std::string_view source) : tokens_(source) {}

  // Up to a tag that begins with one of `ends`, of which it takes only the "{%".
  Statement Body(const Names& ends = {}) {
    if (++depth_ > kDeepestBlocks) Unsupported("very deep blocks");
    std::vector<Statement> statements;
    while (tokens_.Peek().kind != Token::kEnd || !ends.empty()) {
      if (!tokens_.Accept("{%")) {
        statements.push_back(Output());
        continue;
      }
      if (std::ranges::any_of(ends, [&](const auto& end) { return tokens_.Sees(end); })) break;
      statements.push_back(Tag());
      tokens_.Expect("%}");
    }
    --depth_;
    return [statements = std::move(statements)](Scope& scope, Run& run) {
      run.Step();
      for (const Statement& statement : statements) {
        if (const Flow flow = statement(scope, run); flow != Flow::kNext) return flow;
      }
      return Flow::kNext;
    };
  }

 private:
  // From the end of one tag into the next of `ends`.
  Statement Block(const Names& ends) {
    tokens_.Expect("%}");
    return Body(ends);
  }

  Statement BlockUntil(const std::string& end) {
    Statement body = Block({end});
    tokens_.Take();
    return body;
  }

  Statement Output() {
    Expression value;
    if (tokens_.Peek().kind == Token::kText) {
      value = [text = Value(tokens_.Take().text)](Scope&) { return text; };
    } else {
      tokens_.Expect("{{");
      value = ParseExpression(tokens_);
      tokens_.Expect("}}");
    }
    return [value](Scope& scope, Run& run) {
      run.Write(value(scope).Str());
      return Flow::kNext;
    };
  }

  Statement Tag() {
    if (tokens_.Accept("if")) return If();
    if (tokens_.Accept("for")) return For();
    if (tokens_.Accept("set")) return Assignment();
    if (tokens_.Accept("macro")) return Macro();
    if (tokens_.Accept("break")) return [](Scope&, Run&) { return Flow::kBreak; };
    if (tokens_.Accept("continue")) return [](Scope&, Run&) { return Flow::kContinue; };
    // transformers' mark for what the assistant writes.
    tokens_.Expect("generation");
    return [body = BlockUntil("endgeneration")](Scope& scope, Run& run) {
      Scope inner{.outer = &scope};
      return body(inner, run);
    };
  }

  Statement If() {
    std::vector<std::pair<Expression, Statement>> branches;
    do {
      const Expression test = ParseCondition(tokens_);
      branches.emplace_back(test, Block({"elif", "else", "endif"}));
    } while (tokens_.Accept("elif"));
    const Statement otherwise = tokens_.Accept("else") ? Block({"endif"}) : nullptr;
    tokens_.Take();
    return [=](Scope& scope, Run& run) {
      for (const auto& [test, body] : branches) {
        if (test(scope).IsTrue()) return body(scope, run);
      }
      return otherwise ? otherwise(scope, run) : Flow::kNext;
    };
  }

  Names Targets() {
    const bool has_brackets = tokens_.Accept("(");
    Names names = {tokens_.Name()};
    while (tokens_.Accept(",")) names.push_back(tokens_.Name());
    if (has_brackets) tokens_.Expect(")");
    return names;
  }

  Statement For() {
    const Names names = Targets();
    tokens_.Expect("in");
    const Expression source = ParseCondition(tokens_);
    const Expression filter = tokens_.Accept("if") ? ParseExpression(tokens_) : nullptr;
    const Statement body = Block({"else", "endfor"});
    const Statement otherwise = tokens_.Accept("else") ? Block({"endfor"}) : nullptr;
    tokens_.Take();
    return [=](Scope& scope, Run& run) {
      const List all = source(scope).Items();
      const auto passes = [&](const Value& item) {
        run.Step();
        Scope inner{.outer = &scope};
        Assign(names, item, inner);
        return filter(inner).IsTrue();
      };
      List items;
      std::vector<size_t> places;
      for (size_t place = 0; place < all.size(); ++place) {
        if (filter && !passes(all[place])) continue;
        items.push_back(all[place]);
        places.push_back(place);
      }
      places.push_back(all.size());
      bool has_finished_one = false;
      for (int64_t i = 0; i < std::ssize(items); ++i) {
        Scope inner{{{"loop", LoopVariable(items, i)}}, &scope};
        Assign(names, items[i], inner);
        const Flow flow = body(inner, run);
        has_finished_one |= flow == Flow::kNext;
        if (flow == Flow::kBreak) break;
        // Jinja tests each item only as it comes to it, and so sees what the body has changed.
        for (size_t at = places[i] + 1; filter && at <= places[i + 1] && at < all.size(); ++at) {
          if (passes(all[at]) != (at == places[i + 1]))
            Unsupported("a loop that changes its own condition");
        }
      }
      Scope inner{.outer = &scope};
      return otherwise && !has_finished_one ? otherwise(inner, run) : Flow::kNext;
    };
  }

  Statement Assignment() {
    const Names names = Targets();
    const std::string attribute = names.size() == 1 && tokens_.Accept(".") ? tokens_.Name() : "";
    const Expression source = tokens_.Accept("=") ? ParseExpression(tokens_) : nullptr;
    const Statement body = source ? nullptr : BlockUntil("endset");
    return [=](Scope& scope, Run& run) {
      Scope inner{.outer = &scope};
      const Value value = source ? source(scope) : Capture(body, inner, run);
      if (attribute.empty()) {
        Assign(names, value, scope);
      } else if (const Value owner = scope.Get(names[0]); owner.kind() == Value::Kind::kNamespace) {
        if (!value.is_data()) Unsupported("a namespace that is given another, or a function");
        Set(*owner.dict(), attribute, value);
      } else {
        throw Refusal("the template sets an attribute of what is no namespace");
      }
      return Flow::kNext;
    };
  }

  Statement Macro() {
    const std::string name = tokens_.Name();
    Dict parameters;
    std::vector<Expression> defaults;
    tokens_.Expect("(");
    while (!tokens_.Accept(")")) {
      if (!parameters.empty()) tokens_.Expect(",");
      // A function stands for an argument that was left out, which `undefined` cannot.
      parameters.emplace_back(tokens_.Name(), Function());
      defaults.push_back(tokens_.Accept("=") ? ParseExpression(tokens_) : nullptr);
    }
    const Statement body = BlockUntil("endmacro");
    return [=](Scope& scope, Run& run) {
      // Any other scope could end while the macro lives on.
      if (scope.outer != nullptr) Unsupported("a macro inside a loop or a macro");
      const Function call = [&](const Arguments& arguments) {
        const List values = arguments.Bind(parameters);
        Scope inner{.outer = &scope};
        for (size_t i = 0; i < values.size(); ++i) {
          const auto& [parameter, left_out] = parameters[i];
          Set(inner.variables, parameter,
              values[i] != left_out ? values[i]
              : defaults[i]         ? defaults[i](inner)
                                    : Value());
        }
        ++run.calls;
        Value text = Capture(body, inner, run);
        --run.calls;
        return text;
      };
      Set(scope.variables, name, call);
      return Flow::kNext;
    };
  }

  Tokens tokens_;
  int depth_ = 0;
};

}  // namespace

Template::Template(std::string_view source)
    : render_([body = Parser(source).Body()](const Dict& variables) {
        Scope scope{Globals()};
        for (const auto& [name, value] : variables) Set(scope.variables, name, value);
        Run run;
        return Capture(body, scope, run).Text();
      }) {}

}  // namespace quarry::jinja
