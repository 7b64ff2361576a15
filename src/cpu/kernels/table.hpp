// The loops that are compiled once for each instruction set. They work on contiguous memory and on
// one thread; strides, blocking, threads and allocation belong to their callers.
//
// A "buffer" below is scratch memory with room for its count rounded up to kChunk elements, so that
// whole vectors fit. Every other pointer is a tensor's, and is never accessed beyond its count.
#pragma once

#include <cstdint>

#include "formats/coding.hpp"
#include "narrowbit/attention.hpp"
#include "narrowbit/tensor.hpp"
#include "problems/four_bit.hpp"
#include "problems/logit_sums.hpp"
#include "problems/matrix.hpp"
#include "problems/row_quantization.hpp"

namespace narrowbit::cpu {

// A cache line of codes, and a multiple of every kernel's step.
inline constexpr std::int64_t kChunk = 64;

// One vector lane of a product's operands or sums: a float, an int32 or a few packed int8 codes.
// Only memcpy and vector loads and stores touch words, so their type can change along the way.
using Word = std::uint32_t;

// Words between two rows of a decoded weight tile, and so the most steps in one pass over a tile.
// The tile (9 or 18 KiB) then stays in L1 while activations stream past it.
inline constexpr std::int64_t kTileDepth = 384;

// Weight rows that the few-row kernel reads side by side.
inline constexpr std::int64_t kStreamColumns = 4;

// 4-bit kernels work in units of 128 bits of codes. These share a scale, but in NVFP4 each half has
// one.
inline constexpr int kUnitShift = 5;
inline constexpr std::int64_t kUnit = 1 << kUnitShift;
inline constexpr std::int64_t kUnitBytes = kUnit / 2;
static_assert(kUnit == kSmallestBlock && kUnit == 2 * kNvfp4Block);
// The codes in the widest vector.
inline constexpr std::int64_t kFourBitChunk = 2 * kChunk;

// sums[row][column] = a[row] . weights[column]
struct StreamedProduct {
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t k;
  const Word* a;  // zero from k to the end of its chunk
  std::int64_t a_stride;
  const std::uint8_t* weights;
  std::int64_t weight_stride;
  ScaleGrid run_scales;  // if not null, multiplies the weights; floats only
  const FourBitValues* four_bit;
  std::int64_t first_column;  // the first weight row's place in `run_scales` or `four_bit`
  Word* sums;                 // each row is a buffer
  std::int64_t sums_stride;
};

inline constexpr std::int64_t kMaxFourBitRows = 31;

// The few-row kernel for 4-bit weights. K is whole units, and at least kFourBitChunk.
struct FourBitStream {
  // From floats to a row of StreamedProduct::a, which has room for whole kFourBitChunk.
  void (*arrange)(const Word* row, std::int64_t k, bool high_first, Word* buffer);
  void (*stream)(const StreamedProduct& product);
  // If so it needs has_bfloat16_dot(), activations that bf16 holds exactly, and no zero points.
  bool multiplies_bfloat16;
};

// sums[column][row] += sum over steps of panel[step][row] . weights[column][step]
struct TileProduct {
  const Word* panel;    // [steps][panel_rows]
  const Word* weights;  // [tile_columns][kTileDepth]
  Word* sums;           // [tile_columns][panel_rows]
  std::int64_t steps;
  std::int64_t rows;  // those beyond may be left out
  bool starts;        // overwrite the sums instead of adding to them
};

// out[column] = scale_sum(sums[column], a_scale, weight_scales[column], bias[column])
struct RowEpilogue {
  const Word* sums;  // a buffer, like the next two
  const float* weight_scales;
  const float* bias;
  float a_scale;
  bool sums_are_integers;
  std::uint32_t excess;  // subtracted from integer sums first, modulo 2^32
};

// The most tokens of a head that a kernel takes at once, and so the keys in a tile of attention.
inline constexpr std::int64_t kTokenRun = 128;
// Attention takes keys, and the values' channels, in multiples of this.
inline constexpr std::int64_t kKeyStep = 8;

// Floats between two tokens in a buffer of tokens: whole pairs of the widest vectors.
NARROWBIT_INLINE constexpr std::int64_t token_width(int channels) { return round_up(channels, 32); }

// Processors do not foresee short rows that lie far apart. Sizes are in bytes.
NARROWBIT_INLINE void prefetch_later_row(const void* row, std::int64_t stride, std::int64_t size) {
  constexpr std::int64_t kRowsAhead = 16;
  const auto later = reinterpret_cast<std::uintptr_t>(row) + kRowsAhead * stride;
  for (std::int64_t byte = 0; byte < size; byte += kChunk) {
    __builtin_prefetch(reinterpret_cast<const void*>(later + byte), /*rw=*/0, /*locality=*/2);
  }
}

struct TokenRows {
  const void* data;
  DType dtype;
  std::int64_t stride;
  std::int64_t tokens;
  int channels;
};

// Of each channel of a run of tokens. All three are NaN if the channel holds a NaN.
struct ChannelSummary {
  float shares[kMaxHeadSize];  // the sum over kTokenRun, which cannot overflow
  float lows[kMaxHeadSize];
  float highs[kMaxHeadSize];
};

// Queries and the state of their online softmax. Each array's last dimension is the panel's rows.
struct QueryPanel {
  const Word* words;              // [step], from pack_activations
  const std::uint32_t* excess;    // what weight_offset adds to each product
  const float* factors;           // from products to scores in powers of two
  const std::int32_t* last_keys;  // that each row sees; they never fall
  float* peaks;                   // the largest score so far
  float* sums;                    // of 2^(score - peak)
  float* out;                     // [channel]: the result over the keys so far
};

// A tile of keys with their values, each readable up to a multiple of kKeyStep keys.
struct PackedKeys {
  std::int64_t first;  // in the sequence
  std::int64_t count;
  std::int64_t key_words;
  std::int64_t value_channels;  // a multiple of kKeyStep
  const Word* keys;             // [key][key_words], from pack_weights
  const Word* values;           // [channel][kTokenRun codes], from pack_activations
  const float* key_scales;
  const float* value_scales;    // for each key; finite
  const float* channel_scales;  // for each value channel
  const float* bias;            // [key][panel_rows]; may be null
};

// A CompensatedRounding of kChunk outputs. The codes are whole numbers.
struct RoundingStrip {
  std::int64_t inputs;
  const float* weight;
  const float* steps;
  const float* feedback;
  float* errors;
  float* codes;
};

struct Kernels {
  int lanes;
  int panel_rows;
  int tile_columns;
  int codes_per_word;
  // What pack_weights adds to each code, for instructions that need one unsigned operand.
  int weight_offset;

  // buffer = (value - zero_point) * scale, for any float or code dtype.
  void (*decode)(const void* source, DType dtype, std::int64_t count, float zero_point, float scale,
                 float* buffer);
  // Rounds to a float dtype.
  void (*narrow)(const float* buffer, std::int64_t count, DType dtype, void* out);
  void (*round_to_bfloat16)(float* buffer, std::int64_t count);

  // buffer = value * smoothing, which may be null. Returns the largest magnitude's bits.
  std::uint32_t (*smooth)(const void* source, DType dtype, const float* smoothing,
                          std::int64_t count, float* buffer);
  // Extends `low` and `high` to cover the values.
  void (*extend_bounds)(const float* buffer, std::int64_t count, RowRange& range);
  // encode_value on each element.
  void (*encode)(const float* buffer, std::int64_t count, const Coding& coding, DType dtype,
                 bool truncates, std::uint8_t* codes);

  // Writes the codes and scales of up to kLargestBlock values, from the start of a block.
  void (*encode_4bit)(const FourBitQuantization& problem, std::int64_t first, std::int64_t count);
  // FourBitValues::value of each of `count` values.
  void (*decode_4bit)(const FourBitValues& values, std::int64_t first, std::int64_t count,
                      float* out);
  // A ScaleSearch of one group and kChunk outputs.
  void (*search_scales)(const float* strip, const float* importance, std::int64_t inputs,
                        float* scales, float* errors);
  void (*round_compensating)(const RoundingStrip& strip);

  void (*raise_amax)(const void* source, DType dtype, std::int64_t count, float* amax_buffer);
  void (*add_squared_error)(const float* candidate, const float* reference, std::int64_t count,
                            double* sums);
  // LogitSums::add of each pair.
  void (*add_logits)(const float* reference, const float* candidate, std::int64_t count,
                     LogitSums& sums);
  // Modulo 2^32.
  std::uint32_t (*sum_int8)(const std::uint8_t* codes, std::int64_t count);

  // x becomes e^(x - shift), which is at most 1.
  void (*exponentiate)(float* buffer, std::int64_t count, float shift);
  // x becomes x * sigmoid(x * (linear + cubic * x * x)).
  void (*times_sigmoid)(float* buffer, std::int64_t count, float linear, float cubic);
  // For `count` contiguous rows, whose `width` is a multiple of 16.
  void (*dot_rows)(const float* rows, std::int64_t count, std::int64_t width, const float* vector,
                   float* buffer);
  void (*add_weighted_rows)(const float* rows, std::int64_t count, std::int64_t width,
                            const float* weights, float* sums);

  // int8 codes to words; the last word is filled up with codes of 0.
  void (*pack_activations)(const std::uint8_t* codes, std::int64_t count, Word* buffer);
  void (*pack_weights)(const std::uint8_t* codes, std::int64_t count, Word* buffer);
  // `rows` is a multiple of `lanes`. Columns are moved in fours, so both sides need room for that.
  void (*transpose)(const Word* source, std::int64_t source_stride, std::int64_t rows,
                    std::int64_t columns, Word* out, std::int64_t out_stride);

  void (*stream_int8)(const StreamedProduct& product);
  void (*stream_float_by_int8)(const StreamedProduct& product);
  void (*stream_float_by_fp8)(const StreamedProduct& product);
  FourBitStream stream_4bit;
  FourBitStream stream_4bit_as_bfloat16;  // may round the table to bf16, to be faster
  void (*tile_int8)(const TileProduct& product);
  void (*tile_float)(const TileProduct& product);
  void (*finish_row)(const RowEpilogue& epilogue, std::int64_t count, DType dtype, void* out);

  // buffer[token] = (row - mean) * factor, and zeros up to the width, which `mean` must have too.
  // Returns the largest magnitude's bits.
  std::uint32_t (*widen_tokens)(const TokenRows& rows, const float* mean, float factor,
                                float* buffer);
  void (*summarize_channels)(const TokenRows& rows, ChannelSummary& summary);
  // The largest magnitude in each token, times the channels' factors unless they are null. NaN
  // sticks. `tokens` is a multiple of 4.
  void (*measure_tokens)(const float* buffer, std::int64_t tokens, std::int64_t width,
                         const float* factors, float* amax);
  // Multiplies each token by the reciprocal of its scale.
  void (*divide_tokens)(float* buffer, std::int64_t tokens, std::int64_t width,
                        const float* scales);
  // quads[position / 4][channel] = four tokens' codes of value * factor, for kTokenRun positions.
  // fp8 goes to its shuffled_position. A factor of 0 or a missing token gives a code of 0.
  void (*encode_channels)(const float* buffer, std::int64_t tokens, int channels,
                          const float* factors, DType dtype, Word* quads);
  // Attention::bias_at of each element of a mask.
  void (*decode_bias)(const void* source, DType dtype, std::int64_t count, float* buffer);
  // Extends the panel's softmax and its result over the tile.
  void (*attend)(const QueryPanel& panel, const PackedKeys& tile);
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;    // x86-64 builds only
extern const Kernels kAvx512Kernels;  // x86-64 builds only

// Those of active_cpu_isa(). Take them once for a whole operation: packed layouts differ.
const Kernels& active_kernels();

// Whether the processor has AVX512-BF16, which the `avx512` kernels otherwise do without.
bool has_bfloat16_dot();

}  // namespace narrowbit::cpu
