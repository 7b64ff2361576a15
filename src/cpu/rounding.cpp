// Hands out strips of kChunk outputs. A strip is copied, so that it is dense and stays in cache.
#include <algorithm>
#include <cstdint>

#include "cpu/backend.hpp"
#include "cpu/kernels/table.hpp"
#include "cpu/parallel.hpp"
#include "cpu/scratch.hpp"

namespace narrowbit::cpu {
namespace {

// Some rows of the strip with this index, in a matrix that has `outputs` columns.
struct Strip {
  std::int64_t outputs;
  std::int64_t index;
  std::int64_t first_row;
  std::int64_t rows;

  [[nodiscard]] std::int64_t width() const { return smaller(kChunk, outputs - index * kChunk); }
  [[nodiscard]] std::int64_t start(std::int64_t row) const {
    return (first_row + row) * outputs + index * kChunk;
  }

  void gather(const float* matrix, const Scratch<float>& buffer) const {
    for (std::int64_t row = 0; row < rows; ++row) {
      float* dense = buffer.data() + row * kChunk;
      // The spare lanes hold ones, which are harmless as weights, steps and errors.
      std::fill(std::copy_n(matrix + start(row), width(), dense), dense + kChunk, 1.0F);
    }
  }

  template <class T>
  void scatter(const Scratch<float>& buffer, T* matrix) const {
    for (std::int64_t row = 0; row < rows; ++row) {
      const float* dense = buffer.data() + row * kChunk;
      std::transform(dense, dense + width(), matrix + start(row),
                     [](float value) { return static_cast<T>(value); });
    }
  }
};

}  // namespace

void run(const ScaleSearch& problem) {
  const Kernels& kernels = active_kernels();
  const std::int64_t strips = ceil_div(problem.outputs, kChunk);
  const std::int64_t size = problem.group_size;
  parallel_for(problem.groups * strips, 1, [&](std::int64_t begin, std::int64_t end) {
    const Scratch<float> weight(size * kChunk);
    const Scratch<float> scales(kChunk);
    const Scratch<float> errors(kChunk);
    for (std::int64_t item = begin; item < end; ++item) {
      const std::int64_t group = item / strips;
      Strip{problem.outputs, item % strips, group * size, size}.gather(problem.weight, weight);
      kernels.search_scales(weight.data(), problem.importance + group * size, size, scales.data(),
                            errors.data());
      const Strip results{problem.outputs, item % strips, group, 1};
      results.scatter(scales, problem.scales);
      results.scatter(errors, problem.errors);
    }
  });
}

void run(const CompensatedRounding& problem) {
  const Kernels& kernels = active_kernels();
  parallel_for(ceil_div(problem.outputs, kChunk), 1, [&](std::int64_t begin, std::int64_t end) {
    const Scratch<float> weight(problem.inputs * kChunk);
    const Scratch<float> steps(problem.inputs * kChunk);
    const Scratch<float> errors(problem.inputs * kChunk);
    const Scratch<float> codes(problem.inputs * kChunk);
    for (std::int64_t index = begin; index < end; ++index) {
      const Strip strip{problem.outputs, index, 0, problem.inputs};
      strip.gather(problem.weight, weight);
      strip.gather(problem.steps, steps);
      strip.gather(problem.errors, errors);
      kernels.round_compensating({problem.inputs, weight.data(), steps.data(), problem.feedback,
                                  errors.data(), codes.data()});
      strip.scatter(errors, problem.errors);
      strip.scatter(codes, problem.codes);
    }
  });
}

}  // namespace narrowbit::cpu
