// Turns runs of a matmul's operands into the words that the product kernels take.
#pragma once

#include <cstdint>

#include "cpu/kernels/table.hpp"
#include "cpu/strided.hpp"
#include "narrowbit/quantized_matrix.hpp"
#include "problems/matmul.hpp"

namespace narrowbit::cpu {

// int8 by int8 is summed exactly; everything else in fp32.
inline bool has_integer_sums(const Matmul& problem) { return problem.a.dtype == DType::Int8; }

inline std::int64_t codes_per_word(const Matmul& problem, const Kernels& kernels) {
  return has_integer_sums(problem) ? kernels.codes_per_word : 1;
}

// One thread's access to one operand, in runs of up to `capacity` codes.
class OperandReader {
 public:
  static OperandReader activations(const Matmul& problem, const Kernels& kernels,
                                   std::int64_t capacity) {
    return {problem, kernels, problem.a, problem.a_scales, kernels.pack_activations, capacity};
  }

  static OperandReader weights(const Matmul& problem, const Kernels& kernels,
                               std::int64_t capacity) {
    return {problem, kernels, problem.weight, problem.weight_scales, kernels.pack_weights,
            capacity};
  }

  // `column` is a multiple of kBlockSize. Scales that vary along K are multiplied in here, so the
  // product needs no care for them.
  void read_words(std::int64_t row, std::int64_t column, std::int64_t count, Word* buffer) {
    if (matrix_.dtype == DType::UInt8) {
      kernels_.decode_4bit(problem_.four_bit, row * problem_.k + column, count,
                           reinterpret_cast<float*>(buffer));
      return;
    }
    const auto* run = runs_.read<std::uint8_t>(matrix_.offset(row, column), count);
    if (pack_ != nullptr) {
      pack_(run, count, buffer);
      return;
    }
    const std::int64_t length = scales_.block_stride != 0 ? kBlockSize : count;
    for_each_run(count, length, [&](std::int64_t first, std::int64_t size) {
      kernels_.decode(run + first * element_bytes(matrix_.dtype), matrix_.dtype, size, 0,
                      scales_.at(row, (column + first) >> kBlockShift),
                      reinterpret_cast<float*>(buffer + first));
    });
  }

  // For activations: what Kernels::weight_offset adds to every sum over this run.
  std::uint32_t excess(std::int64_t row, std::int64_t column, std::int64_t count) {
    if (pack_ == nullptr || kernels_.weight_offset == 0) return 0;
    const auto* codes = runs_.read<std::uint8_t>(matrix_.offset(row, column), count);
    return kernels_.sum_int8(codes, count) * static_cast<std::uint32_t>(kernels_.weight_offset);
  }

 private:
  using Pack = decltype(Kernels::pack_weights);

  OperandReader(const Matmul& problem, const Kernels& kernels, const Matrix& matrix,
                const ScaleGrid& scales, Pack pack, std::int64_t capacity)
      : problem_(problem),
        kernels_(kernels),
        matrix_(matrix),
        scales_(problem.scales_vary_along_k() ? scales : ScaleGrid{}),
        pack_(has_integer_sums(problem) ? pack : nullptr),
        runs_(matrix, capacity) {}

  const Matmul& problem_;
  const Kernels& kernels_;
  Matrix matrix_;
  ScaleGrid scales_;
  Pack pack_;  // null where words are floats
  Runs runs_;
};

}  // namespace narrowbit::cpu
