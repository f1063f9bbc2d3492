#include "graft/ir/attribute_printer.h"

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft {
namespace {

class AttributePrinter {
 public:
  explicit AttributePrinter(const TensorReference& reference)
      : reference_(reference) {}

  // An op's first attribute always shows; the others, where not the default.
  template <class T>
  std::string Record(const T& record) const {
    std::vector<std::string> fields;
    const T defaults{};
    ForEachAttribute<T>([&](auto attribute) {
      const std::string text = Text(record.*attribute.member);
      if (fields.empty() || text != Text(defaults.*attribute.member)) {
        fields.push_back(fmt::format("{}={}", attribute.name, text));
      }
    });
    return "{" + Join(fields, ", ") + "}";
  }

 private:
  static std::string Text(bool value) { return value ? "true" : "false"; }
  static std::string Text(int64_t value) { return std::to_string(value); }
  static std::string Text(double value) { return fmt::format("{}", value); }
  static std::string Text(const std::string& value) { return Quote(value); }
  static std::string Text(const Dim& value) { return value.ToString(); }
  static std::string Text(const Type& value) { return value.ToString(); }
  static std::string Text(NamedEnum auto value) {
    return std::string(Name(value));
  }
  std::string Text(const HasAttributes auto& value) const {
    return Record(value);
  }

  template <class T>
  std::string Text(const std::vector<T>& items) const {
    return "[" +
           Join(items, ",", [&](const T& item) { return this->Text(item); }) +
           "]";
  }

  template <class T>
  std::string Text(const std::optional<T>& value) const {
    return value ? Text(*value) : "none";
  }

  std::string Text(const Tensor& tensor) const {
    const std::string type = tensor.type().ToString();
    if (tensor.size() > 0) {
      if (const std::string name = reference_(tensor); !name.empty())
        return type + " " + name;
    }
    std::vector<std::string> elements;
    for (int64_t i = 0; i < tensor.size(); ++i) {
      if (tensor.dtype() == DType::kU64) {
        elements.push_back(
            std::to_string(static_cast<uint64_t>(tensor.GetInt(i))));
      } else if (!IsFloat(tensor.dtype())) {
        elements.push_back(Text(tensor.GetInt(i)));
      } else if (tensor.dtype() == DType::kF64) {
        elements.push_back(Text(tensor.GetDouble(i)));
      } else {
        elements.push_back(fmt::format("{:.9g}", tensor.GetDouble(i)));
      }
    }
    return type + " [" + Join(elements, ", ") + "]";
  }

  const TensorReference& reference_;
};

}  // namespace

std::string PrintAttributes(const Op& op, const TensorReference& reference) {
  const std::string text = std::visit(
      [&](const auto& held) {
        return AttributePrinter(reference).Record(held);
      },
      op);
  return text == "{}" ? "" : text;
}

}  // namespace graft
