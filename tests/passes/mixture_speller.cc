// Attention that is more than one softmax times one tensor of values.
#include "graft/tests/passes/phrases.h"

namespace graft::test {
namespace {

class MixtureSpeller : Phrases {
 public:
  using Phrases::Phrases;

  Spelling InParts() {
    if (past_ == 0) keys_ = (past_ = 1) + queries_;
    std::vector<Part> parts = {PartOf("past_", past_, batch_),
                               PartOf("", queries_, batch_)};
    // A part that is hidden from every query has no scores left to find.
    windows_ = {2, 2};
    if (random_.OneIn(3)) {
      windows_ = {0, 0};
      const int64_t length = random_.Int(1, 2);
      parts.insert(parts.begin(), PartOf("prefix_", length, 1));
      past_ = past_ + length;
      keys_ = keys_ + length;
    }
    result_.reads_keys_whole = false;
    const Value q = Query("q");
    std::vector<Value> scores;
    Dim start;
    for (Part& part : parts) {
      part.columns = {3, start, part.columns.length};
      start = start + part.columns.length;
      scores.push_back(Product(q, Turned(part.key)));
    }
    if (random_.OneIn(3)) return Finish(ApartThroughout(parts, scores));
    const bool joins_keys = random_.OneIn(5);
    const Value s =
        Prepared(joins_keys ? Product(q, Turned(Joined(parts, &Part::key)))
                            : b_.Add(Concat{3}, scores));
    // A kept prefix may reach into any part.
    result_.window = 0;
    const Value p = MaybeMaskedAgain(Probabilities(s));
    if (!joins_keys && random_.OneIn(3))
      return Finish(Product(p, Joined(parts, &Part::value)));
    std::vector<Value> outputs;
    outputs.reserve(parts.size());
    for (const Part& part : parts)
      outputs.push_back(Product(b_.Add(part.columns, {p}), part.value));
    return Finish(Combined(Fn::kAdd, outputs));
  }

  Spelling Shared() {
    if (random_.OneIn(2)) return Differential();
    const Value s = Prepared(Product(Query("q"), Turned(PerHead("k", width_))));
    const Value p = Probabilities(s);
    const Value o = Product(p, PerHead("v", 2));
    if (random_.OneIn(3)) {
      // The keys attend to the queries as well.
      result_.sites = result_.branches = 2;
      result_.causal = false;
      return Finish(o, Product(Normalised(Turned(s)),
                               Stored("w", {batch_, heads_, queries_, 2})));
    }
    Value w = PerHead("w", 2);
    if (random_.OneIn(3)) {
      result_.sites = result_.branches = 2;
      const Value first = b_.Add(Slice{2, 0, 1}, {o});
      w = Apply(Fn::kAdd, w,
                Where(b_.Apply(Fn::kEq, {first, first}), first, Number(1)));
    }
    const Value second = Product(p, w);
    return random_.OneIn(3) ? Finish(Apply(Fn::kSub, o, second))
                            : Finish(o, second);
  }

  Spelling Reweighed() {
    const Value s = Prepared(Product(Query("q"), Turned(PerHead("k", width_))));
    if (random_.OneIn(5))
      return Finish(Product(Renormalised(s), PerHead("v", 2)));
    const bool squashes = random_.OneIn(2);
    Value p = squashes ? Sigmoid(s) : Probabilities(s);
    if (!squashes || random_.OneIn(2)) p = MaskedAgain(p);
    if (random_.OneIn(4)) p = WithFactors(p);
    return Finish(Product(p, PerHead("v", 2)));
  }

 private:
  struct Part {
    Value key;
    Value value;
    Slice columns;
  };

  Value Query(const char* name) {
    return Scaled(Stored(name, {batch_, heads_, queries_, width_}));
  }
  Value PerHead(const char* name, const Dim& width) {
    return Repeated(Stored(name, PerKey(width)));
  }

  Part PartOf(const std::string& prefix, const Dim& length, const Dim& batch) {
    const auto stored = [&](const char* name, const Dim& width) {
      const Value x =
          Repeated(Stored(prefix + name, {batch, kv_heads_, length, width}));
      return b_.Add(Broadcast{{batch_, heads_, length, width}}, {x});
    };
    return {stored("k", width_), stored("v", 2), {.length = length}};
  }

  Value Joined(const std::vector<Part>& parts, Value Part::* member) {
    std::vector<Value> all(parts.size());
    std::ranges::transform(parts, all.begin(), member);
    return b_.Add(Concat{2}, all);
  }

  Value Combined(Fn fn, std::vector<Value> values) {
    std::ranges::shuffle(values, random_.engine());
    Value all = values[0];
    for (size_t i = 1; i < values.size(); ++i) all = Apply(fn, all, values[i]);
    return all;
  }

  Value Prepared(Value s) {
    s = Modified(Scaled(s));
    keep_ = Visible();
    return keep_.valid() ? Masked(s, keep_) : s;
  }

  Value Probabilities(Value s) {
    if (random_.OneIn(6)) return WithSink(s);
    if (random_.OneIn(4)) return Guarded(Normalised(s), s);
    if (random_.OneIn(2)) return Normalised(s);
    const Value e = Exp(Apply(Fn::kSub, s, Highest(s)));
    return Divided(e, Sum(e, 3));
  }

  Value MaybeMaskedAgain(Value p) {
    return random_.OneIn(3) ? MaskedAgain(p) : p;
  }

  Value MaskedAgain(Value p) {
    // Telling NaN from zero may take the whole mask.
    result_.linear_memory = false;
    if (keep_.valid() && random_.OneIn(2)) return Zeroed(p, keep_);
    Value keep = AtMost(Key(), Position(random_.Int(-1, 1)));
    if (random_.OneIn(2)) {
      const Shape shape = {batch_, 1, queries_, random_.OneIn(2) ? keys_ : 1};
      const Value given = Stored("late", shape, DType::kBool);
      keep = random_.OneIn(2) ? given : Both(keep, given);
    }
    result_.causal = false;
    return Zeroed(p, keep);
  }

  Value WithFactors(Value p) {
    result_.linear_memory = result_.causal = false;
    return Apply(Fn::kMul, p, Stored("factor", {batch_, 1, queries_, keys_}));
  }

  Value Renormalised(Value s) {
    const Value p = random_.OneIn(3) ? WithFactors(Normalised(s))
                                     : MaskedAgain(Normalised(s));
    result_.causal = false;
    return Divided(
        p, Apply(random_.Pick({Fn::kAdd, Fn::kMax}), Sum(p, 3), Number(0.125)));
  }

  // No tensor holds a whole row.
  Value ApartThroughout(const std::vector<Part>& parts, std::vector<Value> s) {
    const Value keep = Visible();
    result_.window = 0;
    result_.linear_memory = true;
    std::vector<Value> maxima;
    for (size_t i = 0; i < s.size(); ++i) {
      s[i] = Scaled(s[i]);
      if (keep.valid()) {
        Slice columns = parts[i].columns;
        columns.axis = b_.type(keep).rank() - 1;
        s[i] = Masked(s[i], b_.Add(columns, {keep}));
      }
      maxima.push_back(Highest(s[i]));
    }
    const Value shift = Combined(Fn::kMax, maxima);
    std::vector<Value> sums;
    sums.reserve(s.size());
    for (Value& e : s)
      sums.push_back(Sum(e = Exp(Apply(Fn::kSub, e, shift)), 3));
    const Value total = Combined(Fn::kAdd, sums);
    const bool late = random_.OneIn(2);
    for (size_t i = 0; i < s.size(); ++i)
      s[i] = Product(late ? s[i] : Divided(s[i], total), parts[i].value);
    return late ? Divided(Combined(Fn::kAdd, s), total) : Combined(Fn::kAdd, s);
  }

  Spelling Differential() {
    const Value lambda =
        random_.OneIn(2) ? Number(0.75) : Stored("lambda", {heads_, 1, 1});
    std::array<Value, 2> p;
    const Value v = PerHead("v", 2);
    if (random_.OneIn(2)) {
      // One softmax over twice the heads.
      result_.reads_keys_whole = false;
      heads_ *= 2;
      const Value both = Normalised(
          Prepared(Product(Query("q"), Turned(PerHead("k", width_)))));
      heads_ /= 2;
      const Shape pairs = {batch_, heads_, 2, queries_, keys_};
      for (const int64_t i : {0, 1}) {
        p[i] =
            b_.Add(Gather{2}, {b_.ReshapeTo(both, pairs),
                               b_.Scalar(DType::kI64, static_cast<double>(i))});
      }
    } else {
      result_.sites = 2;
      const Value s = Product(Query("q"), Turned(PerHead("k", width_)));
      Value other = Product(Query("q2"), Turned(PerHead("k2", width_)));
      p[0] = Probabilities(Prepared(s));
      p[1] = Normalised(keep_.valid() ? Masked(other, keep_) : other);
    }
    const Value difference =
        Apply(Fn::kSub, p[0], Apply(Fn::kMul, lambda, p[1]));
    return Finish(Product(MaybeMaskedAgain(difference), v));
  }

  Value Sigmoid(Value s) {
    // What a fill comes to depends on its size.
    result_.causal = false;
    if (random_.OneIn(2)) return b_.Apply(Fn::kSigmoid, {s});
    if (random_.OneIn(2)) {
      return Divided(Number(1),
                     Apply(Fn::kAdd, Number(1), Exp(b_.Apply(Fn::kNeg, {s}))));
    }
    const Value tanh = b_.Apply(Fn::kTanh, {b_.Apply(Fn::kDiv, s, 2)});
    return Apply(Fn::kMul, Apply(Fn::kAdd, tanh, Number(1)), Number(0.5));
  }

  Value keep_;  // What the scores were masked with, if anything.
};

}  // namespace

Spelling SpellAttentionInParts(Random& random) {
  return MixtureSpeller(random).InParts();
}
Spelling SpellSharedAttention(Random& random) {
  return MixtureSpeller(random).Shared();
}
Spelling SpellReweighedAttention(Random& random) {
  return MixtureSpeller(random).Reweighed();
}

}  // namespace graft::test
