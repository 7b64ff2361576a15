// Activations in the order in which the tile kernel reads them.
#pragma once

#include <cstdint>

#include "cpu/kernels/table.hpp"
#include "cpu/scratch.hpp"
#include "problems/matmul.hpp"

namespace narrowbit::cpu {

// K is cut into passes of at most kTileDepth words, and rows into panels of Kernels::panel_rows.
// Memory is [pass][panel][word][row of the panel], with rows of zeros filling the last panel.
class Panels {
 public:
  // Packs `rows` activation rows from `first_row`, in parallel.
  Panels(const Matmul& problem, const Kernels& kernels, std::int64_t first_row, std::int64_t rows);

  [[nodiscard]] std::int64_t first_row() const { return first_row_; }
  [[nodiscard]] std::int64_t rows() const { return rows_; }
  [[nodiscard]] std::int64_t count() const { return count_; }
  [[nodiscard]] std::int64_t passes() const { return passes_; }
  // Of every pass but the last, which may be shorter. A multiple of kBlockSize.
  [[nodiscard]] std::int64_t pass_codes() const { return pass_codes_; }

  [[nodiscard]] Word* words(std::int64_t pass, std::int64_t panel) const {
    return words_.data() + (pass * count_ + panel) * panel_words_;
  }

  // See OperandReader::excess. Rows count from first_row().
  [[nodiscard]] std::uint32_t excess(std::int64_t row) const { return excess_.data()[row]; }

 private:
  void pack(const Matmul& problem, const Kernels& kernels, std::int64_t begin, std::int64_t end);

  std::int64_t first_row_;
  std::int64_t rows_;
  std::int64_t count_;
  std::int64_t pass_codes_;
  std::int64_t passes_;
  std::int64_t panel_words_;
  Scratch<Word> words_;
  Scratch<std::uint32_t> excess_;
};

}  // namespace narrowbit::cpu
