// Pieces in the text form, for models with one head of 16 channels.
#pragma once

#include <absl/strings/str_replace.h>

#include <algorithm>

#include "graft/ir/support/text.h"
#include "graft/runtime/decoder.h"
#include "graft/tests/support/devices.h"

namespace graft::test::parts {

inline constexpr int64_t kVocabulary = 16;

// %table and %mix are f32[16,16].
inline std::string Constants() {
  std::string text = R"(%lowest = constant() {value=f32[] [-inf]}
      %quarter = constant() {value=f32[] [0.25]})";
  Random random(11);
  for (const char* name : {"table", "mix"}) {
    std::vector<double> weights(kVocabulary * 16);
    for (double& x : weights) x = static_cast<double>(random.Int(-99, 99)) / 80;
    text += fmt::format("\n%{} = constant() {{value=f32[16,16] [{}]}}", name,
                        Join(weights, ","));
  }
  return text + "\n";
}

// %NAME [b,LENGTH,16], for tokens that start at a column.
inline std::string Embed(const std::string& name, const std::string& ids,
                         const std::string& length, const std::string& first) {
  return absl::StrReplaceAll(
      R"(
      %$.steps = iota() {length=LENGTH} %$.first = size() {value=FIRST}
      %$.columns = add(%$.steps, %$.first)
      %$.at = reshape(%$.columns) {shape=[1,LENGTH,1]}
      %$.real = cast(%$.at) {to=f32} %$.words = gather(%table, %IDS)
      %$.sum = add(%$.words, %$.real) %$ = sin(%$.sum)
      )",
      {{"$", name}, {"IDS", ids}, {"LENGTH", length}, {"FIRST", first}});
}

// %NAME: the queries, plus what they hear. Without `seen`, nothing is hidden.
inline std::string Attend(const std::string& name, const std::string& queries,
                          const std::string& keys, const std::string& seen) {
  return absl::StrReplaceAll(
      R"(
      %$.turned = transpose(%KEYS) {order=[0,2,1]}
      %$.scaled = mul(%$.turned, %quarter) %$.scores = matmul(%QUERIES, %$.scaled)
      %$.masked = MASKED %$.weights = softmax(%$.masked) {axis=2}
      %$.heard = matmul(%$.weights, %KEYS) %$ = sub(%QUERIES, %$.heard)
      )",
      {{"MASKED",
        seen.empty()
            ? fmt::format("concat(%{}.scores) {{axis=2}}", name)
            : fmt::format("select(%{}, %{}.scores, %lowest)", seen, name)},
       {"$", name},
       {"QUERIES", queries},
       {"KEYS", keys}});
}

// %causal, for the tokens of %x and so many keys.
inline std::string Causal(const std::string& keys) {
  return fmt::format("%key = iota() {{length={}}} %causal = le(%key, %x.at)\n",
                     keys);
}

inline Tensor Row(const Tokens& tokens) {
  return Tensor::FromInts(DType::kI64, {1, std::ssize(tokens)}, tokens);
}

// Of the last token, from the fp64 reference.
inline std::vector<double> LastLogits(const Graph& graph,
                                      const TensorMap& inputs) {
  const std::vector<double> all =
      Expected(graph, inputs, Must(BindSizes(graph, inputs)))[0].values;
  return {all.end() - kVocabulary, all.end()};
}

// The tokens that follow a prompt, if `logits` gives those of any sequence.
inline Tokens Continue(
    Tokens tokens, int64_t count,
    const std::function<std::vector<double>(const Tokens&)>& logits) {
  for (int64_t i = 0; i < count; ++i) {
    const std::vector<double> next = logits(tokens);
    tokens.push_back(std::ranges::max_element(next) - next.begin());
  }
  return {tokens.end() - count, tokens.end()};
}

inline std::vector<Precaution::Kind> KindsOf(const Decoder& decoder) {
  std::vector<Precaution::Kind> kinds;
  for (const Precaution& each : decoder.precautions())
    kinds.push_back(each.kind);
  return kinds;
}

}  // namespace graft::test::parts
