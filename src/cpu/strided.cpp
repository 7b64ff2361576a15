#include "cpu/strided.hpp"

#include <cstring>

namespace narrowbit::cpu {
namespace {

template <std::int64_t Size>
void copy_elements(const void* source, std::int64_t source_stride, void* out,
                   std::int64_t out_stride, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    std::memcpy(static_cast<std::byte*>(out) + i * out_stride * Size,
                static_cast<const std::byte*>(source) + i * source_stride * Size, Size);
  }
}

}  // namespace

void copy_strided(const void* source, std::int64_t source_stride, void* out,
                  std::int64_t out_stride, std::int64_t count, int element_size) {
  if (source_stride == 1 && out_stride == 1) {
    std::memcpy(out, source, count * element_size);
  } else if (element_size == 1) {
    copy_elements<1>(source, source_stride, out, out_stride, count);
  } else if (element_size == 2) {
    copy_elements<2>(source, source_stride, out, out_stride, count);
  } else {
    copy_elements<4>(source, source_stride, out, out_stride, count);
  }
}

}  // namespace narrowbit::cpu
