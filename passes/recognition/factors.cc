#include "graft/passes/recognition/factors.h"

#include <algorithm>
#include <cmath>

namespace graft::recognition {
namespace {

// A term that is shared along many paths would fall into too many parts.
constexpr int kMaxParts = 48;

class Factoriser {
 public:
  Factoriser(Formula& f, Factors& out) : f_(f), out_(out) {}

  void Add(Expr x, bool inverse) {
    x = f_.Bare(x);
    if (++parts_ > kMaxParts || !Split(x, inverse))
      (inverse ? out_.below : out_.above).push_back(x);
  }

 private:
  bool Split(Expr x, bool inverse) {
    const Term& term = f_[x];
    if (const std::optional<double> number = f_.AsNumber(x)) {
      const double factor = inverse ? 1 / *number : *number;
      if (std::isfinite(factor)) out_.gain *= factor;
      return std::isfinite(factor);
    }
    if (term.Is(Fn::kMul) || term.Is(Fn::kDiv)) {
      Add(term.of[0], inverse);
      Add(term.of[1], inverse != term.Is(Fn::kDiv));
    } else if (term.Is(Fn::kNeg)) {
      out_.gain = -out_.gain;
      Add(term.of[0], inverse);
    } else if (term.Is(Fn::kPow) && f_.AsNumber(term.of[1]) == -1.0) {
      Add(term.of[0], !inverse);
    } else {
      return !inverse && (SplitSelect(term) || SplitLogarithm(term));
    }
    return true;
  }

  bool SplitSelect(const Term& term) {
    if (!term.Is(Fn::kSelect)) return false;
    const bool zero_if_true = f_.AsNumber(term.of[1]) == 0.0;
    if (!zero_if_true && f_.AsNumber(term.of[2]) != 0.0) return false;
    const Expr keep = zero_if_true ? f_.Not(term.of[0]) : term.of[0];
    const Expr kept = term.of[zero_if_true ? 2 : 1];
    if (f_[kept].cases > 0) {
      out_.masks.push_back(keep);
    } else {
      out_.guards.push_back({keep, kept});
    }
    Add(kept, false);
    return true;
  }

  // exp(log(p)), exp(x - log(sum)) and exp(x - (log(sum) + max)).
  bool SplitLogarithm(const Term& term) {
    if (!term.Is(Fn::kExp)) return false;
    const Term& power = f_[f_.Bare(term.of[0])];
    if (power.Is(Fn::kLog)) {
      Add(power.of[0], false);
      return true;
    }
    if (!power.Is(Fn::kSub)) return false;
    Expr rest = power.of[0];
    const Term* offset = &f_[f_.Bare(power.of[1])];
    if (offset->Is(Fn::kAdd)) {
      const size_t log = f_[offset->of[0]].Is(Fn::kLog) ? 0 : 1;
      rest = f_.Apply(Fn::kSub,
                      {rest, f_.CastTo(offset->of[1 - log], f_[rest].type)});
      offset = &f_[offset->of[log]];
    }
    if (!offset->Is(Fn::kLog)) return false;
    Add(f_.Apply(Fn::kExp, {rest}), false);
    Add(offset->of[0], true);
    return true;
  }

  Formula& f_;
  Factors& out_;
  int parts_ = 0;
};

}  // namespace

void Factors::Include(Formula& f, Expr x) {
  Factoriser(f, *this).Add(x, false);
}

Factors Factorise(Formula& f, Expr x) {
  Factors factors;
  factors.Include(f, x);
  return factors;
}

std::vector<Factors> SplitSums(Formula& f, const Factors& factors,
                               const std::function<bool(Expr)>& wanted) {
  const auto holds_wanted = [&](Expr x) {
    return (f[x].Is(Fn::kAdd) || f[x].Is(Fn::kSub)) &&
           std::ranges::any_of(f.TermsOf(x), wanted);
  };
  std::vector<Factors> done;
  std::vector<Factors> pending = {factors};
  for (int step = 0; !pending.empty(); ++step) {
    Factors next = std::move(pending.back());
    pending.pop_back();
    const auto sum = std::ranges::find_if(next.above, holds_wanted);
    if (step >= kMaxParts || sum == next.above.end() ||
        std::ranges::any_of(next.above, wanted)) {
      done.push_back(std::move(next));
      continue;
    }
    const Term& term = f[*sum];
    next.above.erase(sum);
    for (const size_t side : {1, 0}) {
      Factors& addend = pending.emplace_back(next);
      if (side == 1 && term.Is(Fn::kSub)) addend.gain = -addend.gain;
      addend.Include(f, term.of[side]);
    }
  }
  return done;
}

std::vector<Addend> Addends(const Formula& f, Expr x,
                            const std::function<bool(Expr)>& divisible) {
  std::vector<Addend> done;
  std::vector<Addend> pending = {{1, x}};
  for (int step = 0; !pending.empty(); ++step) {
    const auto [weight, at] = pending.back();
    pending.pop_back();
    if (step >= kMaxParts || !divisible(at)) {
      done.push_back({weight, at});
      continue;
    }
    const Term& term = f[f.Bare(at)];
    double factor = term.Is(Fn::kNeg) ? -1 : kInfinity;
    if (term.Is(Fn::kMul) || term.Is(Fn::kDiv)) {
      factor = f.AsNumber(term.of[1]).value_or(std::nan(""));
      if (term.Is(Fn::kDiv)) factor = 1 / factor;
    }
    if (term.Is(Fn::kAdd) || term.Is(Fn::kSub)) {
      pending.push_back({term.Is(Fn::kAdd) ? weight : -weight, term.of[1]});
      pending.push_back({weight, term.of[0]});
    } else if (std::isfinite(static_cast<float>(weight * factor))) {
      pending.push_back({weight * factor, term.of[0]});
    } else {
      done.push_back({weight, term.scored ? f.Bare(at) : at});
    }
  }
  return done;
}

}  // namespace graft::recognition
