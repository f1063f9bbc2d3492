// A decoder of two layers, put together from parts in the text form. Some parts
// are harmless, and some depend on how the decoder is called.
#pragma once

#include <absl/strings/str_replace.h>

#include "graft/ir/support/text.h"
#include "graft/passes/decoder/binding.h"
#include "graft/tests/support/testing.h"

namespace graft::test::toy {

inline constexpr int64_t kVocabulary = 11;
inline constexpr int64_t kRoom = 24;  // Of a fixed cache.

enum class Cache : uint8_t { kAbsent, kGrowing, kFixed };

// Which claims fail with a part.
struct Part {
  const char* name;
  const char* text;
  bool rows = false;
  bool parts = false;
  bool padding = false;
};

// %shown, from the columns %key [1,1,KEYS] and %query [1,n,1].
inline constexpr Part kMasks[] = {
    {"causal", "%shown = le(%key, %query)"},
    {"window", R"(%ahead = sub(%key, %query) %back = add(%ahead, %four)
        %near = gt(%back, %zero) %earlier = le(%ahead, %zero)
        %shown = and(%near, %earlier))"},
    {.name = "kept prefix",
     .text = R"(%edge = sub(%query, %four) %near = gt(%key, %edge)
        %first = le(%key, %zero) %kept = or(%near, %first)
        %earlier = le(%key, %query) %shown = and(%kept, %earlier))",
     .padding = true},
    {.name = "chunks",
     .text = R"(%k = div(%key, %four) %q = div(%query, %four) %same = eq(%k, %q)
        %earlier = le(%key, %query) %shown = and(%same, %earlier))",
     .padding = true},
    {.name = "looks ahead",
     .text = "%limit = add(%query, %four) %shown = le(%key, %limit)",
     .parts = true},
};

// %place [b,n], a number for each token.
inline constexpr Part kPlaces[] = {
    {"position_ids", "%place = cast(%position_ids) {to=f32}"},
    {"counted", R"(%counts = cumsum(%attention_mask) {axis=1}
        %own = slice(%counts) {axis=1, start=PAST, length=n}
        %place = cast(%own) {to=f32})"},
    {"long rope", R"(%flat = reshape(%position_ids) {shape=[b*n]}
        %most = reduce(%flat) {kind=max} %six = constant() {value=i64[] [6]}
        %long = ge(%most, %six) %own = cast(%position_ids) {to=f32}
        %scaled = mul(%own, %half) %place = select(%long, %scaled, %own))"},
    {"dynamic rope", R"(%most = reduce(%position_ids) {kind=max, axis=1}
        %six = constant() {value=i64[] [6]} %span = max(%most, %six)
        %by = cast(%span) {to=f32} %own = cast(%position_ids) {to=f32}
        %place = div(%own, %by))"},
    {.name = "columns",
     .text = R"(%column = reshape(%query) {shape=[1,n]}
        %place = cast(%column) {to=f32})",
     .padding = true},
    {.name = "within the call",
     .text = "%own = iota() {length=n} %place = cast(%own) {to=f32}",
     .parts = true,
     .padding = true},
};

// %mixed, from %y0 [b,n,4], between the layers.
inline constexpr Part kMixers[] = {
    {"norm", R"(%mean = reduce(%y0) {kind=mean, axis=2}
        %mixed = sub(%y0, %mean))"},
    {"flat rows", R"(%rows = reshape(%y0) {shape=[b*n,4]}
        %each = iota() {length=b*n} %taken = gather(%rows, %each)
        %soft = softmax(%taken) {axis=1}
        %mixed = reshape(%soft) {shape=[b,n,4]})"},
    {"experts", R"(%best = topk(%y0) {axis=2, count=1}
        %expert = gather(%table, %best) %gain = reshape(%expert) {shape=[b,n,4]}
        %mixed = mul(%y0, %gain))"},
    {.name = "sum over tokens",
     .text = "%sum = reduce(%y0) {kind=mean, axis=1} %mixed = add(%y0, %sum)",
     .parts = true,
     .padding = true},
    {.name = "running sum",
     .text = "%mixed = cumsum(%y0) {axis=1}",
     .parts = true,
     .padding = true},
    {.name = "first of the call",
     .text = "%head = slice(%y0) {axis=1, length=1} %mixed = add(%y0, %head)",
     .parts = true,
     .padding = true},
    {.name = "mean over the batch",
     .text = "%sum = reduce(%y0) {kind=mean, axis=0} %mixed = add(%y0, %sum)",
     .rows = true},
    {.name = "row number",
     .text = R"(%row = iota() {length=b} %real = cast(%row) {to=f32}
        %shift = reshape(%real) {shape=[b,1,1]} %mixed = add(%y0, %shift))",
     .rows = true},
    {.name = "scrambled",
     .text = R"(%other = reshape(%y0) {shape=[n,b,4]}
        %mixed = transpose(%other) {order=[1,0,2]})",
     .rows = true,
     .parts = true},
};

// %weights$, from %scores$ and %seen.
inline constexpr Part kSoftmaxes[] = {
    {"select", R"(%masked$ = select(%seen, %scores$, %lowest)
        %weights$ = softmax(%masked$) {axis=2})"},
    {"guarded", R"(%bias$ = select(%seen, %none, %hidden)
        %masked$ = add(%scores$, %bias$) %soft$ = softmax(%masked$) {axis=2}
        %bad$ = isnan(%soft$) %weights$ = select(%bad$, %none, %soft$))"},
    {"written out, with a sink", R"(%masked$ = select(%seen, %scores$, %hidden)
        %sink$ = broadcast(%half) {shape=[b,n,1]}
        %all$ = concat(%masked$, %sink$) {axis=2}
        %top$ = reduce(%all$) {kind=max, axis=2} %less$ = sub(%all$, %top$)
        %e$ = exp(%less$) %total$ = reduce(%e$) {kind=sum, axis=2}
        %soft$ = div(%e$, %total$)
        %weights$ = slice(%soft$) {axis=2, length=KEYS})"},
    // A row of padding sees no key, and its NaN reaches the next layer.
    {.name = "unguarded",
     .text = R"(%masked$ = select(%seen, %scores$, %hidden)
        %weights$ = softmax(%masked$) {axis=2})",
     .padding = true},
    {.name = "leaky",
     .text = R"(%masked$ = select(%seen, %scores$, %none)
        %weights$ = softmax(%masked$) {axis=2})",
     .parts = true,
     .padding = true},
};

struct Recipe {
  Cache cache = Cache::kGrowing;
  Part mask = kMasks[0];
  Part place = kPlaces[0];
  Part mixer = kMixers[0];
  Part softmax = kSoftmaxes[0];

  std::array<Part, 4> parts() const { return {mask, place, mixer, softmax}; }

  std::string name() const {
    return fmt::format("cache {}; {}; {}; {}; {}", static_cast<int>(cache),
                       mask.name, place.name, mixer.name, softmax.name);
  }

  std::string Layer(int number) const {
    const char* keys =
        cache == Cache::kAbsent ? "concat(%x$) {axis=1}"
        : cache == Cache::kGrowing
            ? "concat(%past_key_values.$, %x$) {axis=1}"
            : "scatter(%past_key_values.$, %slots, %x$) {axis=1}";
    return absl::StrReplaceAll(fmt::format(R"(
        %keys$ = {}
        %turned$ = transpose(%keys$) {{order=[0,2,1]}}
        %query$ = cos(%x$) %scores$ = matmul(%query$, %turned$)
        {}
        %heard$ = matmul(%weights$, %keys$) %y$ = sub(%x$, %heard$))",
                                           keys, softmax.text),
                               {{"$", std::to_string(number)}});
  }

  std::string Text() const {
    const bool cached = cache != Cache::kAbsent;
    const bool fixed = cache == Cache::kFixed;
    std::vector<double> table(4 * kVocabulary);
    Random random(7);
    for (double& x : table) x = static_cast<double>(random.Int(-99, 99)) / 50;
    const std::string text = fmt::format(
        R"(graph(%input_ids: i64[b,n], %position_ids: i64[b,n],
                 %attention_mask: i64[b,KEYS]{}{}) {{
        %table = constant() {{value=f32[11,4] [{}]}}
        %zero = constant() {{value=i64[] [0]}}
        %four = constant() {{value=i64[] [4]}}
        %none = constant() {{value=f32[] [0]}}
        %half = constant() {{value=f32[] [0.5]}}
        %lowest = constant() {{value=f32[] [-3e38]}}
        %hidden = constant() {{value=f32[] [-inf]}}
        %all = iota() {{length=KEYS}} %key = reshape(%all) {{shape=[1,1,KEYS]}}
        {}
        %query = reshape(%columns) {{shape=[1,n,1]}}
        %slots = broadcast(%query) {{shape=[b,n,4]}}
        {}
        %real_keys = cast(%attention_mask) {{to=bool}}
        %unpadded = reshape(%real_keys) {{shape=[b,1,KEYS]}}
        %seen = and(%shown, %unpadded)
        {}
        %places = broadcast(%place) {{shape=[b,n]}}
        %angle = reshape(%places) {{shape=[b,n,1]}}
        %words = gather(%table, %input_ids) %sum0 = add(%words, %angle)
        %x0 = sin(%sum0)
        {}
        {}
        %x1 = tanh(%mixed)
        {}
        %out = transpose(%table) {{order=[1,0]}} %product = matmul(%y1, %out)
        // Some recipes cancel to zero, which has no relative error.
        %logits = add(%product, %half)
        return %logits{} }})",
        cached ? ", %past_key_values.0: f32[b,HELD,4], "
                 "%past_key_values.1: f32[b,HELD,4]"
               : "",
        fixed ? ", %cache_position: i64[n]" : "", Join(table, ","),
        fixed ? "%columns = add(%cache_position, %zero)"
              : "%nth = iota() {length=n} %before = size() {value=PAST} "
                "%columns = add(%nth, %before)",
        mask.text, place.text, Layer(0), mixer.text, Layer(1),
        cached ? ", %keys0 as present.0, %keys1 as present.1" : "");
    const std::string room = std::to_string(kRoom);
    return absl::StrReplaceAll(text, {{"KEYS", fixed    ? room
                                               : cached ? "n + p"
                                                        : "n"},
                                      {"HELD", fixed ? room : "p"},
                                      {"PAST", cached ? "p" : "0"}});
  }

  Graph Build() const { return ParseGraph(Text()); }
};

}  // namespace graft::test::toy
