#include <algorithm>
#include <cstdint>

#include "cpu/matmul/epilogue.hpp"
#include "cpu/matmul/methods.hpp"
#include "cpu/matmul/operands.hpp"
#include "cpu/parallel.hpp"
#include "cpu/scratch.hpp"

namespace narrowbit::cpu {
namespace {

// Threads split the columns in multiples of this: a cache line of fp32 output.
constexpr std::int64_t kColumnGroup = 16;
// Enough for long streams, while the sums stay in cache.
constexpr std::int64_t kMaxStreamedColumns = 1024;
// Multiplications that are worth another thread: about 2 us at one core's memory bandwidth.
constexpr std::int64_t kGrainProducts = 32768;

const FourBitStream& four_bit_kernel(const Matmul& problem, const Kernels& kernels) {
  const FourBitStream& rounding = kernels.stream_4bit_as_bfloat16;
  const bool is_bfloat16 = problem.a.dtype == DType::BFloat16;
  const bool table_fits_bfloat16 = problem.four_bit.format != FourBitFormat::Nf4 &&
                                   problem.four_bit.format != FourBitFormat::Fp4;
  const bool may_round =
      rounding.multiplies_bfloat16
          ? is_bfloat16 && problem.four_bit.zero_points == nullptr && has_bfloat16_dot()
          : is_bfloat16 || table_fits_bfloat16;
  return may_round ? rounding : kernels.stream_4bit;
}

auto stream_kernel(const Matmul& problem, const Kernels& kernels) {
  if (problem.is_four_bit()) return four_bit_kernel(problem, kernels).stream;
  if (has_integer_sums(problem)) return kernels.stream_int8;
  return problem.weight.dtype == DType::Int8 ? kernels.stream_float_by_int8
                                             : kernels.stream_float_by_fp8;
}

}  // namespace

void multiply_streamed(const Matmul& problem, const Kernels& kernels) {
  const std::int64_t chunk = problem.is_four_bit() ? kFourBitChunk : kChunk;
  const std::int64_t chunk_words = chunk / codes_per_word(problem, kernels);
  const std::int64_t row_words = ceil_div(problem.k, chunk) * chunk_words;
  const Scratch<Word> a(problem.m * row_words);
  const Scratch<Word> unarranged(problem.is_four_bit() ? problem.k : 0);
  const Scratch<std::uint32_t> excess(problem.m);
  OperandReader reader = OperandReader::activations(problem, kernels, problem.k);
  for (std::int64_t row = 0; row < problem.m; ++row) {
    Word* words = a.data() + row * row_words;
    if (problem.is_four_bit()) {
      reader.read_words(row, 0, problem.k, unarranged.data());
      four_bit_kernel(problem, kernels)
          .arrange(unarranged.data(), problem.k, problem.four_bit.high_first(), words);
    } else {
      std::fill_n(words + row_words - chunk_words, chunk_words, 0);
      reader.read_words(row, 0, problem.k, words);
    }
    excess.data()[row] = reader.excess(row, 0, problem.k);
  }

  const auto stream = stream_kernel(problem, kernels);
  const auto* weights = static_cast<const std::uint8_t*>(problem.weight.data);
  const std::int64_t groups = ceil_div(problem.n, kColumnGroup);
  const std::int64_t grain = ceil_div(kGrainProducts, problem.m * problem.k * kColumnGroup);
  parallel_for(groups, grain, [&](std::int64_t begin, std::int64_t end) {
    Epilogue epilogue(problem, kernels);
    const std::int64_t columns = smaller(end * kColumnGroup, problem.n) - begin * kColumnGroup;
    const std::int64_t sums_stride = round_up(smaller(columns, kMaxStreamedColumns), kChunk);
    const Scratch<Word> sums(problem.m * sums_stride);
    for_each_run(columns, kMaxStreamedColumns, [&](std::int64_t first, std::int64_t count) {
      const std::int64_t column = begin * kColumnGroup + first;
      stream({
          .rows = problem.m,
          .columns = count,
          .k = problem.k,
          .a = a.data(),
          .a_stride = row_words,
          .weights = weights + problem.weight.offset(column, 0),
          .weight_stride = problem.weight.row_stride,
          .run_scales = problem.scales_vary_along_k() ? problem.weight_scales : ScaleGrid{},
          .four_bit = &problem.four_bit,
          .first_column = column,
          .sums = sums.data(),
          .sums_stride = sums_stride,
      });
      for_each_run(count, Epilogue::kMaxColumns, [&](std::int64_t part, std::int64_t size) {
        epilogue.select_columns(column + part, size);
        for (std::int64_t row = 0; row < problem.m; ++row) {
          epilogue.finish_row(row, sums.data() + row * sums_stride + part, excess.data()[row]);
        }
      });
    });
  });
}

}  // namespace narrowbit::cpu
