// The many-row kernel: an outer product whose sums stay in registers.
//
// Vector lanes run over activation rows and weights are broadcast. So only the activations are
// transposed, once a call, and a weight tile is just its rows widened.
#pragma once

#include <cstdint>

#include "cpu/kernels/table.hpp"
#include "cpu/simd/vector.hpp"

namespace narrowbit::cpu {

inline constexpr int kPanelVectors = 2;

template <class V>
struct FloatSums {
  using Lane = float;
  using Vector = Floats<V>;
  NARROWBIT_INLINE static Vector add_product(Vector sums, Vector weights, Vector a) {
    return V::multiply_add(weights, a, sums);
  }
};

template <class V>
struct IntegerSums {
  using Lane = Word;
  using Vector = Bits<V>;
  NARROWBIT_INLINE static Vector add_product(Vector sums, Vector weights, Vector a) {
    return V::add_dot(sums, weights, a);
  }
};

template <class V, class Sums, int Vectors>
void multiply_tile_vectors(const TileProduct& product) {
  using Vector = typename Sums::Vector;
  constexpr std::int64_t kPanelRows = kPanelVectors * V::kLanes;
  constexpr int kSums = V::kTileColumns * Vectors;
  Word* const stored = product.sums;
  const auto place = [=](int i) {
    return stored + i / Vectors * kPanelRows + i % Vectors * V::kLanes;
  };

  Vector sums[kSums];
#pragma GCC unroll 32
  for (int i = 0; i < kSums; ++i) sums[i] = product.starts ? Vector{} : load<Vector>(place(i));

  const Word* panel = product.panel;
  const Word* const end = product.weights + product.steps;
#pragma GCC unroll 2
  for (const Word* weights = product.weights; weights != end; ++weights, panel += kPanelRows) {
    Vector a[Vectors];
#pragma GCC unroll 2
    for (int v = 0; v < Vectors; ++v) a[v] = load<Vector>(panel + v * V::kLanes);
#pragma GCC unroll 16
    for (int column = 0; column < V::kTileColumns; ++column) {
      const auto weight = splat<Vector>(load<typename Sums::Lane>(weights + column * kTileDepth));
#pragma GCC unroll 2
      for (int v = 0; v < Vectors; ++v) {
        sums[column * Vectors + v] = Sums::add_product(sums[column * Vectors + v], weight, a[v]);
      }
    }
  }

#pragma GCC unroll 32
  for (int i = 0; i < kSums; ++i) store(place(i), sums[i]);
}

template <class V, class Sums>
void multiply_tile(const TileProduct& product) {
  if (product.rows <= V::kLanes) {
    multiply_tile_vectors<V, Sums, 1>(product);
  } else {
    multiply_tile_vectors<V, Sums, kPanelVectors>(product);
  }
}

}  // namespace narrowbit::cpu
