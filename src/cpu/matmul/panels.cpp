#include "cpu/matmul/panels.hpp"

#include <algorithm>

#include "cpu/matmul/operands.hpp"
#include "cpu/parallel.hpp"

namespace narrowbit::cpu {
namespace {

static_assert(kTileDepth % kBlockSize == 0);

// Passes of nearly equal length, since a short one pays the same overheads for less work.
std::int64_t even_pass_codes(const Matmul& problem, const Kernels& kernels) {
  if (problem.k == 0) return kBlockSize;
  const std::int64_t passes = ceil_div(problem.k, kTileDepth * codes_per_word(problem, kernels));
  return round_up(ceil_div(problem.k, passes), kBlockSize);
}

}  // namespace

Panels::Panels(const Matmul& problem, const Kernels& kernels, std::int64_t first_row,
               std::int64_t rows)
    : first_row_(first_row),
      rows_(rows),
      count_(ceil_div(rows, kernels.panel_rows)),
      pass_codes_(even_pass_codes(problem, kernels)),
      passes_(ceil_div(problem.k, pass_codes_)),
      panel_words_(pass_codes_ / codes_per_word(problem, kernels) * kernels.panel_rows),
      words_(passes_ * count_ * panel_words_),
      excess_(rows) {
  std::fill_n(excess_.data(), rows, 0);
  parallel_for(count_, elementwise_grain(kernels.panel_rows * problem.k),
               [&](std::int64_t begin, std::int64_t end) { pack(problem, kernels, begin, end); });
}

void Panels::pack(const Matmul& problem, const Kernels& kernels, std::int64_t begin,
                  std::int64_t end) {
  const std::int64_t panel_rows = kernels.panel_rows;
  OperandReader reader = OperandReader::activations(problem, kernels, pass_codes_);
  const Scratch<Word> staged(panel_rows * kTileDepth);
  for (std::int64_t panel = begin; panel < end; ++panel) {
    const std::int64_t top = panel * panel_rows;
    const std::int64_t rows = smaller(panel_rows, rows_ - top);
    std::fill(staged.data() + rows * kTileDepth, staged.data() + panel_rows * kTileDepth, 0);
    for_each_run(problem.k, pass_codes_, [&](std::int64_t column, std::int64_t codes) {
      for (std::int64_t i = 0; i < rows; ++i) {
        reader.read_words(first_row_ + top + i, column, codes, staged.data() + i * kTileDepth);
        excess_.data()[top + i] += reader.excess(first_row_ + top + i, column, codes);
      }
      kernels.transpose(staged.data(), kTileDepth, panel_rows,
                        ceil_div(codes, codes_per_word(problem, kernels)),
                        words(column / pass_codes_, panel), panel_rows);
    });
  }
}

}  // namespace narrowbit::cpu
