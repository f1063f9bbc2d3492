#include "graft/frontends/quantised/checkpoint_formats.h"

#include <absl/strings/ascii.h>

#include <cstring>

#include "graft/frontends/quantised/affine.h"
#include "graft/ir/support/arithmetic.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft::quantised {
namespace {

using Json = nlohmann::json;

constexpr const char* kScale = "_scale";

const Json& Setting(const Json& settings, const char* key) {
  static const Json kNull;
  const auto found = settings.find(key);
  return found == settings.end() ? kNull : *found;
}

std::string Word(const Json& settings, const char* key, const char* otherwise) {
  const Json& value = Setting(settings, key);
  return value.is_string() ? absl::AsciiStrToLower(value.get<std::string>())
                           : otherwise;
}

// The tensors whose names start alike.
class Module {
 public:
  Module(TensorMap& tensors, std::string prefix)
      : tensors_(tensors), prefix_(std::move(prefix)) {}

  std::optional<Tensor> Take(const char* name) {
    auto entry = tensors_.extract(prefix_ + name);
    return entry.empty() ? std::nullopt : std::optional(entry.mapped());
  }

  // A matrix, or else a tensor of that rank, which is not empty.
  absl::StatusOr<Tensor> Need(const char* name,
                              std::optional<DType> dtype = std::nullopt,
                              size_t rank = 2) {
    const std::optional<Tensor> tensor = Take(name);
    if (!tensor) return InvalidArgument("{} is missing", name);
    if (tensor->shape().size() == rank && tensor->size() > 0 &&
        (dtype ? tensor->dtype() == dtype : IsFloat(tensor->dtype())))
      return *tensor;
    return InvalidArgument("{} is {}, not {} of rank {}", name,
                           tensor->type().ToString(),
                           dtype ? Name(*dtype) : "floats", rank);
  }

  absl::Status Give(const char* name, const Affine& affine) {
    const DType own = affine.scales->type.Holder();
    GRAFT_ASSIGN_OR_RETURN(
        tensors_[prefix_ + name],
        TensorOf(affine, IsArithmeticFloat(own) ? own : DType::kBF16));
    return absl::OkStatus();
  }

 private:
  TensorMap& tensors_;
  std::string prefix_;
};

// A matrix of words, each changed, and then transposed or not.
template <class Change>
Tensor WithWords(const Tensor& words, bool transposed, Change change) {
  const int64_t rows = words.shape()[0];
  const int64_t columns = words.shape()[1];
  const Extents shape = transposed ? Extents{columns, rows} : words.shape();
  return Tensor::Lazy(DType::kI32, shape, [=] {
    constexpr int64_t kStrip = 16;
    const Tensor copy = words.CopyLater(DType::kU32, words.shape());
    const auto* from = static_cast<const uint32_t*>(copy.data());
    Tensor result(DType::kI32, shape);
    auto* to = static_cast<uint32_t*>(result.mutable_data());
    for (int64_t top = 0; top < rows; top += kStrip) {
      for (int64_t j = 0; j < columns; ++j) {
        for (int64_t i = top; i < std::min(top + kStrip, rows); ++i) {
          to[transposed ? j * rows + i : i * columns + j] =
              change(from[i * columns + j]);
        }
      }
    }
    return result;
  });
}

// Each row of the matrix of words is a run of numbers.
Field Runs(const Tensor& words, int64_t bits, int64_t rows_block = 1,
           int64_t block = 1) {
  return {words,
          NumberType::Unsigned(bits),
          {{words.shape()[1] * 32, rows_block}, {bits, block}}};
}

Field TransposedRuns(const Tensor& words, int64_t bits,
                     int64_t rows_block = 1) {
  return Runs(WithWords(words, true, std::identity()), bits, rows_block);
}

// How many of `extent` each of `count` numbers serves. Only the last may serve
// fewer, and then `stated` must say so.
absl::StatusOr<int64_t> BlockOf(int64_t extent, int64_t count,
                                const Json& stated) {
  if (stated.is_number_integer() && stated.get<int64_t>() > 0 &&
      stated.get<int64_t>() <= extent &&
      CeilDiv(extent, stated.get<int64_t>()) == count)
    return stated.get<int64_t>();
  if (count > 0 && extent % count == 0) return extent / count;
  return InvalidArgument("{} scales do not divide {} weights into groups",
                         count, extent);
}

// What GPTQ and AWQ share.
struct Grouped {
  Tensor words;
  Tensor zeros;
  Tensor scales;
  int64_t bits = 0;

  static absl::StatusOr<Grouped> Of(Module& module) {
    Grouped x;
    GRAFT_ASSIGN_OR_RETURN(x.words, module.Need("qweight", DType::kI32));
    GRAFT_ASSIGN_OR_RETURN(x.zeros, module.Need("qzeros", DType::kI32));
    GRAFT_ASSIGN_OR_RETURN(x.scales, module.Need("scales"));
    x.bits = x.zeros.shape()[1] * 32 / x.rows();
    if (x.zeros.shape()[0] == x.scales.shape()[0] &&
        x.bits * x.rows() == x.zeros.shape()[1] * 32)
      return x;
    return InvalidArgument("qzeros {} do not fit scales {}",
                           x.zeros.type().ToString(),
                           x.scales.type().ToString());
  }
  int64_t rows() const { return scales.shape()[1]; }
};

// The first version of GPTQ stores each zero less one. As in GPTQModel, a carry
// goes on within the word, but not for 3 bits, which straddle words.
Field GptqZeros(const Grouped& x, bool less_one, int64_t group) {
  if (!less_one) return Runs(x.zeros, x.bits, group);
  if (x.bits != 3) {
    const uint32_t ones = UINT32_MAX / ((1U << x.bits) - 1);
    const auto add = [ones](uint32_t word) { return word + ones; };
    return Runs(WithWords(x.zeros, false, add), x.bits, group);
  }
  const Extents shape = x.scales.shape();
  const Tensor zeros = Tensor::Lazy(DType::kU8, shape, [=] {
    Tensor all = Widened(Runs(x.zeros, x.bits), shape);
    for (int64_t i = 0; i < all.size(); ++i)
      all.SetInt(i, (all.GetInt(i) + 1) % 8);
    return all;
  });
  return Field::Of(zeros, {group, 1});
}

absl::Status ReadGptq(const Json& settings, Module& module) {
  const std::string format = Word(settings, "checkpoint_format",
                                  Word(settings, "format", "gptq").c_str());
  if ((format != "gptq" && format != "gptq_v2") ||
      Setting(settings, "is_marlin_format") == true)
    return Unimplemented("GPTQ's format {} is not gptq or gptq_v2",
                         Quote(format));
  GRAFT_ASSIGN_OR_RETURN(const Grouped x, Grouped::Of(module));
  if (x.bits != 2 && x.bits != 3 && x.bits != 4 && x.bits != 8)
    return Unimplemented("GPTQ has 2, 3, 4 or 8 bits here, not {}", x.bits);
  if (x.words.shape()[1] != x.rows())
    return InvalidArgument(
        "qweight {} does not have the {} columns of the scales",
        x.words.type().ToString(), x.rows());
  const int64_t depth = x.words.shape()[0] * 32 / x.bits;
  GRAFT_ASSIGN_OR_RETURN(
      const int64_t group,
      BlockOf(depth, x.scales.shape()[0], Setting(settings, "group_size")));
  return module.Give(
      "weight", {.shape = {x.rows(), depth},
                 .codes = TransposedRuns(x.words, x.bits),
                 .scales = Field::Of(x.scales, {group, 1}).Transposed(),
                 .zeros = GptqZeros(x, format == "gptq", group).Transposed(),
                 .groups = module.Take("g_idx")});
}

// AWQ has the even columns in the low half of a word, and the odd ones above.
uint32_t InColumnOrder(uint32_t word) {
  const auto spread = [](uint32_t half) {
    half = (half | half << 8) & 0x00ff00ff;
    return (half | half << 4) & 0x0f0f0f0f;
  };
  return spread(word & 0xffff) | spread(word >> 16) << 4;
}

absl::Status ReadAwq(const Json& settings, Module& module) {
  const std::string version =
      Word(settings, "version", Word(settings, "format", "gemm").c_str());
  if (version != "gemm" || Word(settings, "backend", "") == "llm-awq")
    return Unimplemented("AWQ's version {} is not gemm", Quote(version));
  GRAFT_ASSIGN_OR_RETURN(const Grouped x, Grouped::Of(module));
  if (x.bits != 4) return Unimplemented("AWQ has 4 bits, not {}", x.bits);
  if (x.words.shape()[1] != x.zeros.shape()[1])
    return InvalidArgument(
        "qweight {} does not have the {} columns of the scales",
        x.words.type().ToString(), x.rows());
  const int64_t depth = x.words.shape()[0];
  GRAFT_ASSIGN_OR_RETURN(
      const int64_t group,
      BlockOf(depth, x.scales.shape()[0], Setting(settings, "group_size")));
  const auto columns = [](const Tensor& words, int64_t block) {
    return Runs(WithWords(words, false, InColumnOrder), 4, block).Transposed();
  };
  return module.Give("weight",
                     {.shape = {x.rows(), depth},
                      .codes = columns(x.words, 1),
                      .scales = Field::Of(x.scales, {group, 1}).Transposed(),
                      .zeros = columns(x.zeros, group)});
}

// For all the weights, for each row, or for each block. Bytes are powers of
// two.
absl::StatusOr<Field> Grid(const Tensor& numbers, NumberType type,
                           const Extents& shape, const Json& stated) {
  Extents grid = numbers.size() == 1 ? Extents() : numbers.shape();
  if (grid.size() > shape.size())
    return InvalidArgument("the scales {} have too many axes",
                           numbers.type().ToString());
  grid.resize(shape.size(), 1);
  Extents blocks(shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const size_t back = shape.size() - axis;
    GRAFT_ASSIGN_OR_RETURN(blocks[axis],
                           BlockOf(shape[axis], grid[axis],
                                   stated.is_array() && back <= stated.size()
                                       ? stated[stated.size() - back]
                                       : Json()));
  }
  return Field::Dense(numbers, type, grid, blocks);
}

absl::StatusOr<Field> Scales(const Tensor& scales, const Extents& shape,
                             const Json& stated = {}) {
  if (scales.dtype() == DType::kU8)
    return Grid(scales, {NumberType::Kind::kE8M0}, shape, stated);
  if (IsFloat(scales.dtype()))
    return Grid(scales, NumberType::Of(scales.dtype()), shape, stated);
  return InvalidArgument("the scales are {}", scales.type().ToString());
}

Field Fp4Codes(const Tensor& bytes, const Extents& shape) {
  return Field::Dense(bytes, {NumberType::Kind::kE2M1, 4}, shape);
}

// The `weights` of compressed-tensors' groups of modules.
std::vector<Json> SchemesOf(const Json& settings) {
  std::vector<Json> schemes;
  for (const Json& group : Setting(settings, "config_groups"))
    schemes.push_back(Setting(group, "weights"));
  return schemes;
}

// The size of a block, if all schemes that state one agree.
Json StatedBlocks(const Json& settings) {
  std::set<Json> found;
  for (const Json& scheme : SchemesOf(settings)) {
    const Json& blocks = Setting(scheme, "block_structure");
    const Json& group = Setting(scheme, "group_size");
    if (blocks.is_array()) found.insert(blocks);
    if (group.is_number_integer()) found.insert(Json::array({group}));
  }
  return found.size() == 1 ? *found.begin()
                           : Setting(settings, "weight_block_size");
}

// `module` is one weight, which has bytes of its own.
absl::Status ReadBytes(const Json& settings, Module& module) {
  const Json stated_blocks = StatedBlocks(settings);
  // Despite its name, it multiplies.
  const std::optional<Tensor> inverse = module.Take("_scale_inv");
  const Tensor scales =
      inverse ? *inverse : module.Take(kScale).value_or(Tensor());
  const std::optional<Tensor> codes = module.Take("");
  if (!codes || codes->shape().size() < 2 ||
      (codes->dtype() != DType::kF8E4M3 &&
       (codes->dtype() != DType::kI8 || inverse))) {
    return Unimplemented("beside its scales it is {}, which is not supported",
                         codes ? codes->type().ToString() : "missing");
  }
  Affine affine{codes->shape(), Field::Of(*codes)};
  GRAFT_ASSIGN_OR_RETURN(affine.scales,
                         Scales(scales, affine.shape, stated_blocks));
  if (const std::optional<Tensor> zeros = module.Take("_zero_point")) {
    GRAFT_ASSIGN_OR_RETURN(
        affine.zeros, Grid(*zeros, NumberType::Of(zeros->dtype()), affine.shape,
                           stated_blocks));
  }
  affine.groups = module.Take("_g_idx");
  return module.Give("", affine);
}

absl::Status ReadPackedFp4(const Tensor& bytes, const Tensor& scales,
                           Module& module) {
  const Extents shape = {bytes.shape()[0], 2 * bytes.shape()[1]};
  Affine affine{shape, Fp4Codes(bytes, shape)};
  GRAFT_ASSIGN_OR_RETURN(affine.scales, Scales(scales, shape));
  if (const std::optional<Tensor> global = module.Take("_global_scale")) {
    if (global->size() != 1)
      return InvalidArgument("the global scale is {}",
                             global->type().ToString());
    const auto invert = [global] {
      return Tensor::FromDoubles(DType::kF32, {1, 1},
                                 {1 / global->GetDouble(0)});
    };
    affine.outer_scales = Field::Of(Tensor::Lazy(DType::kF32, {1, 1}, invert));
  }
  return module.Give("", affine);
}

absl::Status ReadPacked(const Json& settings, Module& module) {
  const Tensor packed = *module.Take("_packed");
  const std::optional<Tensor> scales = module.Take(kScale);
  if (!scales || packed.shape().size() != 2 || packed.size() == 0)
    return InvalidArgument("is {} with {} scales", packed.type().ToString(),
                           scales ? "its" : "no");
  if (packed.dtype() == DType::kU8)
    return ReadPackedFp4(packed, *scales, module);
  const std::optional<Tensor> size = module.Take("_shape");
  if (packed.dtype() != DType::kI32 || !size || size->size() != 2 ||
      size->GetInt(0) != packed.shape()[0] ||
      !Range{1, kMaxSymbolValue}.Contains(size->GetInt(1)))
    return InvalidArgument("weight_shape does not fit {}",
                           packed.type().ToString());
  const Extents shape = {size->GetInt(0), size->GetInt(1)};
  std::set<int64_t> widths;
  for (const Json& scheme : SchemesOf(settings)) {
    for (int64_t bits = 1; bits <= 8; ++bits) {
      if (Setting(scheme, "num_bits") == bits &&
          CeilDiv(shape[1] * bits, 32) == packed.shape()[1])
        widths.insert(bits);
    }
  }
  if (widths.size() != 1)
    return Unimplemented(
        "no one num_bits of the config packs {} weights in {} words", shape[1],
        packed.shape()[1]);
  const int64_t bits = *widths.begin();
  Affine affine{.shape = shape,
                .codes = Runs(packed, bits),
                .zero = int64_t{1} << (bits - 1),
                .groups = module.Take("_g_idx")};
  GRAFT_ASSIGN_OR_RETURN(affine.scales,
                         Scales(*scales, shape, StatedBlocks(settings)));
  const std::optional<Tensor> zeros = module.Take("_zero_point");
  if (zeros && zeros->dtype() == DType::kI32 && zeros->shape().size() == 2) {
    // They are packed down the rows, and shifted as the codes are.
    const Field::Axis along = affine.scales->axes[1];
    affine.zeros =
        TransposedRuns(*zeros, bits, along.stride == 0 ? shape[1] : along.block)
            .Transposed();
    affine.zero = 0;
  } else if (zeros) {
    GRAFT_ASSIGN_OR_RETURN(affine.zeros,
                           Grid(*zeros, NumberType::Of(zeros->dtype()), shape,
                                StatedBlocks(settings)));
  }
  return module.Give("", affine);
}

// The experts of gpt-oss, whose float form is transposed.
absl::Status ReadMxfp4(const Json&, Module& module) {
  GRAFT_ASSIGN_OR_RETURN(const Tensor blocks,
                         module.Need("_blocks", DType::kU8, 4));
  GRAFT_ASSIGN_OR_RETURN(const Tensor scales,
                         module.Need("_scales", DType::kU8, 3));
  const Extents& own = blocks.shape();
  const Extents shape = {own[0], own[1], own[2] * own[3] * 2};
  GRAFT_ASSIGN_OR_RETURN(const Field grid, Scales(scales, shape));
  return module.Give("", {{shape[0], shape[2], shape[1]},
                          Fp4Codes(blocks, shape).Transposed(),
                          grid.Transposed()});
}

struct Reader {
  std::string_view method;
  std::string_view suffix;  // Of the tensor by which a weight is found.
  absl::Status (*read)(const Json& settings, Module& module);
};

constexpr auto kReaders = std::to_array<Reader>({
    {"gptq", "qweight", ReadGptq},
    {"awq", "qweight", ReadAwq},
    {"compressed-tensors", "_packed", ReadPacked},
    {"compressed-tensors", kScale, ReadBytes},
    {"fp8", "_scale_inv", ReadBytes},
    {"fp8", kScale, ReadBytes},
    {"mxfp4", "_blocks", ReadMxfp4},
});

absl::Status CheckPlain(const Json& settings) {
  const std::string sparsity =
      Word(Setting(settings, "sparsity_config"), "format", "dense");
  const std::string format = Word(settings, "format", "");
  for (const auto& [refused, what] :
       {std::pair(sparsity != "dense", sparsity),
        {!Setting(settings, "transform_config").empty(), "transform_config"},
        {format.starts_with("marlin") || format.starts_with("mxfp6") ||
             format.starts_with("lut"),
         format}}) {
    if (refused) return Unimplemented("{} is not supported", Quote(what));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status PresentAsFloats(const Json& settings, TensorMap& tensors) {
  const std::string method = Word(settings, "quant_method", "");
  if (std::ranges::count(kReaders, method, &Reader::method) == 0) {
    return Unimplemented(
        "it is quantised with {}; Graft reads gptq, awq, compressed-tensors, "
        "fp8 and mxfp4",
        Quote(method));
  }
  GRAFT_RETURN_IF_ERROR(CheckPlain(settings));
  for (const Reader& reader : kReaders) {
    std::vector<std::string> prefixes;
    for (const auto& [name, tensor] : tensors) {
      if (reader.method != method || !name.ends_with(reader.suffix)) continue;
      const std::string prefix =
          name.substr(0, name.size() - reader.suffix.size());
      // Those of activations and of the cache stand beside no weight.
      if (reader.suffix != kScale || tensors.contains(prefix))
        prefixes.push_back(prefix);
    }
    for (const std::string& prefix : prefixes) {
      Module module(tensors, prefix);
      GRAFT_RETURN_IF_ERROR(
          In("tensor " + Quote(prefix + std::string(reader.suffix)),
             reader.read(settings, module)));
    }
  }
  for (const auto& [name, tensor] : tensors) {
    if (SizeOf(tensor.dtype()) == 1 && tensor.shape().size() > 1 &&
        name.ends_with("weight"))
      return InvalidArgument("tensor {} is {}, but has no scales", Quote(name),
                             tensor.type().ToString());
  }
  return absl::OkStatus();
}

}  // namespace graft::quantised
