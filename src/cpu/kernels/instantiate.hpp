// Builds the kernel table of one instruction set.
#pragma once

#include "cpu/kernels/attention.hpp"
#include "cpu/kernels/convert.hpp"
#include "cpu/kernels/four_bit_decode.hpp"
#include "cpu/kernels/four_bit_encode.hpp"
#include "cpu/kernels/four_bit_product.hpp"
#include "cpu/kernels/fused.hpp"
#include "cpu/kernels/logits.hpp"
#include "cpu/kernels/quantize.hpp"
#include "cpu/kernels/reduce.hpp"
#include "cpu/kernels/rounding.hpp"
#include "cpu/kernels/streamed_product.hpp"
#include "cpu/kernels/table.hpp"
#include "cpu/kernels/tile_product.hpp"
#include "cpu/kernels/tokens.hpp"

namespace narrowbit::cpu {

// At compile time, so that no code of a missing instruction set runs when the library loads.
template <class V>
consteval Kernels instantiate_kernels() {
  static_assert(kChunk % (4 * V::kLanes) == 0);
  static_assert(kPanelVectors * V::kLanes <= kMaxFourBitRows + 1);
  return {
      .lanes = V::kLanes,
      .panel_rows = kPanelVectors * V::kLanes,
      .tile_columns = V::kTileColumns,
      .codes_per_word = V::kCodesPerWord,
      .weight_offset = V::kWeightOffset,
      .decode = decode<V>,
      .narrow = narrow<V>,
      .round_to_bfloat16 = round_to_bfloat16<V>,
      .smooth = smooth<V>,
      .extend_bounds = extend_bounds<V>,
      .encode = encode<V>,
      .encode_4bit = encode_4bit<V>,
      .decode_4bit = decode_4bit<V>,
      .search_scales = search_scales<V>,
      .round_compensating = round_compensating<V>,
      .raise_amax = raise_amax<V>,
      .add_squared_error = add_squared_error<V>,
      .add_logits = LogitAdder<V>::add,
      .sum_int8 = sum_int8<V>,
      .exponentiate = exponentiate<V>,
      .times_sigmoid = times_sigmoid<V>,
      .dot_rows = dot_rows<V>,
      .add_weighted_rows = add_weighted_rows<V>,
      .pack_activations = pack_words<V, V::load_activation_words>,
      .pack_weights = pack_words<V, V::load_weight_words>,
      .transpose = transpose<V>,
      .stream_int8 = stream<V, Int8ByInt8<V>>,
      .stream_float_by_int8 = stream<V, FloatByCodes<V, Int8>>,
      .stream_float_by_fp8 = stream<V, FloatByCodes<V, Fp8>>,
      .stream_4bit = four_bit_stream<V, typename V::CodeTable>(),
      .stream_4bit_as_bfloat16 = four_bit_stream<V, typename V::BFloat16CodeTable>(),
      .tile_int8 = multiply_tile<V, IntegerSums<V>>,
      .tile_float = multiply_tile<V, FloatSums<V>>,
      .finish_row = finish_row<V>,
      .widen_tokens = widen_tokens<V>,
      .summarize_channels = summarize_channels<V>,
      .measure_tokens = measure_tokens<V>,
      .divide_tokens = divide_tokens<V>,
      .encode_channels = encode_channels<V>,
      .decode_bias = decode_bias<V>,
      .attend = attend<V>,
  };
}

}  // namespace narrowbit::cpu
