// Attention in blocks of queries. The scores of a block stay in cache and are never stored;
// backward computes them again. Keys that no query of a block may see are skipped. Packed documents are
// taken one at a time, so that their keys and values stay in cache too.

#include "runtime/device/cpu/kernels/Kernels.h"
#include "runtime/device/cpu/kernels/Vector.h"
#include "runtime/device/cpu/kernels/Visibility.h"
#include "runtime/support/Hash.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <limits>

namespace fsdpc::cpu {
namespace {

constexpr int64_t kBlockQueries = 48;
constexpr int64_t kLineFloats = 16;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

int64_t inWholeLines(int64_t floats) { return (floats + kLineFloats - 1) / kLineFloats * kLineFloats; }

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

FSDPC_VECTORISED void applyDropout(float *values, KeyRange keys, DropoutMask mask, float scale) {
  const int64_t count = keys.size();
#pragma omp simd
  for (int64_t i = 0; i < count; ++i)
    values[i] *= mask.keeps(static_cast<uint32_t>(keys.begin + i)) ? scale : 0;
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
  Matrix keysOf(const Span &span, int64_t head) const {
    return at(span.sample, head).rowRange(span.keys.begin, span.keys.size());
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

  /// Zeros fill each row up to a whole cache line.
  Matrix transposeOf(Matrix source) {
    const Matrix target = take(source.columns, source.rows);
    for (int64_t first = 0; first < source.rows; first += kLineFloats)
      for (int64_t column = 0; column < source.columns; ++column)
        for (int64_t row = first; row < std::min(first + kLineFloats, source.rows); ++row)
          target.row(column)[row] = source.row(row)[column];
    for (int64_t row = 0; row < target.rows; ++row)
      std::fill(target.row(row) + target.columns, target.row(row) + inWholeLines(target.columns), 0);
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
  /// No query of the block sees another key. The range is never empty.
  KeyRange keys;
  /// The first key of the block's span, and so of the scratch matrices.
  int64_t spanBegin = 0;

  /// Rows of scores are whole cache lines, whose last columns may belong to no key.
  KeyRange columns() const { return {keys.begin, keys.begin + inWholeLines(keys.size())}; }
  Matrix ofQueries(const Heads &tensor) const { return tensor.at(sample, head).rowRange(first, queries); }
  Matrix keyRows(Matrix ofSpan) const { return ofSpan.rowRange(keys.begin - spanBegin, keys.size()); }
  Matrix keyColumns(Matrix ofSpan) const {
    return {ofSpan.data + (keys.begin - spanBegin), ofSpan.rows, columns().size(), ofSpan.leading};
  }
  /// A matrix for the block's scores, at the start of a scratch buffer that has a column for each key of the span.
  Matrix scoresIn(Matrix scratch) const {
    return {scratch.data, queries, columns().size(), Scratch::leadingFor(keys.size())};
  }
  Matrix withoutFilling(Matrix scores) const { return {scores.data, queries, keys.size(), scores.leading}; }
};

/// What forward and backward share.
class Problem {
public:
  /// `tensors` is (query, key, value).
  Problem(Gemm gemm, std::span<const c10::IValue> tensors, const AttentionOptions &options, uint64_t seed)
      : query(tensors[0].toTensor()), key(tensors[1].toTensor()), value(tensors[2].toTensor()),
        scale(static_cast<float>(options.scale)), gemm_(gemm), visibility_(options, query.size(2), key.size(2)),
        dropout_(options.dropout), seed_(seed) {}

  bool isEmpty() const {
    return query.size(0) * query.size(1) * query.size(2) * query.size(3) * key.size(2) * value.size(3) == 0;
  }

  /// Calls `visit(span, head of keys, scratch)` in parallel. The scratch has room for five matrices
  /// like keys or values, either way round, and for two of a block's scores.
  template <typename Visit> void forEachSpan(Visit visit) const {
    const int64_t tokens = Scratch::leadingFor(key.size(2));
    const int64_t threadElements =
        tokens * ((5 * Scratch::leadingFor(std::max(key.size(3), value.size(3)))) + (2 * kBlockQueries));
    const at::Tensor scratch = at::empty({at::get_num_threads(), threadElements}, at::kFloat);
    const std::vector<Span> spans = visibility_.findSpans(key.size(0));
    at::parallel_for(0, key.size(1) * std::ssize(spans), 1, [&](int64_t begin, int64_t end) {
      for (int64_t number = begin; number < end; ++number)
        visit(spans[number % std::ssize(spans)], number / std::ssize(spans),
              Scratch(scratch.data_ptr<float>() + (at::get_thread_num() * threadElements)));
    });
  }

  /// Calls `visit(block, masked scores)` for each block of the queries that share these keys.
  template <typename Visit> void forEachBlock(const Span &span, int64_t keyHead, Scratch &scratch, Visit visit) const {
    const int64_t groupSize = query.size(1) / key.size(1);
    const Matrix transposedKeys = scratch.transposeOf(key.keysOf(span, keyHead));
    const Matrix blockScratch = scratch.take(kBlockQueries, span.keys.size());
    for (int64_t head = keyHead * groupSize; head < (keyHead + 1) * groupSize; ++head) {
      for (int64_t first = span.firstQuery; first < span.endQuery;) {
        const Block block = blockAt(span, head, first);
        const Matrix scores = block.scoresIn(blockScratch);
        multiply(scale, block.ofQueries(query), block.keyColumns(transposedKeys), 0, scores);
        for (int64_t row = 0; row < block.queries; ++row)
          visibility_.hide(span.sample, head, first + row, block.columns(), scores.row(row));
        first += block.queries;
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
      applyDropout(values, block.columns(),
                   DropoutMask(mix({seed_, static_cast<uint64_t>(indexOf(block, row))}), dropout_),
                   DropoutMask::scaleFor(dropout_));
  }

  Heads query;
  Heads key;
  Heads value;
  float scale;

private:
  Block blockAt(const Span &span, int64_t head, int64_t first) const {
    const int64_t queries = std::min(kBlockQueries, span.endQuery - first);
    KeyRange seen;
    for (int64_t row = 0; row < queries; ++row)
      seen = seen.join(visibility_.rangeOf(span.sample, head, first + row));
    if (seen.isEmpty())
      seen = {span.keys.begin, span.keys.begin + 1};
    seen.begin -= (seen.begin - span.keys.begin) % kLineFloats;
    return {span.sample, head, first, queries, seen, span.keys.begin};
  }

  Gemm gemm_;
  Visibility visibility_;
  double dropout_;
  uint64_t seed_;
};

} // namespace

bool attention(Gemm gemm, const KernelCall &call) {
  if (call.arguments.size() < 7 || call.results.size() != 3 || !call.results[1].is_contiguous())
    return false;
  const Problem problem(gemm, call.arguments, AttentionOptions(call.arguments.subspan(3)), call.seed);
  *call.results[2].data_ptr<int64_t>() = static_cast<int64_t>(call.seed);
  if (problem.isEmpty()) {
    call.results[0].zero_();
    return true;
  }
  const Heads out = writable(call.results[0]);
  auto *logSumExp = call.results[1].data_ptr<float>();
  problem.forEachSpan([&](const Span &span, int64_t keyHead, Scratch scratch) {
    const Matrix values = scratch.copyOf(problem.value.keysOf(span, keyHead));
    problem.forEachBlock(span, keyHead, scratch, [&](const Block &block, Matrix scores) {
      for (int64_t row = 0; row < block.queries; ++row) {
        logSumExp[problem.indexOf(block, row)] = softmax(scores.row(row), scores.columns);
        problem.drop(block, row, scores.row(row));
      }
      problem.multiply(1, block.withoutFilling(scores), block.keyRows(values), 0, block.ofQueries(out));
    });
  });
  return true;
}

bool attentionBackward(Gemm gemm, const KernelCall &call) {
  if (call.arguments.size() < 11 || call.results.size() != 3)
    return false;
  const auto seed = static_cast<uint64_t>(*call.arguments[6].toTensor().const_data_ptr<int64_t>());
  const Problem problem(gemm, call.arguments.subspan(1), AttentionOptions(call.arguments.subspan(7)), seed);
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

  problem.forEachSpan([&](const Span &span, int64_t keyHead, Scratch scratch) {
    const Matrix keys = scratch.copyOf(problem.key.keysOf(span, keyHead));
    const Matrix transposedValues = scratch.transposeOf(problem.value.keysOf(span, keyHead));
    const Matrix ofKeys = scratch.zerosLike(keys);
    const Matrix ofValues = scratch.zerosLike(problem.value.keysOf(span, keyHead));
    const Matrix blockScratch = scratch.take(kBlockQueries, keys.rows);
    problem.forEachBlock(span, keyHead, scratch, [&](const Block &block, Matrix scores) {
      const Matrix incoming = block.ofQueries(outGradient);
      const Matrix outputs = block.ofQueries(out);
      const Matrix gradients = block.scoresIn(blockScratch);
      problem.multiply(1, incoming, block.keyColumns(transposedValues), 0, gradients);
      for (int64_t row = 0; row < block.queries; ++row) {
        problem.drop(block, row, gradients.row(row));
        // The mean of a row's gradients under its probabilities equals this much shorter sum.
        const float meanGradient = dot(incoming.row(row), outputs.row(row), outputs.columns);
        softmaxBackward(scores.row(row), gradients.row(row), scores.columns, logSumExp[problem.indexOf(block, row)],
                        meanGradient);
        problem.drop(block, row, scores.row(row));
      }
      problem.multiply(1, block.withoutFilling(scores).transposed(), incoming, 1, block.keyRows(ofValues));
      problem.multiply(problem.scale, block.withoutFilling(gradients), block.keyRows(keys), 0,
                       block.ofQueries(queryGradient));
      problem.multiply(problem.scale, block.withoutFilling(gradients).transposed(), block.ofQueries(problem.query), 1,
                       block.keyRows(ofKeys));
    });
    Scratch::copy(ofKeys, keyGradient.keysOf(span, keyHead));
    Scratch::copy(ofValues, valueGradient.keysOf(span, keyHead));
  });
  return true;
}

} // namespace fsdpc::cpu
