// Quantizers whose scale belongs to a row.
#include <cstdint>

#include "cpu/backend.hpp"
#include "cpu/kernels/table.hpp"
#include "cpu/parallel.hpp"
#include "cpu/scratch.hpp"
#include "cpu/strided.hpp"

namespace narrowbit::cpu {
namespace {

// A row up to this long is read once, and its floats (128 KiB) wait in L2 for their scale. A longer
// one is read twice, so that scratch memory stays small.
constexpr std::int64_t kLongestKeptRow = 32768;

// One thread's buffers.
class RowQuantizer {
 public:
  RowQuantizer(const RowQuantization& problem, const Kernels& kernels)
      : problem_(problem),
        kernels_(kernels),
        capacity_(smaller(problem.columns, kLongestKeptRow)),
        input_(problem.input.data, problem.input_dtype, problem.input.column_stride, capacity_),
        smoothing_(problem.smoothing.data, DType::Float32, problem.smoothing.column_stride,
                   capacity_),
        codes_(problem.codes.data, problem.code_dtype, problem.codes.column_stride, capacity_),
        values_(capacity_) {}

  void quantize(RowIndex row) {
    const std::int64_t expert = problem_.expert(row);
    if (expert < 0) return;
    const float* smoothing = problem_.smoothing_row(row, expert);
    const Coding coding = problem_.coding(row, find_range(row, smoothing));
    for_each_run(problem_.columns, capacity_, [&](std::int64_t column, std::int64_t count) {
      if (problem_.columns > capacity_) load_values(row, smoothing, column, count);
      const std::int64_t offset =
          problem_.codes.offset(row) + column * problem_.codes.column_stride;
      codes_.write<std::uint8_t>(offset, count, [&](std::uint8_t* codes) {
        kernels_.encode(values_.data(), count, coding, problem_.code_dtype, problem_.truncates,
                        codes);
      });
    });
    problem_.store_scale(row, coding);
  }

 private:
  RowRange find_range(RowIndex row, const float* smoothing) {
    RowRange range;
    std::uint32_t amax_bits = 0;
    for_each_run(problem_.columns, capacity_, [&](std::int64_t column, std::int64_t count) {
      amax_bits = larger(amax_bits, load_values(row, smoothing, column, count));
      if (problem_.source != ScaleSource::Asymmetric) return;
      if (column == 0) range.low = range.high = values_.data()[0];
      kernels_.extend_bounds(values_.data(), count, range);
    });
    range.amax = float_from_bits(amax_bits);
    return range;
  }

  // Returns the bits of the largest magnitude.
  std::uint32_t load_values(RowIndex row, const float* smoothing, std::int64_t column,
                            std::int64_t count) {
    const void* input =
        input_.read(problem_.input.offset(row) + column * problem_.input.column_stride, count);
    const float* factors = nullptr;
    if (smoothing != nullptr) {
      const std::int64_t start = smoothing - problem_.smoothing.data;
      factors = smoothing_.read<float>(start + column * problem_.smoothing.column_stride, count);
    }
    return kernels_.smooth(input, problem_.input_dtype, factors, count, values_.data());
  }

  const RowQuantization& problem_;
  const Kernels& kernels_;
  std::int64_t capacity_;
  Runs input_;
  Runs smoothing_;
  Runs codes_;
  Scratch<float> values_;
};

}  // namespace

void run(const RowQuantization& problem) {
  const Kernels& kernels = active_kernels();
  parallel_for(problem.active_rows(), elementwise_grain(problem.columns),
               [&](std::int64_t begin, std::int64_t end) {
                 RowQuantizer quantizer(problem, kernels);
                 for (std::int64_t row = begin; row < end; ++row) {
                   quantizer.quantize(problem.index(row));
                 }
               });
}

}  // namespace narrowbit::cpu
