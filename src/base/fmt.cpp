// fmt's implementation, compiled once. Header-only, it would add seconds to every unit; and as Debian's shared library,
// it would be one more thing that libmoeblas needs at run time.
#include <fmt/format-inl.h>

// format.h declares these as defined elsewhere.
template auto fmt::detail::thousands_sep_impl(fmt::detail::locale_ref) -> fmt::detail::thousands_sep_result<char>;
template auto fmt::detail::decimal_point_impl(fmt::detail::locale_ref) -> char;
