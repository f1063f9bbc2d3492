// What the tests of the engine share.
#pragma once

#include "graft/runtime/engine.h"
#include "graft/tests/support/devices.h"
#include "graft/tests/support/layered_decoder.h"

namespace graft::test {

using Events = std::map<RequestId, std::vector<Event>>;

inline void Collect(Engine& engine, Events& events) {
  for (Event& event : Must(engine.Step()))
    events[event.request].push_back(std::move(event));
}

inline Events Drain(Engine& engine) {
  Events events;
  while (!engine.idle()) Collect(engine, events);
  return events;
}

inline Tokens TokensOf(const std::vector<Event>& events) {
  Tokens tokens;
  for (const Event& event : events) {
    EXPECT_OK(event.error);
    tokens.push_back(event.token);
  }
  return tokens;
}

inline std::vector<Event> Answer(Engine& engine, const Tokens& prompt,
                                 const RequestOptions& options) {
  const RequestId id = Must(engine.Add(prompt, options));
  return Drain(engine).at(id);
}

inline Tokens RandomTokens(Random& random, int64_t count, int64_t vocabulary) {
  Tokens tokens(count);
  for (int64_t& token : tokens) token = random.Int(0, vocabulary - 1);
  return tokens;
}

// One sequence at a time on the CPU, in the graph as it was written.
class Oracle {
 public:
  explicit Oracle(const GenerativeModel& model, int64_t capacity = 128)
      : decoder_(Must(Decoder::Create(model, Must(OpenDevice("cpu")),
                                      {ArmPolicy::kDecomposed, capacity}))) {}

  Tokens Answer(const Tokens& prompt, const RequestOptions& options) {
    Must(decoder_.Reset());
    Must(decoder_.Feed(prompt));
    return Must(decoder_.Generate(options.max_new,
                                  {options.sampling, options.stop}))[0];
  }

  std::vector<double> Logits(const Tokens& tokens) {
    Must(decoder_.Reset());
    Must(decoder_.Feed(tokens));
    return Must(decoder_.Logits()).ToDoubles();
  }

 private:
  Decoder decoder_;
};

class EngineCase : public DeviceTest {
 protected:
  // Few plans, so few kernels to compile.
  static EngineOptions Small() {
    return {
        .capacity = 96, .max_requests = 4, .step_tokens = 24, .page_tokens = 4};
  }
  Engine Make(const Graph& model, const EngineOptions& options = Small()) {
    Engine engine = Must(Engine::Create({model}, device(), options));
    EXPECT_EQ(engine.why_unpacked(), "");
    return engine;
  }
};

}  // namespace graft::test
