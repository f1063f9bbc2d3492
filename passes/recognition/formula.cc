// Makes, takes apart and rewrites terms. The algebra is in simplify.cc.
#include "graft/passes/recognition/formula.h"

#include <algorithm>
#include <bit>
#include <set>

namespace graft::recognition {
namespace {

auto Identity(const Term& term) {
  return std::tuple(term.form, term.type, term.fn,
                    std::bit_cast<uint64_t>(term.number), term.tensor,
                    term.wrap);
}

size_t Hash(const Term& term) {
  size_t hash = static_cast<size_t>(term.form);
  const auto mix = [&](uint64_t part) { hash = hash * 1000003 ^ part; };
  mix(static_cast<uint64_t>(term.fn));
  mix(std::bit_cast<uint64_t>(term.number));
  mix(term.index.offset.offset());
  mix(term.index.vars());
  mix(term.tensor.node);
  for (const Expr operand : term.of) mix(operand);
  return hash;
}

}  // namespace

Expr Formula::Intern(Term term) {
  const size_t hash = Hash(term);
  for (auto [entry, end] = by_hash_.equal_range(hash); entry != end; ++entry) {
    const Term& known = terms_[entry->second];
    if (Identity(known) == Identity(term) && known.of == term.of &&
        known.index == term.index &&
        (term.form != Form::kScore || known.vars == term.vars))
      return entry->second;
  }
  term.vars |= term.index.vars();
  term.scored = term.form == Form::kScore;
  term.reads = term.form == Form::kRead || term.form == Form::kGiven;
  for (const Expr operand : term.of) {
    term.vars |= terms_[operand].vars;
    term.scored = term.scored || terms_[operand].scored;
    term.reads = term.reads || terms_[operand].reads;
  }
  if (term.form == Form::kNumber ||
      (term.form == Form::kIndex && term.index.is_number())) {
    term.cases = 1;
  } else if (term.Is(Fn::kSelect) && terms_[term.of[1]].cases > 0 &&
             terms_[term.of[2]].cases > 0) {
    term.cases = std::min(terms_[term.of[1]].cases + terms_[term.of[2]].cases,
                          kMaxScoreTerms);
  }
  terms_.push_back(std::move(term));
  return by_hash_.emplace(hash, static_cast<Expr>(terms_.size() - 1))->second;
}

Expr Formula::Number(DType type, double value) {
  if (IsInteger(type)) return Index({static_cast<int64_t>(value)}, type);
  return Intern({.type = type, .number = value});
}

Expr Formula::Index(const Affine& index, DType type) {
  return Intern({.form = Form::kIndex, .type = type, .index = index});
}

Expr Formula::Read(const Element& element) {
  std::vector<Expr> index;
  index.reserve(element.index.size());
  for (const Affine& along : element.index) index.push_back(Index(along));
  return Read(element.value, std::move(index), false);
}

Expr Formula::Read(Value tensor, std::vector<Expr> index, bool wrap) {
  return Intern({.form = Form::kRead,
                 .type = region_.type(tensor).dtype,
                 .tensor = tensor,
                 .wrap = wrap,
                 .of = std::move(index)});
}

Expr Formula::Score(DType type, VarSet vars) {
  return Intern({.form = Form::kScore, .type = type, .vars = vars});
}

Expr Formula::Given(Value tensor, DType type, VarSet vars) {
  return Intern(
      {.form = Form::kGiven, .type = type, .tensor = tensor, .vars = vars});
}

Expr Formula::Plain(Fn fn, std::vector<Expr> of) {
  const DType type = IsComparison(fn) || fn == Fn::kIsNan
                         ? DType::kBool
                         : terms_[of.back()].type;
  return Intern(
      {.form = Form::kApply, .type = type, .fn = fn, .of = std::move(of)});
}

Expr Formula::Where(Expr condition, Expr then, double otherwise) {
  return Select(condition, then, Number(terms_[then].type, otherwise));
}

Expr Formula::All(const std::vector<Expr>& conditions) {
  Expr all = Bool(true);
  for (const Expr condition : conditions)
    all = Apply(Fn::kAnd, {all, condition});
  return all;
}

std::optional<double> Formula::AsNumber(Expr x) const {
  const Term& term = terms_[x];
  if (term.cases != 1) return std::nullopt;
  return term.form == Form::kNumber
             ? term.number
             : static_cast<double>(term.index.offset.offset());
}

std::optional<Element> Formula::AsElement(Expr x) const {
  const Term& term = terms_[x];
  if (term.form != Form::kRead || term.wrap) return std::nullopt;
  Element element{term.tensor, {}};
  for (const Expr along : term.of) {
    if (terms_[along].form != Form::kIndex) return std::nullopt;
    element.index.push_back(terms_[along].index);
  }
  return element;
}

Expr Formula::Bare(Expr x) const {
  while (terms_[x].form == Form::kCast && IsArithmeticFloat(terms_[x].type) &&
         IsArithmeticFloat(terms_[terms_[x].of[0]].type))
    x = terms_[x].of[0];
  return x;
}

std::vector<Expr> Formula::TermsOf(Expr x) const {
  std::vector<bool> used(x + 1);
  used[x] = true;
  std::vector<Expr> all;
  for (Expr at = x; at >= 0; --at) {
    if (!used[at]) continue;
    all.push_back(at);
    for (const Expr operand : terms_[at].of) used[operand] = true;
  }
  std::reverse(all.begin(), all.end());
  return all;
}

std::vector<Expr> Formula::Conjuncts(Expr x) const {
  std::vector<Expr> conjuncts;
  for (std::set<Expr> pending = {x}; !pending.empty();) {
    const Expr at = pending.extract(std::prev(pending.end())).value();
    if (terms_[at].Is(Fn::kAnd)) {
      pending.insert(terms_[at].of.begin(), terms_[at].of.end());
    } else if (AsNumber(at) != 1.0) {
      conjuncts.push_back(at);
    }
  }
  return conjuncts;
}

Expr Formula::Rebuild(Expr x, std::map<Expr, Expr>& done) {
  if (const auto found = done.find(x); found != done.end())
    return found->second;
  const Term& term = terms_[x];
  // A tensor is also read where the assumption fails, and an index that was
  // simplified under it might be out of range there.
  if (assuming_ && term.form == Form::kRead) return done[x] = x;
  std::vector<Expr> of = term.of;
  for (Expr& operand : of) operand = Rebuild(operand, done);
  const bool facts_apply =
      !facts_.empty() &&
      (term.form == Form::kTest ||
       (IsInteger(term.type) && (term.Is(Fn::kMin) || term.Is(Fn::kMax))));
  Expr result = x;
  if (of == term.of && !facts_apply) return done[x] = x;
  if (term.form == Form::kTest) result = Test(term.index);
  if (term.form == Form::kRead) result = Read(term.tensor, of, term.wrap);
  if (term.form == Form::kCast) result = CastTo(of[0], term.type);
  if (term.form == Form::kApply) result = Apply(term.fn, of);
  if (const std::optional<int> origin = Origin(x))
    origins_.try_emplace(result, *origin);
  return done[x] = result;
}

Expr Formula::Replace(Expr x, std::map<Expr, Expr> replacements) {
  return Rebuild(x, replacements);
}

Expr Formula::Assume(Expr x, Expr condition) {
  std::map<Expr, Expr> known;
  std::vector<Affine> facts;
  for (const Expr holds : Conjuncts(condition)) {
    known[holds] = Bool(true);
    known[Not(holds)] = Bool(false);
    const Term& term = terms_[holds];
    if (term.form == Form::kTest) facts.push_back(term.index);
    if (term.Is(Fn::kEq) && terms_[term.of[1]].cases == 1)
      known[term.of[0]] = term.of[1];
  }
  facts_ = std::move(facts);
  assuming_ = true;
  const Expr result = Rebuild(x, known);
  assuming_ = false;
  facts_.clear();
  return result;
}

std::optional<int> Formula::Origin(Expr x) const {
  const auto found = origins_.find(x);
  return found == origins_.end() ? std::nullopt : std::optional(found->second);
}

void Formula::AddHome(Expr x, const Element& element) {
  origins_.try_emplace(x, element.value.node);
  const Term& term = terms_[x];
  if (term.cases != 1 && term.vars == element.vars())
    homes_[x].push_back(element);
}

}  // namespace graft::recognition
