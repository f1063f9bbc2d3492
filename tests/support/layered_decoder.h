// A decoder of 16 channels in the text form, whose layers keep any mix of
// state.
#pragma once

#include <absl/strings/str_replace.h>

#include <algorithm>

#include "graft/ir/support/text.h"
#include "graft/tests/support/testing.h"

namespace graft::test::layered {

inline constexpr int64_t kVocabulary = 16;
inline constexpr int64_t kRoom = 200;  // Of a fixed cache.

// In the texts, $ is the layer's number, N the new tokens, and ROWS the rows of
// its cache. A layer makes %y$ from %x$, both [b,N,16].
struct Layer {
  const char* name;
  const char* inputs = "";
  const char* text = "";
  const char* outputs = "";
  // Then `text` makes %k$ [b,1,KEYS,16] and %v$ [b,1,KEYS,32] for attention.
  const char* keys = "";
  int64_t window = 0;  // Of its mask.
};

inline constexpr const char* kCaches =
    ", %past_key_values.$.key: f32[b,1,ROWS,16], "
    "%past_key_values.$.value: f32[b,1,ROWS,32]";
inline constexpr const char* kAppend = R"(
    %k$ = concat(%past_key_values.$.key, %key$) {axis=2}
    %v$ = concat(%past_key_values.$.value, %value$) {axis=2})";
inline constexpr const char* kPresent =
    ", %k$ as present.$.key, %v$ as present.$.value";
inline constexpr const char* kAppendAndTrim = R"(
    %k$ = concat(%past_key_values.$.key, %key$) {axis=2}
    %v$ = concat(%past_key_values.$.value, %value$) {axis=2}
    %last_k$ = slice(%k$) {axis=2, start=max(q + N - 5, 0), length=min(q + N, 5)}
    %last_v$ = slice(%v$) {axis=2, start=max(q + N - 5, 0), length=min(q + N, 5)})";
inline constexpr const char* kPresentLast =
    ", %last_k$ as present.$.key, %last_v$ as present.$.value";

inline constexpr Layer kFull = {"full", kCaches, kAppend, kPresent, "p + N"};
inline constexpr Layer kWindow = {"window", kCaches, kAppend,
                                  kPresent, "p + N", 4};
inline constexpr Layer kWideWindow = {"wide window", kCaches, kAppend,
                                      kPresent,      "p + N", 11};
inline constexpr Layer kTrimmed = {"trimmed",    kCaches, kAppendAndTrim,
                                   kPresentLast, "q + N", 6};
// It has a window only in calls of one token.
inline constexpr Layer kTrimmedWithoutMask = {
    "trimmed without a mask", kCaches, kAppendAndTrim, kPresentLast, "q + N"};
// The keys and values of layer 0, with or without a window.
inline constexpr const char* kBorrow =
    "%k$ = cast(%k0) {to=f32} %v$ = cast(%v0) {to=f32}";
inline constexpr Layer kSharedFull = {"shared", "", kBorrow, "", "p + N"};
inline constexpr Layer kSharedWindow = {"shared window", "", kBorrow, "",
                                        "p + N",         7};
// Its tokens come before its heads.
inline constexpr Layer kTurnedWindow = {
    "turned window",
    ", %past_key_values.$: f32[b,p,48]",
    R"(%both$ = concat(%key$, %value$) {axis=3}
    %flat$ = reshape(%both$) {shape=[b,N,48]}
    %all$ = concat(%past_key_values.$, %flat$) {axis=1}
    %heads$ = reshape(%all$) {shape=[b,p + N,1,48]}
    %kv$ = transpose(%heads$) {order=[0,2,1,3]}
    %k$ = slice(%kv$) {axis=3, length=16}
    %v$ = slice(%kv$) {axis=3, start=16, length=32})",
    ", %all$ as present.$",
    "p + N",
    4};
inline constexpr Layer kFixed = {"fixed", kCaches, R"(
    %at$ = reshape(%position_ids) {shape=[b,1,N,1]}
    %key_at$ = broadcast(%at$) {shape=[b,1,N,16]}
    %value_at$ = broadcast(%at$) {shape=[b,1,N,32]}
    %k$ = scatter(%past_key_values.$.key, %key_at$, %key$) {axis=2}
    %v$ = scatter(%past_key_values.$.value, %value_at$, %value$) {axis=2})",
                                 kPresent, "200"};

inline constexpr Layer kStateless = {"stateless", "", "%y$ = tanh(%x$)"};
// Over three tokens.
inline constexpr Layer kConvolution = {
    "convolution", ", %past_key_values.$.conv: f32[b,16,2]", R"(
    %channels$ = transpose(%x$) {order=[0,2,1]}
    %line$ = concat(%past_key_values.$.conv, %channels$) {axis=2}
    %far$ = slice(%line$) {axis=2, length=N}
    %near$ = slice(%line$) {axis=2, start=1, length=N}
    %gap$ = sub(%far$, %near$) %sum$ = add(%gap$, %channels$)
    %y$ = transpose(%sum$) {order=[0,2,1]}
    %next$ = slice(%line$) {axis=2, start=N, length=2})",
    ", %next$ as present.$.conv"};
// The same, as a frontend writes it.
inline constexpr Layer kGatheredConvolution = {
    "gathered convolution", ", %past_key_values.$.conv: f32[b,16,3]", R"(
    %channels$ = transpose(%x$) {order=[0,2,1]}
    %line$ = concat(%past_key_values.$.conv, %channels$) {axis=2}
    %zeros$ = broadcast(%quarter) {shape=[b,16,2]}
    %padded$ = concat(%zeros$, %line$, %zeros$) {axis=2}
    %stops$ = iota() {length=N + 5} %starts$ = reshape(%stops$) {shape=[N + 5,1]}
    %taps$ = iota() {length=3} %places$ = add(%starts$, %taps$)
    %windows$ = gather(%padded$, %places$) {axis=2}
    %turned$ = transpose(%windows$) {order=[0,2,1,3]}
    %rows$ = reshape(%turned$) {shape=[b*(N + 5),16,3]}
    %filter$ = constant() {value=f32[3,1] [1, -0.5, 2]}
    %sums$ = matmul(%rows$, %filter$) %all$ = reshape(%sums$) {shape=[b,N + 5,16]}
    %causal$ = slice(%all$) {axis=1, length=N + 3}
    %y$ = slice(%causal$) {axis=1, start=3, length=N}
    %next$ = slice(%line$) {axis=2, start=N, length=3})",
    ", %next$ as present.$.conv"};
// It forgets nothing, and so shows any token that it should not have seen.
inline constexpr Layer kRunningSum = {
    "running sum", ", %past_key_values.$.recurrent: f32[b,2,2,2,2]", R"(
    %before$ = reshape(%past_key_values.$.recurrent) {shape=[b,1,16]}
    %terms$ = mul(%x$, %quarter) %sums$ = cumsum(%terms$) {axis=1}
    %totals$ = add(%sums$, %before$) %wave$ = sin(%totals$)
    %y$ = add(%x$, %wave$)
    %last$ = slice(%totals$) {axis=1, start=N - 1, length=1}
    %next$ = reshape(%last$) {shape=[b,2,2,2,2]})",
    ", %next$ as present.$.recurrent"};
// For calls of one token: two heads of a gated delta rule, and a norm.
inline constexpr Layer kDeltaRule = {
    "delta rule", ", %past_key_values.$.recurrent: f32[b,2,8,8]", R"(
    %v$ = reshape(%x$) {shape=[b,2,1,8]} %q$ = reshape(%x$) {shape=[b,2,8,1]}
    %wave$ = cos(%q$) %k$ = mul(%wave$, %quarter) %decay$ = sigmoid(%q$)
    %s$ = transpose(%past_key_values.$.recurrent) {order=[0,1,3,2]}
    %d$ = mul(%s$, %decay$) %kd$ = mul(%d$, %k$)
    %held$ = reduce(%kd$) {kind=sum, axis=2} %error$ = sub(%v$, %held$)
    %write$ = mul(%k$, %error$) %new$ = add(%d$, %write$)
    %qs$ = mul(%new$, %q$) %o$ = reduce(%qs$) {kind=sum, axis=2}
    %mean$ = reduce(%o$) {kind=mean, axis=3} %centred$ = sub(%o$, %mean$)
    %flat$ = reshape(%centred$) {shape=[b,1,16]} %y$ = add(%x$, %flat$)
    %next$ = transpose(%new$) {order=[0,1,3,2]})",
    ", %next$ as present.$.recurrent"};
// The op, for any number of tokens.
inline constexpr Layer kRecurrence = {
    "recurrence", ", %past_key_values.$.recurrent: f32[b,2,8,8]", R"(
    %split$ = reshape(%x$) {shape=[b,N,2,8]}
    %v$ = transpose(%split$) {order=[0,2,1,3]} %wave$ = cos(%v$)
    %k$ = mul(%wave$, %quarter) %loss$ = neg(%quarter)
    %g$ = reshape(%loss$) {shape=[1,1,1]}
    %o$ = linear_attention(%v$, %k$, %v$, %g$, %past_key_values.$.recurrent)
        {update_rule=gated}
    %back$ = transpose(%o$) {order=[0,2,1,3]}
    %y$ = reshape(%back$) {shape=[b,N,16]})",
    ", %o$#1 as present.$.recurrent"};
// Its keys and values are products of one cache.
inline constexpr Layer kLatent = {"latent", ", %past_key_values.$: f32[b,p,16]",
                                  R"(
    %row$ = cos(%x$) %all$ = concat(%past_key_values.$, %row$) {axis=1}
    %flat$ = reshape(%all$) {shape=[b*(p + N),16]}
    %up$ = concat(%table, %table, %table) {axis=1} %small$ = mul(%up$, %quarter)
    %both$ = matmul(%flat$, %small$) %kv$ = reshape(%both$) {shape=[b,1,p + N,48]}
    %k$ = slice(%kv$) {axis=3, start=3, length=16}
    %v$ = slice(%kv$) {axis=3, start=16, length=32})",
                                  ", %all$ as present.$", "p + N"};
// For calls of one token: a router picks two of four matrices for each.
inline constexpr Layer kExperts = {"experts", "", R"(
    %scores$ = slice(%x$) {axis=2, length=4}
    %chosen$ = topk(%scores$) {axis=2, count=2}
    %stack$ = reshape(%table) {shape=[4,8,8]} %w$ = gather(%stack$, %chosen$)
    %rows$ = reshape(%x$) {shape=[b,1,2,1,8]} %each$ = matmul(%rows$, %w$)
    %flat$ = reshape(%each$) {shape=[b,1,16]}
    %own$ = gather(%x$, %chosen$) {axis=2} %first$ = slice(%own$) {axis=4, length=1}
    %table$ = reshape(%first$) {shape=[b,b]} %nth$ = iota() {length=b}
    %best$ = gather(%table$, %nth$, %nth$) %gain$ = reshape(%best$) {shape=[b,1,1]}
    %y$ = mul(%flat$, %gain$))"};
inline constexpr Layer kPositions = {"positions", "", R"(
    %at$ = reshape(%position_ids) {shape=[b,N,1]} %real$ = cast(%at$) {to=f32}
    %y$ = add(%x$, %real$))"};
// Zeroes padding, by a slice with the bounds of Python's `mask[:, -n:]`.
inline constexpr Layer kUnpadded = {"unpadded", "", R"(
    %live$ = slice(%attention_mask) {axis=1, start=max(t - N, 0), length=N}
    %at$ = reshape(%live$) {shape=[b,N,1]} %real$ = cast(%at$) {to=f32}
    %y$ = mul(%x$, %real$))"};
// A sum of the tokens, for calls of one token.
inline constexpr Layer kChecksum = {"checksum", ", %past_key_values.$: i64[b]",
                                    R"(
    %id$ = reshape(%input_ids) {shape=[b]} %next$ = add(%past_key_values.$, %id$)
    %real$ = cast(%next$) {to=f32} %each$ = reshape(%real$) {shape=[b,1,1]}
    %wave$ = sin(%each$) %y$ = add(%x$, %wave$))",
                                    ", %next$ as present.$"};
// One number for all rows: the calls so far.
inline constexpr Layer kCounter = {"counter", ", %past_key_values.$: i32[]", R"(
    %one$ = constant() {value=i32[] [1]} %next$ = add(%past_key_values.$, %one$)
    %real$ = cast(%next$) {to=f32} %wave$ = cos(%real$) %y$ = add(%x$, %wave$))",
                                   ", %next$ as present.$"};

struct Model {
  std::vector<Layer> layers;
  bool one_token = false;

  std::string name() const {
    return Join(layers, ", ", [](const Layer& layer) { return layer.name; }) +
           (one_token ? "; one token" : "");
  }

  static std::string Mask(const Layer& layer) {
    if (std::string_view(layer.keys) == "200") {
      return R"(%column$ = iota() {length=200}
          %seen$ = le(%column$, %at$))";
    }
    return fmt::format(
        R"(%column$ = iota() {{length=KEYS}} %nth$ = iota() {{length=N}}
        %held$ = size() {{value=KEYS - N}} %own$ = add(%nth$, %held$)
        %query$ = reshape(%own$) {{shape=[N,1]}}
        %causal$ = le(%column$, %query$)
        {}
        %live$ = slice(%attention_mask) {{axis=1, start=t - (KEYS), length=KEYS}}
        %real$ = cast(%live$) {{to=bool}}
        %unpadded$ = reshape(%real$) {{shape=[b,1,1,KEYS]}}
        %seen$ = and(%band$, %unpadded$))",
        layer.window == 0
            ? "%band$ = cast(%causal$) {to=bool}"
            : fmt::format("%width$ = constant() {{value=i64[] [{}]}} "
                          "%edge$ = sub(%query$, %width$) "
                          "%near$ = gt(%column$, %edge$) "
                          "%band$ = and(%causal$, %near$)",
                          layer.window));
  }

  static std::string Body(const Layer& layer) {
    if (*layer.keys == 0) return layer.text;
    return fmt::format(R"(
        %q$ = reshape(%x$) {{shape=[b,1,N,16]}} %key$ = cos(%q$)
        %value$ = concat(%q$, %key$) {{axis=3}}
        {}
        {}
        %turned$ = transpose(%k$) {{order=[0,1,3,2]}}
        %dots$ = matmul(%q$, %turned$) %scores$ = mul(%dots$, %quarter)
        %masked$ = select(%seen$, %scores$, %fill)
        %weights$ = softmax(%masked$) {{axis=3}} %heard$ = matmul(%weights$, %v$)
        %wide$ = reshape(%heard$) {{shape=[b,N,32]}}
        %half$ = slice(%wide$) {{axis=2, start=8, length=16}}
        %y$ = sub(%x$, %half$))",
                       layer.text, Mask(layer));
  }

  std::string Text() const {
    std::string inputs;
    std::string body;
    std::string outputs;
    for (size_t i = 0; i < layers.size(); ++i) {
      const Layer& layer = layers[i];
      const std::string number = std::to_string(i);
      const std::string rows = absl::StrReplaceAll(layer.keys, {{" + N", ""}});
      const auto filled = [&](const std::string& text) {
        return absl::StrReplaceAll(
            text, {{"$", number}, {"KEYS", layer.keys}, {"ROWS", rows}});
      };
      inputs += filled(layer.inputs);
      body +=
          filled(Body(layer)) + fmt::format("\n%x{} = sin(%y{})\n", i + 1, i);
      outputs += filled(layer.outputs);
    }
    if (body.find("%attention_mask") != std::string::npos)
      inputs += ", %attention_mask: i64[b,t]";
    if (body.find("%position_ids") != std::string::npos)
      inputs += ", %position_ids: i64[b,N]";
    std::vector<double> table(kVocabulary * 16);
    Random random(5);
    for (double& x : table) x = static_cast<double>(random.Int(-99, 99)) / 80;
    // A lone token of padding may see no key, and so give NaN.
    return absl::StrReplaceAll(
        fmt::format(R"(graph(%input_ids: i64[b,N]{}) {{
        %table = constant() {{value=f32[16,16] [{}]}}
        %quarter = constant() {{value=f32[] [0.25]}}
        %fill = constant() {{value=f32[] [{}]}}
        %x0 = gather(%table, %input_ids)
        {}
        %logits = matmul(%x{}, %table)
        return %logits{} }})",
                    inputs, Join(table, ","), one_token ? "-inf" : "-3e38",
                    body, layers.size(), outputs),
        {{"N", one_token ? "1" : "n"}});
  }

  Graph Build() const { return ParseGraph(Text()); }
};

}  // namespace graft::test::layered
