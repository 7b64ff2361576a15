// The unit that attention works on: one key head of one sequence, with the queries that read it.
#pragma once

#include <cstdint>

#include "cpu/kernels/table.hpp"
#include "cpu/strided.hpp"
#include "problems/attention.hpp"

namespace narrowbit::cpu {

struct QueryRow {
  std::int64_t query;   // in the sequence
  std::int64_t member;  // of the group of heads
};

struct HeadSequence {
  std::int64_t batch = 0;
  std::int64_t key_head = 0;
  std::int64_t group = 0;  // query heads
  std::int64_t first_query = 0;
  std::int64_t queries = 0;
  std::int64_t first_key = 0;
  std::int64_t keys = 0;   // without those beyond the last query's diagonal
  std::int64_t shift = 0;  // see diagonal_shift

  // A row is a query in one head. Heads vary fastest, so a few queries can still fill a vector.
  [[nodiscard]] std::int64_t rows() const { return queries * group; }
  [[nodiscard]] QueryRow row_at(std::int64_t index) const { return {index / group, index % group}; }
  [[nodiscard]] QueryRow row_after(QueryRow row) const {
    return row.member + 1 < group ? QueryRow{row.query, row.member + 1}
                                  : QueryRow{row.query + 1, 0};
  }
  [[nodiscard]] std::int64_t head_of(QueryRow row) const { return key_head * group + row.member; }
  // -1 if it sees none.
  [[nodiscard]] std::int64_t last_key_of(std::int64_t query) const {
    return clamped<std::int64_t>(query + shift, -1, keys - 1);
  }
  [[nodiscard]] std::int64_t tiles() const { return ceil_div(keys, kTokenRun); }

  [[nodiscard]] std::int64_t row_offset(const HeadTensor& tensor, QueryRow row) const {
    return tensor.offset(batch, head_of(row), first_query + row.query);
  }
  [[nodiscard]] std::int64_t key_offset(const HeadTensor& tensor, std::int64_t key) const {
    return tensor.offset(batch, key_head, first_key + key);
  }
};

// Reads the mask as biases in powers of two. One object serves one thread.
class MaskRows {
 public:
  MaskRows(const Kernels& kernels, const HeadTensor& mask)
      : kernels_(kernels),
        mask_(mask),
        runs_(mask.data, mask.dtype, mask.channel_stride, kTokenRun) {}

  // Up to kTokenRun keys of the row at `offset`.
  void read(std::int64_t offset, std::int64_t first_key, std::int64_t keys, float* buffer) {
    const void* run = runs_.read(offset + first_key * mask_.channel_stride, keys);
    const std::int64_t size = element_bytes(mask_.dtype);
    if (mask_.channel_stride == 1) prefetch_later_row(run, mask_.token_stride * size, keys * size);
    kernels_.decode_bias(run, mask_.dtype, keys, buffer);
  }

 private:
  const Kernels& kernels_;
  const HeadTensor& mask_;
  Runs runs_;
};

}  // namespace narrowbit::cpu
