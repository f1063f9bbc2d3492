#include "graft/frontends/generation_config.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "graft/frontends/checkpoint_files.h"
#include "graft/frontends/genai_config.h"
#include "graft/frontends/gguf_file.h"
#include "graft/frontends/json_file.h"
#include "graft/ir/support/log.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft {
namespace {

// Settings that change transformers' tokens, and the values that do not.
constexpr std::pair<const char*, double> kNeutralSettings[] = {
    {"num_beams", 1},
    {"encoder_repetition_penalty", 1},
    {"no_repeat_ngram_size", 0},
    {"encoder_no_repeat_ngram_size", 0},
    {"guidance_scale", 1},
    {"sequence_bias", 0},
    {"exponential_decay_length_penalty", 0},
    {"return_timestamps", 0}};

// The first error sticks, and what follows it reads as absent.
class ConfigReader {
 public:
  using Json = nlohmann::json;
  using Numbers = std::vector<int64_t>;

  explicit ConfigReader(const Json& settings) : settings_(settings) {}

  absl::StatusOr<GenerationConfig> Read() {
    GenerationConfig config{.start = Start(),
                            .stop = List("eos_token_id"),
                            .suppressed = List("suppress_tokens"),
                            .suppressed_first = List("begin_suppress_tokens"),
                            .forced_first = One("forced_bos_token_id"),
                            .forced_last = One("forced_eos_token_id"),
                            .min_length = One("min_length").value_or(0),
                            .min_new = One("min_new_tokens").value_or(0),
                            .pad = One("pad_token_id").value_or(0)};
    config.pad = std::max<int64_t>(config.pad, 0);
    if (Has("min_new_tokens")) config.min_length = 0;
    config.repetition_penalty =
        Real("repetition_penalty", "above 0", [](double x) {
          return x > 0;
        }).value_or(1);
    config.min_p = Real("min_p", "from 0 to 1", [](double x) {
                     return x >= 0 && x <= 1;
                   }).value_or(0);
    AddBadWords(config);
    for (const auto& [key, neutral] : kNeutralSettings) {
      if (Has(key) && At(key) != neutral && At(key) != false)
        dropped_.emplace_back(key);
    }
    GRAFT_RETURN_IF_ERROR(status_);
    return config;
  }

  const std::vector<std::string>& dropped() const { return dropped_; }

 private:
  static const Json& Member(const Json& object, const std::string& key) {
    static const Json kNull;
    const auto found = object.find(key);
    return found == object.end() ? kNull : *found;
  }
  const Json& At(const char* key) const { return Member(settings_, key); }
  bool Has(const char* key) const { return !At(key).is_null(); }

  // A number, or the numbers in a list or an object.
  Numbers AsNumbers(const Json& value, const char* key) {
    Numbers numbers;
    for (const Json& item : value) {
      if (!item.is_number_integer() || item > kMaxSymbolValue) {
        status_.Update(InvalidArgument("{} must hold whole numbers up to {}",
                                       key, kMaxSymbolValue));
        return {};
      }
      numbers.push_back(item.get<int64_t>());
    }
    return numbers;
  }
  Numbers List(const char* key) { return AsNumbers(At(key), key); }
  std::optional<int64_t> One(const char* key) {
    const Numbers numbers = List(key);
    return numbers.empty() ? std::nullopt
                           : std::optional(std::ranges::min(numbers));
  }

  std::optional<double> Real(const char* key, const char* range,
                             bool (*is_in_range)(double)) {
    if (!Has(key)) return std::nullopt;
    if (At(key).is_number() && is_in_range(At(key).get<double>()))
      return At(key).get<double>();
    status_.Update(InvalidArgument("{} must be a number {}", key, range));
    return std::nullopt;
  }

  // The entry of a table for a setting's text, as it is or as a special token.
  Numbers LookUp(const char* table, const char* key) {
    const std::string name = At(key).is_string() ? At(key) : "";
    for (const std::string& spelling : {name, "<|" + name + "|>"}) {
      if (const Json& id = Member(At(table), spelling); !id.is_null())
        return AsNumbers(id, table);
    }
    dropped_.emplace_back(key);
    return {};
  }

  // Pairs of a position, from 1 on, and a token or null.
  void AddForced(std::vector<Numbers>& start) {
    constexpr const char* kKey = "forced_decoder_ids";
    for (const Json& pair : At(kKey)) {
      if (!pair.is_array() || pair.size() != 2 || pair[0] != start.size()) {
        status_.Update(InvalidArgument(
            "{} must be pairs of a position, from 1 on, and a token", kKey));
        return;
      }
      start.push_back(AsNumbers(pair[1], kKey));
    }
  }

  // The start token; then, for speech, a language, a task and no timestamps.
  std::vector<Numbers> Start() {
    const std::optional<int64_t> first =
        One(Has("decoder_start_token_id") ? "decoder_start_token_id"
                                          : "bos_token_id");
    if (!first) return {};
    std::vector<Numbers> start = {{*first}};
    if (!Has("language") && !Has("task")) AddForced(start);
    start.resize(std::max<size_t>(start.size(), 2));
    if (Has("language")) start[1] = LookUp("lang_to_id", "language");
    if (start[1].empty()) start[1] = List("lang_to_id");
    if (Has("task")) {
      start.push_back(LookUp("task_to_id", "task"));
    } else if (Has("language")) {
      start.push_back(
          AsNumbers(Member(At("task_to_id"), "transcribe"), "task_to_id"));
    }
    if (Numbers last = List("no_timestamps_token_id"); last != start.back())
      start.push_back(std::move(last));
    std::erase(start, Numbers());
    return start;
  }

  void AddBadWords(GenerationConfig& config) {
    constexpr const char* kKey = "bad_words_ids";
    bool phrases = false;
    for (const Json& word : At(kKey)) {
      const Numbers tokens = AsNumbers(word, kKey);
      phrases |= tokens.size() > 1;
      if (tokens.size() == 1 && std::ranges::count(config.stop, tokens[0]) == 0)
        config.suppressed.push_back(tokens[0]);
    }
    if (phrases) dropped_.emplace_back(kKey);
  }

  const Json& settings_;
  absl::Status status_;
  std::vector<std::string> dropped_;
};

absl::StatusOr<nlohmann::json> ReadSettings(const std::filesystem::path& path) {
  if (path.filename() != kGenaiConfigFile) return ReadJsonObject(path);
  GRAFT_ASSIGN_OR_RETURN(GenaiConfig config, ReadGenaiConfig(path));
  return std::move(config.generation);
}

absl::StatusOr<GenerationConfig> ReadConfig(const std::filesystem::path& path) {
  GRAFT_ASSIGN_OR_RETURN(const nlohmann::json settings, ReadSettings(path));
  ConfigReader reader(settings);
  GRAFT_ASSIGN_OR_RETURN(GenerationConfig config,
                         In(path.string(), reader.Read()));
  if (!reader.dropped().empty()) {
    StderrLog().warn(
        "{}: not followed, so the tokens may not be transformers': {}",
        path.string(), Join(reader.dropped(), ", "));
  }
  return config;
}

}  // namespace

absl::StatusOr<GenerationConfig> FindGenerationConfig(
    const std::filesystem::path& file) {
  const std::filesystem::path folder = file.parent_path();
  std::vector places = {folder /
                        (file.stem().string() + ".generation_config.json")};
  for (const char* name :
       {"generation_config.json", kGenaiConfigFile, "config.json"}) {
    places.push_back(folder / name);
    if (folder.filename() == "onnx")
      places.push_back(folder.parent_path() / name);
  }
  for (const std::filesystem::path& place : places) {
    std::error_code ignored;
    if (std::filesystem::exists(place, ignored)) return ReadConfig(place);
  }
  return GenerationConfig();
}

absl::StatusOr<GenerationConfig> GenerationConfigOf(
    const std::filesystem::path& checkpoint) {
  if (std::error_code ignored; is_directory(checkpoint, ignored))
    return FindGenerationConfig(checkpoint / kConfigFile);
  InputFiles files;
  GRAFT_ASSIGN_OR_RETURN(GgufFile file, OpenGguf(checkpoint, files));
  GenerationConfig config;
  for (const char* role : {"eos", "eot", "eom"}) {
    const nlohmann::json& token =
        file.metadata[fmt::format("tokenizer.ggml.{}_token_id", role)];
    if (token.is_number_integer()) config.stop.push_back(token);
  }
  return config;
}

}  // namespace graft
