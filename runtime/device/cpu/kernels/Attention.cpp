// Attention in blocks of queries. The scores of a block stay in cache and are never stored;
// backward computes them again. Keys that no query of a block may see are skipped.

#include "runtime/device/cpu/kernels/Kernels.h"
#include "runtime/device/cpu/kernels/Vector.h"
#include "runtime/support/Hash.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstring>
#include <limits>

namespace fsdpc::cpu {
namespace {

constexpr int64_t kBlockQueries = 48;
constexpr int64_t kLineFloats = 16;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

FSDPC_VECTORISED void hideUnless(float *scores, const uint8_t *visible, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i)
    scores[i] = visible[i] != 0 ? scores[i] : -kInfinity;
}

FSDPC_VECTORISED void addBias(float *scores, const float *bias, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i)
    scores[i] += bias[i];
}

/// Turns scores into probabilities, and returns the logarithm of the sum of their exponentials.
/// A row that sees nothing becomes zeros, as in PyTorch, and its +inf makes it zeros in backward too.
FSDPC_VECTORISED float softmax(float *scores, int64_t count) {
  float largest = std::numeric_limits<float>::lowest();
#pragma omp simd reduction(max : largest)
  for (int64_t i = 0; i < count; ++i)
    largest = scores[i] > largest ? scores[i] : largest;
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) {
    scores[i] = vectorExp(scores[i] - largest);
    sum += scores[i];
  }
  if (sum == 0)
    return kInfinity;
  const float inverse = 1 / sum;
#pragma omp simd
  for (int64_t i = 0; i < count; ++i)
    scores[i] *= inverse;
  return largest + std::log(sum);
}

FSDPC_VECTORISED void applyDropout(float *values, int64_t count, DropoutMask mask, float scale) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i)
    values[i] *= mask.keeps(static_cast<uint32_t>(i)) ? scale : 0;
}

FSDPC_VECTORISED float dot(const float *a, const float *b, int64_t count) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i)
    sum += a[i] * b[i];
  return sum;
}

/// Turns scores into probabilities, and the probabilities' gradients into the scores'.
FSDPC_VECTORISED void softmaxBackward(float *scores, float *gradients, int64_t count, float logSumExp,
                                      float meanGradient) {
  // Next to a huge score, as in a row that a mask of float's minimum covers, the logarithm was rounded away.
  constexpr float kLargestExact = 1024;
  if (std::abs(logSumExp) > kLargestExact) {
    softmax(scores, count);
    for (int64_t i = 0; i < count; ++i)
      gradients[i] = scores[i] * (gradients[i] - meanGradient);
    return;
  }
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    scores[i] = vectorExp(scores[i] - logSumExp);
    gradients[i] = scores[i] * (gradients[i] - meanGradient);
  }
}

/// A tensor of [batch, heads, tokens, width], one head at a time.
class Heads {
public:
  explicit Heads(const at::Tensor &tensor) : tensor_(hasRows(tensor) ? tensor : tensor.contiguous()) {}

  static bool hasRows(const at::Tensor &tensor) {
    return (tensor.size(3) == 1 || tensor.stride(3) == 1) &&
           (tensor.size(2) == 1 || tensor.stride(2) >= tensor.size(3));
  }
  int64_t size(int64_t dim) const { return tensor_.size(dim); }
  Matrix at(int64_t sample, int64_t head) const {
    float *data = tensor_.data_ptr<float>() + (sample * tensor_.stride(0)) + (head * tensor_.stride(1));
    return {data, size(2), size(3), size(2) == 1 ? size(3) : tensor_.stride(2)};
  }

private:
  at::Tensor tensor_;
};

Heads writable(const at::Tensor &result) {
  TORCH_CHECK(result.numel() == 0 || Heads::hasRows(result), "attention needs results with contiguous rows");
  return Heads(result);
}

/// Hands out a thread's scratch memory. Rows start on cache lines, an odd number of them apart, so that
/// a column spreads over all sets of the cache.
class Scratch {
public:
  explicit Scratch(float *start) : next_(start) {}

  static int64_t leadingFor(int64_t columns) { return (((columns + kLineFloats - 1) / kLineFloats) | 1) * kLineFloats; }
  Matrix take(int64_t rows, int64_t columns) {
    return {std::exchange(next_, next_ + (rows * leadingFor(columns))), rows, columns, leadingFor(columns)};
  }

  Matrix copyOf(Matrix source) { return copy(source, take(source.rows, source.columns)); }

  Matrix transposeOf(Matrix source) {
    const Matrix target = take(source.columns, source.rows);
    for (int64_t first = 0; first < source.rows; first += kLineFloats)
      for (int64_t column = 0; column < source.columns; ++column)
        for (int64_t row = first; row < std::min(first + kLineFloats, source.rows); ++row)
          target.row(column)[row] = source.row(row)[column];
    return target;
  }

  Matrix zerosLike(Matrix other) {
    const Matrix zeros = take(other.rows, other.columns);
    std::fill_n(zeros.data, zeros.rows * zeros.leading, 0);
    return zeros;
  }

  static Matrix copy(Matrix source, Matrix target) {
    for (int64_t row = 0; row < source.rows; ++row)
      std::copy_n(source.row(row), source.columns, target.row(row));
    return target;
  }

private:
  float *next_;
};

/// Some consecutive queries of one head.
struct Block {
  int64_t sample = 0;
  int64_t head = 0;
  int64_t first = 0;
  int64_t queries = 0;
  /// No query of the block sees a key from here on. At least 1.
  int64_t keys = 0;

  Matrix ofQueries(const Heads &tensor) const { return tensor.at(sample, head).rowRange(first, queries); }
  Matrix keyRows(Matrix all) const { return all.rowRange(0, keys); }
  Matrix keyColumns(Matrix all) const { return {all.data, all.rows, keys, all.leading}; }
};

/// What forward and backward share.
class Problem {
public:
  /// `tensors` is (query, key, value), and `options` is (mask, dropout, causal, scale).
  Problem(Gemm gemm, std::span<const c10::IValue> tensors, std::span<const c10::IValue> options, uint64_t seed)
      : query(tensors[0].toTensor()), key(tensors[1].toTensor()), value(tensors[2].toTensor()),
        scale(static_cast<float>(options[3].toDouble())), gemm_(gemm), dropout_(options[1].toDouble()),
        isCausal_(options[2].toBool()), seed_(seed) {
    if (!options[0].isNone())
      mask_ = options[0].toTensor().stride(3) == 1 ? options[0].toTensor() : options[0].toTensor().contiguous();
  }

  bool isEmpty() const {
    return query.size(0) * query.size(1) * query.size(2) * query.size(3) * key.size(2) * value.size(3) == 0;
  }

  /// Calls `visit(sample, head of keys, scratch)` in parallel. The scratch has room for five matrices
  /// like keys or values, either way round, and for two of a block's scores.
  template <typename Visit> void forEachKeyHead(Visit visit) const {
    const int64_t tokens = Scratch::leadingFor(key.size(2));
    const int64_t threadElements =
        tokens * ((5 * Scratch::leadingFor(std::max(key.size(3), value.size(3)))) + (2 * kBlockQueries));
    const at::Tensor scratch = at::empty({at::get_num_threads(), threadElements}, at::kFloat);
    at::parallel_for(0, key.size(0) * key.size(1), 1, [&](int64_t begin, int64_t end) {
      for (int64_t number = begin; number < end; ++number)
        visit(number / key.size(1), number % key.size(1),
              Scratch(scratch.data_ptr<float>() + (at::get_thread_num() * threadElements)));
    });
  }

  /// Calls `visit(block, masked scores)` for each block of the queries that share these keys.
  template <typename Visit> void forEachBlock(int64_t sample, int64_t keyHead, Scratch &scratch, Visit visit) const {
    const int64_t groupSize = query.size(1) / key.size(1);
    const Matrix transposedKeys = scratch.transposeOf(key.at(sample, keyHead));
    const Matrix blockScratch = scratch.take(kBlockQueries, key.size(2));
    for (int64_t head = keyHead * groupSize; head < (keyHead + 1) * groupSize; ++head) {
      for (int64_t first = 0; first < query.size(2); first += kBlockQueries) {
        const Block block = blockAt(sample, head, first);
        const Matrix scores = block.keyColumns(blockScratch.rowRange(0, block.queries));
        multiply(scale, block.ofQueries(query), block.keyColumns(transposedKeys), 0, scores);
        hide(block, scores);
        visit(block, scores);
      }
    }
  }

  void multiply(float alpha, Matrix a, Matrix b, float beta, Matrix c) const { smallGemm(gemm_, alpha, a, b, beta, c); }

  /// The place of a query in a row-major [batch, heads, tokens].
  int64_t indexOf(const Block &block, int64_t row) const {
    return (((block.sample * query.size(1)) + block.head) * query.size(2)) + block.first + row;
  }

  void drop(const Block &block, int64_t row, float *values) const {
    if (dropout_ > 0)
      applyDropout(values, block.keys, DropoutMask(mix({seed_, static_cast<uint64_t>(indexOf(block, row))}), dropout_),
                   DropoutMask::scaleFor(dropout_));
  }

  Heads query;
  Heads key;
  Heads value;
  float scale;

private:
  template <typename Element> const Element *maskRow(const Block &block, int64_t row) const {
    return static_cast<const Element *>(mask_.const_data_ptr()) + (block.sample * mask_.stride(0)) +
           (block.head * mask_.stride(1)) + ((block.first + row) * mask_.stride(2));
  }

  bool hasBooleanMask() const { return mask_.defined() && mask_.scalar_type() == at::kBool; }

  Block blockAt(int64_t sample, int64_t head, int64_t first) const {
    Block block{sample, head, first, std::min(kBlockQueries, query.size(2) - first), key.size(2)};
    if (isCausal_)
      block.keys = std::min(block.keys, first + block.queries);
    if (hasBooleanMask()) {
      int64_t seen = 1;
      // From the last row, which in a causal mask spares the others their search.
      for (int64_t row = block.queries - 1; row >= 0; --row) {
        const auto *visible = maskRow<uint8_t>(block, row);
        if (const void *last = ::memrchr(visible + seen, 1, block.keys - seen))
          seen = static_cast<const uint8_t *>(last) - visible + 1;
      }
      block.keys = std::min(block.keys, (seen + kLineFloats - 1) / kLineFloats * kLineFloats);
    }
    return block;
  }

  void hide(const Block &block, Matrix scores) const {
    for (int64_t row = 0; row < block.queries; ++row) {
      if (hasBooleanMask())
        hideUnless(scores.row(row), maskRow<uint8_t>(block, row), block.keys);
      else if (mask_.defined())
        addBias(scores.row(row), maskRow<float>(block, row), block.keys);
      if (isCausal_)
        std::fill(scores.row(row) + std::min(block.keys, block.first + row + 1), scores.row(row) + block.keys,
                  -kInfinity);
    }
  }

  Gemm gemm_;
  at::Tensor mask_;
  double dropout_;
  bool isCausal_;
  uint64_t seed_;
};

} // namespace

bool attention(Gemm gemm, const KernelCall &call) {
  if (call.arguments.size() != 7 || call.results.size() != 3 || !call.results[1].is_contiguous())
    return false;
  const Problem problem(gemm, call.arguments, call.arguments.subspan(3), call.seed);
  *call.results[2].data_ptr<int64_t>() = static_cast<int64_t>(call.seed);
  if (problem.isEmpty()) {
    call.results[0].zero_();
    return true;
  }
  const Heads out = writable(call.results[0]);
  auto *logSumExp = call.results[1].data_ptr<float>();
  problem.forEachKeyHead([&](int64_t sample, int64_t keyHead, Scratch scratch) {
    const Matrix values = scratch.copyOf(problem.value.at(sample, keyHead));
    problem.forEachBlock(sample, keyHead, scratch, [&](const Block &block, Matrix scores) {
      for (int64_t row = 0; row < block.queries; ++row) {
        logSumExp[problem.indexOf(block, row)] = softmax(scores.row(row), block.keys);
        problem.drop(block, row, scores.row(row));
      }
      problem.multiply(1, scores, block.keyRows(values), 0, block.ofQueries(out));
    });
  });
  return true;
}

bool attentionBackward(Gemm gemm, const KernelCall &call) {
  if (call.arguments.size() != 11 || call.results.size() != 3)
    return false;
  const auto seed = static_cast<uint64_t>(*call.arguments[6].toTensor().const_data_ptr<int64_t>());
  const Problem problem(gemm, call.arguments.subspan(1), call.arguments.subspan(7), seed);
  if (problem.isEmpty()) {
    for (const at::Tensor &result : call.results)
      result.zero_();
    return true;
  }
  const Heads outGradient(call.arguments[0].toTensor());
  const Heads out(call.arguments[4].toTensor());
  const auto *logSumExp = call.arguments[5].toTensor().const_data_ptr<float>();
  const Heads queryGradient = writable(call.results[0]);
  const Heads keyGradient = writable(call.results[1]);
  const Heads valueGradient = writable(call.results[2]);

  problem.forEachKeyHead([&](int64_t sample, int64_t keyHead, Scratch scratch) {
    const Matrix keys = scratch.copyOf(problem.key.at(sample, keyHead));
    const Matrix transposedValues = scratch.transposeOf(problem.value.at(sample, keyHead));
    const Matrix ofKeys = scratch.zerosLike(keys);
    const Matrix ofValues = scratch.zerosLike(problem.value.at(sample, keyHead));
    const Matrix blockScratch = scratch.take(kBlockQueries, keys.rows);
    problem.forEachBlock(sample, keyHead, scratch, [&](const Block &block, Matrix scores) {
      const Matrix incoming = block.ofQueries(outGradient);
      const Matrix outputs = block.ofQueries(out);
      const Matrix gradients = block.keyColumns(blockScratch.rowRange(0, block.queries));
      problem.multiply(1, incoming, block.keyColumns(transposedValues), 0, gradients);
      for (int64_t row = 0; row < block.queries; ++row) {
        problem.drop(block, row, gradients.row(row));
        // The mean of a row's gradients under its probabilities equals this much shorter sum.
        const float meanGradient = dot(incoming.row(row), outputs.row(row), outputs.columns);
        softmaxBackward(scores.row(row), gradients.row(row), block.keys, logSumExp[problem.indexOf(block, row)],
                        meanGradient);
        problem.drop(block, row, scores.row(row));
      }
      problem.multiply(1, scores.transposed(), incoming, 1, block.keyRows(ofValues));
      problem.multiply(problem.scale, gradients, block.keyRows(keys), 0, block.ofQueries(queryGradient));
      problem.multiply(problem.scale, gradients.transposed(), block.ofQueries(problem.query), 1, block.keyRows(ofKeys));
    });
    Scratch::copy(ofKeys, keyGradient.at(sample, keyHead));
    Scratch::copy(ofValues, valueGradient.at(sample, keyHead));
  });
  return true;
}

} // namespace fsdpc::cpu
