// Norms, rotates and stores attention's heads.
#include <cstddef>

#include "cpu/backend.hpp"
#include "cpu/fused/row.hpp"
#include "cpu/parallel.hpp"

namespace narrowbit::cpu {
namespace {

void* address(const HeadTensor& tensor, std::int64_t batch, std::int64_t head, std::int64_t token) {
  return static_cast<std::byte*>(tensor.data) +
         tensor.offset(batch, head, token) * element_bytes(tensor.dtype);
}

// One thread's buffers.
class Rotator {
 public:
  explicit Rotator(const HeadRotation& problem)
      : problem_(problem),
        cos_(problem.channels),
        sin_(problem.channels),
        head_(problem.channels) {}

  void run(TokenPlace place) {
    if (problem_.cos.data != nullptr) {
      cos_.load(problem_.cos, place);
      sin_.load(problem_.sin, place);
    }
    for (const HeadRotation::Part& part : problem_.parts) {
      const std::int64_t target = part.target(place.token);
      for (int head = 0; head < part.heads && target >= 0; ++head) copy(part, place, head, target);
    }
  }

 private:
  void copy(const HeadRotation::Part& part, TokenPlace place, int head, std::int64_t target) {
    head_.load(address(part.input, place.batch, head, place.token), part.input.dtype);
    if (part.norm.data != nullptr) {
      head_.normalize(Norm::Rms, problem_.epsilon);
      head_.multiply(part.norm, {});
    }
    if (part.rotates) rotate();
    void* out = address(part.out.values, place.batch, head, target);
    if (part.out.scales.data == nullptr) {
      head_.store(out, part.input.dtype);
    } else {
      *part.out.scale(place.batch, head, target) =
          head_.store_codes(out, part.input.dtype, DType::Float8E4M3);
    }
  }

  void rotate() {
    const auto turn = [x = head_.data(), cos = cos_.data(), sin = sin_.data()](int a, int b) {
      const float first = x[a] * cos[a] - x[b] * sin[a];
      x[b] = x[b] * cos[b] + x[a] * sin[b];
      x[a] = first;
    };
    const int pairs = problem_.channels / 2;
    if (problem_.pairing == Pairing::Halves) {
      for (int pair = 0; pair < pairs; ++pair) turn(pair, pair + pairs);
    } else {
      for (int pair = 0; pair < pairs; ++pair) turn(2 * pair, 2 * pair + 1);
    }
  }

  const HeadRotation& problem_;
  Row cos_;
  Row sin_;
  Row head_;
};

}  // namespace

void run(const HeadRotation& problem) {
  const std::int64_t grain =
      elementwise_grain(std::int64_t{problem.parts[0].heads} * problem.channels);
  parallel_for(problem.batch * problem.tokens, grain, [&](std::int64_t begin, std::int64_t end) {
    Rotator rotator(problem);
    for (std::int64_t number = begin; number < end; ++number) {
      rotator.run({number / problem.tokens, number % problem.tokens});
    }
  });
}

}  // namespace narrowbit::cpu
