#include "graft/frontends/quantised/affine.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "graft/frontends/quantised/panels.h"
#include "graft/ir/support/arithmetic.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft::quantised {
namespace {

using Kind = NumberType::Kind;

template <class Of>
auto InputsOf(Of& affine) {
  return std::array{std::pair(GroupInput::kScales, &affine.scales),
                    std::pair(GroupInput::kZeros, &affine.zeros),
                    std::pair(GroupInput::kOuterScales, &affine.outer_scales)};
}

std::optional<Codebook> CodebookOf(const NumberType& type) {
  if (type.is_integer() && type.bits <= 8) return Codebook::kInteger;
  if (type.kind == Kind::kE2M1) return Codebook::kE2M1;
  if (type.kind == Kind::kFloat && type.dtype == DType::kF8E4M3)
    return Codebook::kE4M3;
  return std::nullopt;
}

std::optional<CodeFormat> FormatAlong(const Affine& affine, int64_t axis) {
  const NumberType& type = affine.codes.type;
  const std::optional<Codebook> codebook = CodebookOf(type);
  const int64_t depth = affine.shape[axis];
  if (!codebook || Product(affine.shape) == 0 || depth > kMaxSymbolValue / 2 ||
      (affine.groups && axis + 1 != std::ssize(affine.shape)))
    return std::nullopt;
  CodeFormat format{
      .codebook = *codebook,
      .bits = IsCodeWidth(type.bits) ? type.bits : type.bits + 1,
      .zero = affine.zero +
              (type.kind == Kind::kSigned ? 1 << (type.bits - 1) : 0)};
  for (const auto& [input, field] : InputsOf(affine)) {
    if (!*field) continue;
    const Field::Axis& along = (*field)->axes[axis];
    const NumberType& its = (*field)->type;
    const bool whole = along.stride == 0 || along.block >= depth;
    if (its.bits > (its.is_integer() ? 8 : 32) ||
        (!whole && input == GroupInput::kOuterScales))
      return std::nullopt;
    if (!whole) format.group = std::gcd(format.group, along.block);
    format.inputs[input] = its.Holder();
  }
  if (format.group == 0) format.group = RoundUp(depth, kChunkCodes);
  if (format.group % (kChunkCodes / 2) != 0) return std::nullopt;
  if (format.group % kChunkCodes != 0) format.group = kChunkCodes / 2;
  if (affine.outer_scales) format.outer_group = RoundUp(depth, format.group);
  return format;
}

// Eight nibbles to as many bytes.
uint64_t Spread(uint64_t x) {
  x = (x | x << 16) & 0x0000ffff0000ffff;
  x = (x | x << 8) & 0x00ff00ff00ff00ff;
  return (x | x << 4) & 0x0f0f0f0f0f0f0f0f;
}

class AffineReader {
 public:
  AffineReader(Affine affine, int64_t axis, CodeFormat format,
               std::shared_ptr<const Extents> order)
      : affine_(std::move(affine)),
        axis_(axis),
        depth_(affine_.shape[axis]),
        format_(std::move(format)),
        order_(std::move(order)) {
    Load(affine_.codes);
    for (const auto& [input, field] : InputsOf(affine_)) {
      if (*field) Load(**field);
    }
  }

  void operator()(std::span<const int64_t> rows, const CodedRow* to) const {
    ReadCodes(rows, to);
    for (const auto& [input, field] : InputsOf(affine_)) {
      if (!*field) continue;
      const Field::Axis along = (*field)->axes[axis_];
      const int64_t span = format_.SpanOf(input);
      for (size_t i = 0; i < rows.size(); ++i) {
        const int64_t first = FirstBit(**field, rows[i]);
        for (int64_t group = 0; group * span < depth_; ++group) {
          to[i][input][group] = (*field)->type.Read(
              BytesOf(**field),
              first + group * span / along.block * along.stride);
        }
      }
    }
  }

 private:
  static void Load(Field& field) {
    field.data = field.data.CopyLater(field.data.dtype(), field.data.shape());
    field.data.data();
  }
  static const uint8_t* BytesOf(const Field& field) {
    return static_cast<const uint8_t*>(field.data.data());
  }

  int64_t FirstBit(const Field& field, int64_t row) const {
    int64_t bit = 0;
    for (int64_t axis = std::ssize(affine_.shape); axis-- > 0;) {
      if (axis == axis_) continue;
      const Field::Axis& own = field.axes[axis];
      bit += row % affine_.shape[axis] / own.block * own.stride;
      row /= affine_.shape[axis];
    }
    return bit;
  }

  // How many it has read of those that lie together.
  int64_t ReadRun(const uint8_t* from, uint64_t flipped, uint8_t* to) const {
    const int bits = affine_.codes.type.bits;
    if (bits != 4 && bits != 8) return 0;
    const int64_t words = depth_ / 8;
    for (int64_t i = 0; i < words; ++i) {
      uint64_t word = 0;
      bits == 8 ? std::memcpy(&word, from + 8 * i, 8)
                : std::memcpy(&word, from + 4 * i, 4);
      word = (bits == 8 ? word : Spread(word)) ^ flipped * 0x0101010101010101;
      std::memcpy(to + 8 * i, &word, 8);
    }
    return 8 * words;
  }

  // The rows go side by side, as those of a transposed matrix share cache
  // lines.
  void ReadCodes(std::span<const int64_t> rows, const CodedRow* to) const {
    const Field& codes = affine_.codes;
    const uint8_t* bytes = BytesOf(codes);
    const int bits = codes.type.bits;
    const int64_t stride = codes.axes[axis_].stride;
    const unsigned flipped =
        codes.type.kind == Kind::kSigned ? 1U << (bits - 1) : 0;
    Extents firsts(rows.size());
    std::ranges::transform(rows, firsts.begin(),
                           [&](int64_t row) { return FirstBit(codes, row); });
    int64_t done = 0;
    if (stride == bits && order_ == nullptr &&
        std::ranges::all_of(firsts, [](int64_t bit) { return bit % 8 == 0; })) {
      for (size_t i = 0; i < rows.size(); ++i)
        done = ReadRun(bytes + firsts[i] / 8, flipped, to[i].codes);
    }
    for (int64_t k = done; k < depth_; ++k) {
      const int64_t bit = (order_ == nullptr ? k : (*order_)[k]) * stride;
      for (size_t i = 0; i < rows.size(); ++i)
        to[i].codes[k] = ReadBits(bytes, firsts[i] + bit, bits) ^ flipped;
    }
  }

  Affine affine_;
  int64_t axis_;
  int64_t depth_;
  CodeFormat format_;
  std::shared_ptr<const Extents> order_;
};

// The positions, group after group. Null if they are in that order already.
absl::StatusOr<std::shared_ptr<const Extents>> OrderOf(const Affine& affine) {
  if (!affine.groups) return nullptr;
  const Tensor& groups = *affine.groups;
  const int64_t depth = affine.shape.back();
  if (!IsInteger(groups.dtype()) || groups.size() != depth) {
    return InvalidArgument("g_idx is {}, not {} integers",
                           groups.type().ToString(), depth);
  }
  const Field::Axis along = affine.scales->axes.back();
  const int64_t size = along.stride == 0 ? depth : along.block;
  // Each group's next place.
  Extents next(CeilDiv(depth, size));
  for (int64_t i = 0; i < std::ssize(next); ++i) next[i] = i * size;
  auto order = std::make_shared<Extents>(depth);
  for (int64_t k = 0; k < depth; ++k) {
    const int64_t group = groups.GetInt(k);
    if (group < 0 || group >= std::ssize(next) ||
        next[group] == std::min((group + 1) * size, depth)) {
      return InvalidArgument("g_idx does not make groups of {}: entry {} is {}",
                             size, k, group);
    }
    (*order)[next[group]++] = k;
  }
  return std::ranges::is_sorted(*order) ? nullptr : order;
}

// The last that it is packable along; or -1.
int64_t OwnAxis(const Affine& affine) {
  int64_t axis = std::ssize(affine.shape) - 1;
  while (axis >= 0 && !FormatAlong(affine, axis)) --axis;
  return axis;
}

}  // namespace

bool Affine::IsPackable() const { return OwnAxis(*this) >= 0; }

absl::StatusOr<Tensor> TensorOf(const Affine& affine, DType dtype) {
  std::string key = fmt::format(
      "[{}] {} {} {}", Join(affine.shape, ","), affine.zero, affine.codes.Key(),
      affine.groups ? affine.groups->identity() : nullptr);
  const auto check = [&](const Field& field, std::string_view what) {
    return field.Covers(affine.shape)
               ? absl::OkStatus()
               : InvalidArgument("the {}, {}, are too few for weights of [{}]",
                                 what, field.data.type().ToString(),
                                 Join(affine.shape, ","));
  };
  GRAFT_RETURN_IF_ERROR(check(affine.codes, "codes"));
  for (const auto& [input, field] : InputsOf(affine)) {
    if (!*field) continue;
    GRAFT_RETURN_IF_ERROR(check(**field, Name(input)));
    key += fmt::format("{} {}", Name(input), (*field)->Key());
  }
  if (!affine.IsPackable()) {
    return Unimplemented(
        "weights of [{}] cannot be packed: codes have up to 8 bits, and a "
        "group "
        "is a whole row or a multiple of 16",
        Join(affine.shape, ","));
  }
  GRAFT_ASSIGN_OR_RETURN(const auto order, OrderOf(affine));
  const auto along = [=](int64_t axis) -> std::optional<RowSource> {
    const std::optional<CodeFormat> format = FormatAlong(affine, axis);
    if (!format) return std::nullopt;
    return RowSource{
        *format, affine.narrows, fmt::format("{}@{}", key, axis), order,
        [=] { return RowReader(AffineReader(affine, axis, *format, order)); }};
  };
  return AsTensor({key, along}, OwnAxis(affine), dtype, affine.shape);
}

}  // namespace graft::quantised
