// Norms and activations.
#include <algorithm>
#include <cstddef>

#include "cpu/backend.hpp"
#include "cpu/fused/row.hpp"
#include "cpu/parallel.hpp"

namespace narrowbit::cpu {

void run(const Normalization& problem) {
  const TokenOutput& out = problem.out;
  const std::int64_t row_bytes = std::int64_t{out.columns} * element_bytes(out.rounding);
  parallel_for(out.rows, elementwise_grain(out.columns), [&](std::int64_t begin, std::int64_t end) {
    Row row(out.columns);
    for (std::int64_t number = begin; number < end; ++number) {
      const TokenPlace place{number / problem.tokens, number % problem.tokens};
      const void* source = problem.input.row(place);
      if (problem.sum != nullptr) {
        void* sum = static_cast<std::byte*>(problem.sum) + number * row_bytes;
        row.load(problem.branch, place);
        row.multiply(problem.gate, place);
        row.add(problem.input, place);
        row.store(sum, out.rounding);
        source = sum;
      }
      if (out.data == nullptr) continue;
      row.load(source, out.rounding);
      row.normalize(problem.kind, problem.epsilon);
      row.multiply(problem.weight, place);
      row.add(problem.bias, place);
      row.multiply(problem.scale, place, 1);
      row.add(problem.shift, place);
      row.store(out, number);
    }
  });
}

void run(const Activating& problem) {
  const TokenOutput& out = problem.out;
  const Kernels& kernels = active_kernels();
  const int columns = out.columns - problem.prefix_columns;
  parallel_for(out.rows, elementwise_grain(out.columns), [&](std::int64_t begin, std::int64_t end) {
    Row active(columns);
    Row whole(problem.prefix_columns > 0 ? out.columns : 0);
    for (std::int64_t number = begin; number < end; ++number) {
      const TokenPlace place{number / problem.tokens, number % problem.tokens};
      active.load(problem.input, place);
      kernels.times_sigmoid(active.data(), columns, problem.linear, problem.cubic);
      active.multiply(problem.times, place);
      if (problem.prefix_columns == 0) {
        active.store(out, number);
        continue;
      }
      kernels.decode(problem.prefix.row(place), out.rounding, problem.prefix_columns, 0, 1,
                     whole.data());
      std::copy_n(active.data(), columns, whole.data() + problem.prefix_columns);
      whole.store(out, number);
    }
  });
}

}  // namespace narrowbit::cpu
