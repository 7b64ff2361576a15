// The whole C++ interface.
#pragma once

#include "narrowbit/attention.hpp"
#include "narrowbit/context.hpp"
#include "narrowbit/decoding.hpp"
#include "narrowbit/four_bit.hpp"
#include "narrowbit/fused.hpp"
#include "narrowbit/grouped_matmul.hpp"
#include "narrowbit/head_quantization.hpp"
#include "narrowbit/matmul.hpp"
#include "narrowbit/quantize.hpp"
#include "narrowbit/quantized_matrix.hpp"
#include "narrowbit/runtime.hpp"
#include "narrowbit/statistics.hpp"
#include "narrowbit/tensor.hpp"
