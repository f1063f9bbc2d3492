#include "graft/ir/text/scanner.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <charconv>

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft {
namespace {

constexpr int kMaxDimNesting = 256;
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

}  // namespace

Scanner::Scanner(std::string_view text, std::string source_name)
    : text_(text), source_name_(std::move(source_name)) {
  if (text_.starts_with(kByteOrderMark))
    text_.remove_prefix(kByteOrderMark.size());
}

size_t Scanner::Position() {
  while (position_ < text_.size()) {
    if (absl::ascii_isspace(text_[position_])) {
      ++position_;
    } else if (text_.substr(position_).starts_with("//")) {
      position_ =
          std::min(text_.find_first_of("\r\n", position_), text_.size());
    } else {
      break;
    }
  }
  return position_;
}

void Scanner::FailAt(size_t position, std::string_view message) {
  if (!ok()) return;
  const std::string_view before = text_.substr(0, position);
  status_ = InvalidArgument("{}:{}:{}: {}", source_name_,
                            1 + std::count(before.begin(), before.end(), '\n'),
                            position - before.rfind('\n'), message);
  position_ = text_.size();
}

void Scanner::FailExpecting(std::string_view wanted) {
  // The excerpt ends between two UTF-8 characters.
  size_t end = std::min(Position() + 16, text_.size());
  while (end < text_.size() && end < position_ + 19 &&
         (text_[end] & 0xC0) == 0x80)
    ++end;
  const std::string_view rest = text_.substr(position_, end - position_);
  FailAt(position_,
         fmt::format("expected {}, found {}", wanted,
                     rest.empty()
                         ? "the end"
                         : Quote(rest.substr(0, rest.find_first_of(" \r\n")))));
}

bool Scanner::Peek(std::string_view token) {
  const std::string_view rest = text_.substr(Position());
  if (!rest.starts_with(token)) return false;
  return !IsIdentifierChar(token.back()) || rest.size() == token.size() ||
         !IsIdentifierChar(rest[token.size()]);
}

bool Scanner::Accept(std::string_view token) {
  if (!Peek(token)) return false;
  position_ += token.size();
  return true;
}

void Scanner::Expect(std::string_view token) {
  if (!Accept(token)) FailExpecting(Quote(token));
}

std::string Scanner::ReadQuoted() {
  const size_t start = position_++;
  std::string text;
  while (position_ < text_.size()) {
    char c = text_[position_++];
    if (c == '"') return text;
    if (c == '\\' && position_ < text_.size()) {
      c = text_[position_++];
      if (c == 'x') {
        const std::string_view digits = text_.substr(position_, 2);
        uint8_t byte = 0;
        if (std::from_chars(digits.begin(), digits.end(), byte, 16).ptr -
                digits.begin() !=
            2) {
          FailExpecting("two hexadecimal digits");
          return "";
        }
        c = static_cast<char>(byte);
        position_ += 2;
      }
    }
    text += c;
  }
  FailAt(start, "this string does not end");
  return "";
}

std::string Scanner::ReadName() {
  if (Peek("\"")) return ReadQuoted();
  const size_t start = position_;
  while (position_ < text_.size() && IsIdentifierChar(text_[position_]))
    ++position_;
  if (position_ > start)
    return std::string(text_.substr(start, position_ - start));
  FailExpecting("a name");
  return "";
}

template <class T>
T Scanner::ReadNumber(std::string_view wanted) {
  const std::string_view rest = text_.substr(Position());
  T value = 0;
  const auto [end, error] = std::from_chars(rest.begin(), rest.end(), value);
  if (error != std::errc()) {
    FailExpecting(wanted);
    return 0;
  }
  position_ += end - rest.begin();
  return value;
}

int64_t Scanner::ReadInt() { return ReadNumber<int64_t>("a 64-bit integer"); }

uint64_t Scanner::ReadUnsigned() {
  return ReadNumber<uint64_t>("an unsigned 64-bit integer");
}

double Scanner::ReadDouble() { return ReadNumber<double>("a number"); }

Dim Scanner::ReadFactor(int depth) {
  if (depth > kMaxDimNesting) FailAt(Position(), "this size nests too deeply");
  if (!ok()) return 0;
  const size_t digit = Position() + (Peek("-") ? 1 : 0);
  if (digit < text_.size() && absl::ascii_isdigit(text_[digit]))
    return ReadInt();
  if (Accept("-")) return ReadFactor(depth + 1) * -1;
  if (Accept("(")) {
    Dim inner = ReadSum(depth + 1);
    Expect(")");
    return inner;
  }
  const std::string name = ReadName();
  if ((name != "min" && name != "max" && name != "floordiv") || !Accept("("))
    return Dim::Symbol(name);
  const Dim a = ReadSum(depth + 1);
  Expect(",");
  const Dim b = ReadSum(depth + 1);
  Expect(")");
  if (name == "floordiv") return FloorDiv(a, b);
  return name == "min" ? Min(a, b) : Max(a, b);
}

Dim Scanner::ReadSum(int depth) {
  Dim sum;
  int sign = 1;
  do {
    Dim product = ReadFactor(depth) * sign;
    while (Accept("*")) product = product * ReadFactor(depth);
    sum = sum + product;
    sign = Peek("-") ? -1 : 1;
  } while (Accept("+") || Accept("-"));
  return sum;
}

Dim Scanner::ReadDim() {
  const size_t start = Position();
  Dim dim = ReadSum(0);
  if (dim.valid()) return dim;
  FailAt(start, "this size overflows or divides by zero");
  return 0;
}

Type Scanner::ReadType() {
  Type type{ReadEnum<DType>(), {}};
  ReadList("[", "]", [&] { type.shape.push_back(ReadDim()); });
  return type;
}

}  // namespace graft
