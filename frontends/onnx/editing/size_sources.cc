#include "graft/frontends/onnx/editing/size_sources.h"

#include <algorithm>

#include "graft/ir/support/status.h"

namespace graft::onnx {
namespace {

// Of the sources that one size is taken apart by.
constexpr int kMostSources = 3;

bool Overlap(const Dim& a, const Dim& b) {
  return std::ranges::any_of(
      a.Symbols(), [&](const std::string& name) { return b.Uses(name); });
}

Dim Combine(Dim::AtomKind kind, const Dim& a, const Dim& b) {
  if (kind == Dim::AtomKind::kFloorDiv) return FloorDiv(a, b);
  return kind == Dim::AtomKind::kMin ? Min(a, b) : Max(a, b);
}

}  // namespace

std::string SizeSource::symbol() const {
  return fmt::format("{}.{}", value, axis);
}

void SizeSources::AddExtents(const std::string& value, const Shape& shape) {
  for (int axis = 0; axis < std::ssize(shape); ++axis)
    Add({value, axis, shape[axis]});
}

void SizeSources::Add(SizeSource source) {
  if (!source.size.is_constant() &&
      std::ranges::count(sources_, source.size, &SizeSource::size) == 0)
    sources_.push_back(std::move(source));
}

const SizeSource& SizeSources::Find(const std::string& symbol) const {
  return *std::ranges::find(sources_, symbol, &SizeSource::symbol);
}

std::optional<Dim> SizeSources::Match(const Dim& size) const {
  if (size.is_constant()) return size;
  for (const SizeSource& source : sources_) {
    if (const Dim rest = size - source.size; rest.is_constant())
      return Dim::Symbol(source.symbol()) + rest;
  }
  return std::nullopt;
}

std::optional<Dim> SizeSources::ByAtoms(const Dim& size, int depth) const {
  bool complete = true;
  const Dim whole = size.Interpret<Dim>([&](const Dim::Atom& atom) {
    const bool lone = atom.kind == Dim::AtomKind::kSymbol;
    std::optional<Dim> part =
        Match(lone ? Dim::Symbol(atom.name)
                   : Combine(atom.kind, atom.args[0], atom.args[1]));
    if (!part && !lone) {
      const std::optional<Dim> a = Express(atom.args[0], depth);
      const std::optional<Dim> b = Express(atom.args[1], depth);
      if (a && b) part = Combine(atom.kind, *a, *b);
    }
    complete = complete && part.has_value();
    return part.value_or(0);
  });
  return complete && whole.valid() ? std::optional(whole) : std::nullopt;
}

std::optional<Dim> SizeSources::Express(const Dim& size, int depth) const {
  if (std::optional<Dim> same = Match(size)) return same;
  if (std::optional<Dim> whole = ByAtoms(size, depth)) return whole;
  if (depth == 0) return std::nullopt;
  for (const SizeSource& source : sources_) {
    if (!Overlap(source.size, size)) continue;
    const Dim own = Dim::Symbol(source.symbol());
    if (const auto rest = DivideExactly(size, source.size)) {
      if (const auto factor = Express(*rest, depth - 1)) return own * *factor;
    } else if (const auto times = DivideExactly(source.size, size);
               times && times->is_constant()) {
      return FloorDiv(own, *times);
    }
    for (const int64_t sign : {1, -1}) {
      if (const auto rest = Express(size - source.size * sign, depth - 1))
        return own * sign + *rest;
    }
  }
  return std::nullopt;
}

std::optional<Dim> SizeSources::Express(const Dim& size) const {
  for (int depth = 0; depth <= kMostSources; ++depth) {
    if (std::optional<Dim> found = Express(size, depth)) return found;
  }
  return std::nullopt;
}

}  // namespace graft::onnx
