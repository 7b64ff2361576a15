// Device buffers of random data, and timing by graph replay.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <random>
#include <stdexcept>
#include <vector>

#include "cuda/device.hpp"
#include "formats/codes.hpp"
#include "formats/floats.hpp"

namespace narrowbit::benchmarks {

using cuda::check;

inline constexpr std::size_t kMiB = 1 << 20;
// Llama-3.1-8B's four fused layers, its K projection, and two layers of a small model.
inline constexpr std::int64_t kShapes[][2] = {{6144, 4096},  {4096, 4096}, {28672, 4096},
                                              {4096, 14336}, {1024, 4096}, {3072, 768},
                                              {768, 3072}};

class Buffer {
 public:
  explicit Buffer(std::size_t bytes) : bytes_(bytes) {
    void* data = nullptr;
    check(cudaMalloc(&data, bytes), "allocating");
    data_.reset(static_cast<char*>(data));
  }

  // Gaussian values, as power draw and so speed depend on the data. Codes span their format.
  static Buffer random(std::size_t bytes, DType dtype) {
    const int size = element_bytes(dtype);
    const std::int64_t count = 1000003;  // a prime period lines up with no tile
    std::vector<std::uint8_t> pattern(count * size);
    std::mt19937 generator(1);
    std::normal_distribution<float> normal;
    for (std::int64_t i = 0; i < count; ++i) {
      const float value = normal(generator);
      if (size > 1) {
        store_float(pattern.data(), dtype, i, value);
      } else {
        pattern[i] = dtype == DType::Int8 ? Int8::encode(value * 32) : Fp8::encode(value * 112);
      }
    }
    Buffer buffer(bytes);
    buffer.write(pattern.data(), std::min(pattern.size(), bytes));
    for (std::size_t done = pattern.size(); done < bytes; done *= 2) {
      check(cudaMemcpy(buffer.at(done), buffer.at(0), std::min(done, bytes - done),
                       cudaMemcpyDefault),
            "copying");
    }
    check(cudaDeviceSynchronize(), "filling a buffer");
    return buffer;
  }

  void write(const void* host, std::size_t bytes) const {
    check(cudaMemcpy(at(0), host, bytes, cudaMemcpyDefault), "copying");
    check(cudaDeviceSynchronize(), "copying");
  }

  template <class T = char>
  [[nodiscard]] T* at(std::size_t offset) const {
    return reinterpret_cast<T*>(data_.get() + offset);
  }

  // Slices of `bytes` follow each other, and start over at the buffer's end.
  template <class T = char>
  [[nodiscard]] T* slice(std::size_t index, std::size_t bytes) const {
    if (bytes == 0 || bytes > bytes_)
      throw std::invalid_argument("this size does not fit the sweep's buffers");
    return at<T>(index % (bytes_ / bytes) * bytes);
  }

 private:
  struct Free {
    void operator()(char* data) const { cudaFree(data); }
  };
  std::unique_ptr<char, Free> data_;
  std::size_t bytes_;
};

// The median time of call(i), in microseconds, over replays of a graph of `calls` of them.
inline double time_graph(cudaStream_t stream, int calls, const std::function<void(int)>& call) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "capturing");
  for (int i = 0; i < calls; ++i) call(i);
  check(cudaStreamEndCapture(stream, &graph), "capturing");
  check(cudaGraphInstantiate(&executable, graph, 0), "instantiating");
  std::vector<cudaEvent_t> marks(8);
  for (cudaEvent_t& mark : marks) check(cudaEventCreate(&mark), "creating an event");
  for (cudaEvent_t mark : marks) {
    check(cudaGraphLaunch(executable, stream), "replaying");
    check(cudaEventRecord(mark, stream), "recording");
  }
  check(cudaStreamSynchronize(stream), "running a graph");
  std::vector<float> times(marks.size() - 1);
  for (std::size_t i = 0; i < times.size(); ++i)
    cudaEventElapsedTime(&times[i], marks[i], marks[i + 1]);
  for (cudaEvent_t mark : marks) cudaEventDestroy(mark);
  cudaGraphExecDestroy(executable);
  cudaGraphDestroy(graph);
  std::ranges::sort(times);
  return 1000.0 * times[times.size() / 2] / calls;
}

}  // namespace narrowbit::benchmarks
