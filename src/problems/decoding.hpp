// The operations of narrowbit/decoding.hpp. There is at least one head, and one query.
#pragma once

#include <cstdint>

#include "narrowbit/decoding.hpp"
#include "problems/fused.hpp"
#include "problems/heads.hpp"
#include "problems/matrix.hpp"

namespace narrowbit {

struct CacheTensor {
  HeadTensor values;
  HeadTensor scales;  // null unless the values are fp8; tokens lie along `token_stride`

  [[nodiscard]] NARROWBIT_INLINE float* scale(std::int64_t batch, std::int64_t head,
                                              std::int64_t token) const {
    return static_cast<float*>(scales.data) + scales.offset(batch, head, token);
  }
};

struct HeadRotation {
  struct Part {
    int heads = 0;
    HeadTensor input;
    CacheTensor out;
    std::int64_t length = 0;
    const std::int64_t* start = nullptr;
    RowOperand norm;
    bool rotates = false;

    // Negative for a token that is dropped. Reads the tensors' memory.
    [[nodiscard]] NARROWBIT_INLINE std::int64_t target(std::int64_t token) const {
      const std::int64_t first = start == nullptr ? 0 : *start;
      return first < length - token ? first + token : -1;
    }
  };

  std::int64_t batch = 0;
  std::int64_t tokens = 0;
  int channels = 0;
  Part parts[3];  // the query, the key and the value
  RowOperand cos;
  RowOperand sin;
  Pairing pairing = Pairing::Halves;
  float epsilon = 0;
};

inline constexpr int kMaxKeySplits = 16;

struct DecodeAttention {
  struct Keys {
    std::int64_t first = 0;
    std::int64_t end = 0;
    bool is_valid = false;
  };

  int heads = 0;
  int key_heads = 0;
  int channels = 0;
  std::int64_t capacity = 0;
  RowOperand query;  // whose tokens are the heads
  CacheTensor keys;
  CacheTensor values;
  const std::int64_t* length = nullptr;
  std::int64_t window = 0;
  Matrix mask;
  float scale = 1;
  TokenOutput out;
  float* workspace = nullptr;  // on a GPU, channels + 2 floats for each head and split

  // These two read the tensors' memory.
  [[nodiscard]] NARROWBIT_INLINE Keys seen() const {
    const std::int64_t end = *length;
    if (end < 0 || end > capacity) return {};
    return {window > 0 ? larger<std::int64_t>(end - window, 0) : 0, end, true};
  }

  [[nodiscard]] NARROWBIT_INLINE bool shows(std::int64_t batch, std::int64_t key) const {
    return mask.data == nullptr ||
           static_cast<const std::uint8_t*>(mask.data)[mask.offset(batch, key)] != 0;
  }
};

}  // namespace narrowbit
