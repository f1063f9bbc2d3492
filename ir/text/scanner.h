// Reads the words, numbers, strings, sizes and types of the text form.
#pragma once

#include <absl/status/status.h>

#include <string>
#include <string_view>

#include "graft/ir/type.h"

namespace graft {

// The first error sticks and ends the input, so loops over `ok()` stop.
// Space and `//` comments are skipped everywhere.
class Scanner {
 public:
  Scanner(std::string_view text, std::string source_name);

  bool ok() const { return status_.ok(); }
  const absl::Status& status() const { return status_; }
  // Where the next token starts.
  size_t Position();
  void FailAt(size_t position, std::string_view message);
  // Reports that `wanted` does not come next.
  void FailExpecting(std::string_view wanted);

  bool AtEnd() { return Position() == text_.size(); }
  // A token is punctuation or a whole word.
  bool Peek(std::string_view token);
  bool Accept(std::string_view token);
  void Expect(std::string_view token);

  // A word or a quoted string.
  std::string ReadName();
  int64_t ReadInt();
  uint64_t ReadUnsigned();
  double ReadDouble();
  Dim ReadDim();
  Type ReadType();

  // Calls `item` for each entry of a comma-separated list in brackets.
  template <class Item>
  void ReadList(std::string_view open, std::string_view close, Item item) {
    Expect(open);
    if (Accept(close)) return;
    do {
      item();
    } while (Accept(","));
    Expect(close);
  }

  template <NamedEnum E>
  E ReadEnum() {
    const size_t start = Position();
    if (const std::optional<E> value = EnumFromName<E>(ReadName()))
      return *value;
    std::string names;
    for (const char* name : EnumNames(E{}))
      names += (names.empty() ? "" : ", ") + std::string(name);
    FailAt(start, "expected one of " + names);
    return E{};
  }

 private:
  template <class T>
  T ReadNumber(std::string_view wanted);
  std::string ReadQuoted();
  Dim ReadSum(int depth);
  Dim ReadFactor(int depth);

  std::string_view text_;
  std::string source_name_;
  size_t position_ = 0;
  absl::Status status_;
};

}  // namespace graft
