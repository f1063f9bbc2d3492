# The toolchain has no static spdlog or fmt. spdlog's headers serve alone. So would
# fmt's, for five seconds more in every source, so its functions are compiled once.

find_path(spdlog_INCLUDE_DIR spdlog/spdlog.h REQUIRED)
set(fmt_source "${PROJECT_BINARY_DIR}/generated/fmt.cc")
file(GENERATE OUTPUT "${fmt_source}" CONTENT [[
#include <fmt/format-inl.h>
namespace fmt::detail {
template dragonbox::decimal_fp<float> dragonbox::to_decimal(float) noexcept;
template dragonbox::decimal_fp<double> dragonbox::to_decimal(double) noexcept;
template std::locale locale_ref::get() const;
template thousands_sep_result<char> thousands_sep_impl(locale_ref);
template char decimal_point_impl(locale_ref);
}
]])
add_library(graft_fmt STATIC "${fmt_source}")
add_library(spdlog::spdlog ALIAS graft_fmt)
target_include_directories(graft_fmt SYSTEM PUBLIC "${spdlog_INCLUDE_DIR}")
target_compile_definitions(graft_fmt INTERFACE SPDLOG_FMT_EXTERNAL)
target_compile_options(graft_fmt PRIVATE -w -fPIC -fvisibility=hidden)
set(spdlog_FOUND TRUE)
