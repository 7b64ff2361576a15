// Blocking for the caches: a weight tile sits in L1, a block of panels and its sums in L2, and a
// slab of panels, which all threads share, in L3.
#include <algorithm>
#include <cstdint>
#include <numeric>

#include "cpu/matmul/epilogue.hpp"
#include "cpu/matmul/methods.hpp"
#include "cpu/matmul/operands.hpp"
#include "cpu/matmul/panels.hpp"
#include "cpu/parallel.hpp"
#include "cpu/scratch.hpp"

namespace narrowbit::cpu {
namespace {

// Rows that share one decoding of the weight. One pass over them reads 192 KiB and adds to 96 KiB
// of sums, which an L2 of 512 KiB holds.
constexpr std::int64_t kBlockRows = 128;
// A slab is the fewest blocks whose packed activations reach this size (8 MiB), so scratch memory
// does not grow with the number of rows.
constexpr std::int64_t kSlabWords = std::int64_t{2} << 20;
// Multiplications that are worth another thread: about 5 us.
constexpr std::int64_t kGrainProducts = 262144;

// One thread's buffers.
class BlockMultiplier {
 public:
  BlockMultiplier(const Matmul& problem, const Kernels& kernels, const Panels& panels)
      : problem_(problem),
        kernels_(kernels),
        panels_(panels),
        weights_(OperandReader::weights(problem, kernels, panels.pass_codes())),
        epilogue_(problem, kernels),
        panel_sums_(Epilogue::kMaxColumns * kernels.panel_rows),
        tile_(kernels.tile_columns * kTileDepth),
        sums_(kBlockRows * Epilogue::kMaxColumns),
        row_sums_(panel_sums_) {}

  // Computes the output of panels [begin, end) in up to Epilogue::kMaxColumns columns.
  void multiply(std::int64_t begin, std::int64_t end, std::int64_t column, std::int64_t columns) {
    if (problem_.k == 0) std::fill_n(sums_.data(), (end - begin) * panel_sums_, 0);
    for (std::int64_t pass = 0; pass < panels_.passes(); ++pass) {
      add_pass(pass, begin, end, column, columns);
    }
    epilogue_.select_columns(column, columns);
    for (std::int64_t panel = begin; panel < end; ++panel) {
      kernels_.transpose(sums_.data() + (panel - begin) * panel_sums_, kernels_.panel_rows,
                         round_up(columns, kernels_.lanes), rows_in(panel), row_sums_.data(),
                         Epilogue::kMaxColumns);
      for (std::int64_t i = 0; i < rows_in(panel); ++i) {
        const std::int64_t row = panel * kernels_.panel_rows + i;
        epilogue_.finish_row(panels_.first_row() + row,
                             row_sums_.data() + i * Epilogue::kMaxColumns, panels_.excess(row));
      }
    }
  }

 private:
  [[nodiscard]] std::int64_t rows_in(std::int64_t panel) const {
    return smaller<std::int64_t>(kernels_.panel_rows, panels_.rows() - panel * kernels_.panel_rows);
  }

  void add_pass(std::int64_t pass, std::int64_t begin, std::int64_t end, std::int64_t column,
                std::int64_t columns) {
    const auto multiply_tile =
        has_integer_sums(problem_) ? kernels_.tile_int8 : kernels_.tile_float;
    const std::int64_t tile_columns = kernels_.tile_columns;
    const std::int64_t depth = pass * panels_.pass_codes();
    const std::int64_t codes = smaller(panels_.pass_codes(), problem_.k - depth);
    const std::int64_t steps = ceil_div(codes, codes_per_word(problem_, kernels_));
    for (std::int64_t left = 0; left < columns; left += tile_columns) {
      for (std::int64_t i = 0; i < tile_columns; ++i) {
        // A tile that overhangs the weight repeats its last row.
        weights_.read_words(smaller(column + left + i, problem_.n - 1), depth, codes,
                            tile_.data() + i * kTileDepth);
      }
      const bool is_last = left + tile_columns >= columns;
      const std::int64_t next_row = is_last ? column : column + left + tile_columns;
      const std::int64_t next_depth = is_last ? depth + codes : depth;
      for (std::int64_t panel = begin; panel < end; ++panel) {
        // A few rows for each panel, as a whole tile at once would fill the miss queue and stall.
        for (std::int64_t i = panel - begin; i < tile_columns; i += end - begin) {
          prefetch_weights(next_row + i, next_depth);
        }
        multiply_tile({
            .panel = panels_.words(pass, panel),
            .weights = tile_.data(),
            .sums = sums_.data() + (panel - begin) * panel_sums_ + left * kernels_.panel_rows,
            .steps = steps,
            .rows = rows_in(panel),
            .starts = pass == 0,
        });
      }
    }
  }

  void prefetch_weights(std::int64_t row, std::int64_t depth) const {
    if (row >= problem_.n || problem_.weight.column_stride != 1) return;
    const auto* codes =
        static_cast<const std::uint8_t*>(problem_.weight.data) + problem_.weight.offset(row, 0);
    const int shift = problem_.is_four_bit() ? 1 : 0;
    const std::int64_t end = smaller(depth + panels_.pass_codes(), problem_.k);
    for (std::int64_t at = depth; at < end; at += kChunk << shift) {
      __builtin_prefetch(codes + (at >> shift), 0, 2);
    }
    __builtin_prefetch(codes + ((end - 1) >> shift), 0, 2);  // rows need not start on a cache line
  }

  const Matmul& problem_;
  const Kernels& kernels_;
  const Panels& panels_;
  OperandReader weights_;
  Epilogue epilogue_;
  std::int64_t panel_sums_;
  Scratch<Word> tile_;      // [column][word]
  Scratch<Word> sums_;      // [panel][column][row of the panel]
  Scratch<Word> row_sums_;  // one panel's, as [row][column]
};

void multiply_slab(const Matmul& problem, const Kernels& kernels, const Panels& panels) {
  const std::int64_t blocks = ceil_div(panels.rows(), kBlockRows);
  // The work is a list of (block, group of columns); groups are whole tiles and whole vectors.
  const std::int64_t group_columns = std::lcm(kernels.tile_columns, kernels.lanes);
  const std::int64_t groups = ceil_div(problem.n, group_columns);
  const std::int64_t item_products = panels.rows() / blocks * group_columns * (problem.k + 1);
  const std::int64_t grain = ceil_div(kGrainProducts, item_products);
  parallel_for(blocks * groups, grain, [&](std::int64_t begin, std::int64_t end) {
    BlockMultiplier multiplier(problem, kernels, panels);
    for (std::int64_t item = begin; item < end;) {
      const std::int64_t block = item / groups;
      const std::int64_t group = item % groups;
      const std::int64_t taken =
          std::min({end - item, groups - group, Epilogue::kMaxColumns / group_columns});
      const std::int64_t column = group * group_columns;
      multiplier.multiply(block * panels.count() / blocks, (block + 1) * panels.count() / blocks,
                          column, smaller(taken * group_columns, problem.n - column));
      item += taken;
    }
  });
}

}  // namespace

void multiply_tiled(const Matmul& problem, const Kernels& kernels) {
  const std::int64_t row_words =
      round_up(problem.k + 1, kBlockSize) / codes_per_word(problem, kernels);
  const std::int64_t slab_rows = round_up(ceil_div(kSlabWords, row_words), kBlockRows);
  for_each_run(problem.m, slab_rows, [&](std::int64_t first_row, std::int64_t rows) {
    multiply_slab(problem, kernels, Panels(problem, kernels, first_row, rows));
  });
}

}  // namespace narrowbit::cpu
