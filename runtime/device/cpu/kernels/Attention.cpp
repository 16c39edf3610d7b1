// Attention in blocks of queries. The scores of a block stay in cache and are never stored;
// backward computes them again. Keys that no query of a block may see are skipped. Packed documents are
// taken one at a time, so that their keys and values stay in cache too.

#include "runtime/device/cpu/kernels/BlockedGemm.h"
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

/// In scratch memory. Rows, or if `isTransposed` columns, are contiguous words and lie `leading` of them apart.
struct Matrix {
  float *data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t leading = 0;
  bool isTransposed = false;

  Matrix transposed() const { return {data, columns, rows, leading, !isTransposed}; }
  /// For a matrix that is not transposed.
  float *row(int64_t index) const { return data + (index * leading); }
  Matrix rowRange(int64_t first, int64_t count) const { return {row(first), count, columns, leading}; }
  Runs runs() const {
    return {reinterpret_cast<std::byte *>(data), isTransposed ? columns : rows, isTransposed ? rows : columns, leading};
  }
};

void multiply(const TileKernels &kernels, float alpha, Matrix a, Matrix b, float beta, const Runs &out) {
  smallGemm(kernels, {{a.runs(), a.isTransposed}, {b.runs()}, out, out, alpha, beta});
}

/// A tensor of [batch, heads, tokens, width], one head at a time.
class Heads {
public:
  explicit Heads(const at::Tensor &tensor) : tensor_(hasRows(tensor) ? tensor : tensor.contiguous()) {
    TORCH_CHECK(isBFloat16() || tensor.scalar_type() == at::kFloat, "attention cannot take ", tensor.scalar_type());
  }

  static bool hasRows(const at::Tensor &tensor) {
    return (tensor.size(3) == 1 || tensor.stride(3) == 1) &&
           (tensor.size(2) == 1 || tensor.stride(2) >= tensor.size(3));
  }
  int64_t size(int64_t dim) const { return tensor_.size(dim); }
  bool isBFloat16() const { return tensor_.scalar_type() == at::kBFloat16; }
  Runs rows(int64_t sample, int64_t head, int64_t first, int64_t count) const {
    const int64_t offset = (sample * tensor_.stride(0)) + (head * tensor_.stride(1)) + (first * tensor_.stride(2));
    return {static_cast<std::byte *>(tensor_.data_ptr()) + (offset * tensor_.element_size()), count, size(3),
            size(2) == 1 ? size(3) : tensor_.stride(2), isBFloat16()};
  }
  Runs keysOf(const Span &span, int64_t head) const {
    return rows(span.sample, head, span.keys.begin, span.keys.size());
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

  Matrix copyOf(const TileKernels &kernels, const Runs &source) {
    const Matrix target = take(source.count, kernels.wordsOf(source.length));
    kernels.copyAlong(source, target.data, target.leading);
    return target;
  }

  /// Zeros fill each row up to a whole cache line.
  Matrix transposeOf(const TileKernels &kernels, const Runs &source) {
    const Matrix target = take(kernels.wordsOf(source.length), source.count);
    kernels.transpose(source, target.data, target.leading);
    for (int64_t row = 0; row < target.rows; ++row)
      std::fill(target.row(row) + target.columns, target.row(row) + inWholeLines(target.columns), 0);
    return target;
  }

  Matrix zeros(int64_t rows, int64_t columns) {
    const Matrix target = take(rows, columns);
    std::fill_n(target.data, rows * target.leading, 0);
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
  Runs ofQueries(const Heads &tensor) const { return tensor.rows(sample, head, first, queries); }
  Matrix keyRows(Matrix ofSpan) const { return ofSpan.rowRange(keys.begin - spanBegin, keys.size()); }
  Matrix keyColumns(Matrix ofSpan) const {
    return {ofSpan.data + (keys.begin - spanBegin), ofSpan.rows, columns().size(), ofSpan.leading};
  }
  Matrix withoutFilling(Matrix scores) const { return {scores.data, queries, keys.size(), scores.leading}; }
};

/// What forward and backward share.
class Problem {
public:
  /// `tensors` is (query, key, value).
  Problem(std::span<const c10::IValue> tensors, const AttentionOptions &options, uint64_t seed)
      : query(tensors[0].toTensor()), key(tensors[1].toTensor()), value(tensors[2].toTensor()),
        scale(static_cast<float>(options.scale)), dots(findTileKernels(query.isBFloat16())),
        visibility_(options, query.size(2), key.size(2)), dropout_(options.dropout), seed_(seed) {}

  bool isEmpty() const {
    return query.size(0) * query.size(1) * query.size(2) * query.size(3) * key.size(2) * value.size(3) == 0;
  }

  /// Calls `visit(span, head of keys, scratch)` in parallel. The scratch has room for five matrices like keys or
  /// values, either way round, and for a block's scores twice and its queries five times.
  template <typename Visit> void forEachSpan(Visit visit) const {
    const int64_t tokens = Scratch::leadingFor(key.size(2));
    const int64_t width = Scratch::leadingFor(std::max(key.size(3), value.size(3)));
    const int64_t threadElements = (5 * (tokens + kBlockQueries) * width) + (2 * kBlockQueries * tokens);
    const at::Tensor scratch = at::empty({at::get_num_threads(), threadElements}, at::kFloat);
    const std::vector<Span> spans = visibility_.findSpans(key.size(0));
    at::parallel_for(0, key.size(1) * std::ssize(spans), 1, [&](int64_t begin, int64_t end) {
      for (int64_t number = begin; number < end; ++number)
        visit(spans[number % std::ssize(spans)], number / std::ssize(spans),
              Scratch(scratch.data_ptr<float>() + (at::get_thread_num() * threadElements)));
    });
  }

  /// Calls `visit(block, masked scores, scratch)` for each block of the queries that share these keys.
  template <typename Visit> void forEachBlock(const Span &span, int64_t keyHead, Scratch scratch, Visit visit) const {
    const int64_t groupSize = query.size(1) / key.size(1);
    const Matrix transposedKeys = scratch.transposeOf(dots, key.keysOf(span, keyHead));
    for (int64_t head = keyHead * groupSize; head < (keyHead + 1) * groupSize; ++head) {
      for (int64_t first = span.firstQuery; first < span.endQuery;) {
        const Block block = blockAt(span, head, first);
        Scratch ofBlock = scratch;
        const Matrix scores = dotProducts(scale, block, query, transposedKeys, ofBlock);
        for (int64_t row = 0; row < block.queries; ++row)
          visibility_.hide(span.sample, head, first + row, block.columns(), scores.row(row));
        first += block.queries;
        visit(block, scores, ofBlock);
      }
    }
  }

  /// Of the block's rows of `tensor` with those of its keys, which `dots` has transposed.
  Matrix dotProducts(float alpha, const Block &block, const Heads &tensor, Matrix ofSpan, Scratch &scratch) const {
    const Matrix products = scratch.take(block.queries, block.columns().size());
    multiply(dots, alpha, scratch.copyOf(dots, block.ofQueries(tensor)), block.keyColumns(ofSpan), 0, products.runs());
    return products;
  }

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
  /// For products of the operands with each other, and for those with scores, which are never rounded.
  const TileKernels &dots;
  const TileKernels &floats = findTileKernels(/*areBFloat16=*/false);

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

  Visibility visibility_;
  double dropout_;
  uint64_t seed_;
};

} // namespace

bool attention(const KernelCall &call) {
  if (call.arguments.size() < 7 || call.results.size() != 3 || !call.results[1].is_contiguous())
    return false;
  if (call.results[0].scalar_type() == at::kHalf)
    return inFloat(attention, call);
  const Problem problem(call.arguments, AttentionOptions(call.arguments.subspan(3)), call.seed);
  *call.results[2].data_ptr<int64_t>() = static_cast<int64_t>(call.seed);
  if (problem.isEmpty()) {
    call.results[0].zero_();
    return true;
  }
  const Heads out = writable(call.results[0]);
  auto *logSumExp = call.results[1].data_ptr<float>();
  problem.forEachSpan([&](const Span &span, int64_t keyHead, Scratch scratch) {
    const Matrix values = scratch.copyOf(problem.floats, problem.value.keysOf(span, keyHead));
    problem.forEachBlock(span, keyHead, scratch, [&](const Block &block, Matrix scores, Scratch /*rest*/) {
      for (int64_t row = 0; row < block.queries; ++row) {
        logSumExp[problem.indexOf(block, row)] = softmax(scores.row(row), scores.columns);
        problem.drop(block, row, scores.row(row));
      }
      multiply(problem.floats, 1, block.withoutFilling(scores), block.keyRows(values), 0, block.ofQueries(out));
    });
  });
  return true;
}

bool attentionBackward(const KernelCall &call) {
  if (call.arguments.size() < 11 || call.results.size() != 3)
    return false;
  if (call.results[0].scalar_type() == at::kHalf)
    return inFloat(attentionBackward, call);
  const auto seed = static_cast<uint64_t>(*call.arguments[6].toTensor().const_data_ptr<int64_t>());
  const Problem problem(call.arguments.subspan(1), AttentionOptions(call.arguments.subspan(7)), seed);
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

  const TileKernels &floats = problem.floats;
  problem.forEachSpan([&](const Span &span, int64_t keyHead, Scratch scratch) {
    const Matrix keys = scratch.copyOf(floats, problem.key.keysOf(span, keyHead));
    const Matrix transposedValues = scratch.transposeOf(problem.dots, problem.value.keysOf(span, keyHead));
    const Matrix ofKeys = scratch.zeros(keys.rows, keys.columns);
    const Matrix ofValues = scratch.zeros(keys.rows, problem.value.size(3));
    problem.forEachBlock(span, keyHead, scratch, [&](const Block &block, Matrix scores, Scratch rest) {
      const Matrix queries = rest.copyOf(floats, block.ofQueries(problem.query));
      const Matrix incoming = rest.copyOf(floats, block.ofQueries(outGradient));
      const Matrix outputs = rest.copyOf(floats, block.ofQueries(out));
      const Matrix gradients = problem.dotProducts(1, block, outGradient, transposedValues, rest);
      for (int64_t row = 0; row < block.queries; ++row) {
        problem.drop(block, row, gradients.row(row));
        // The mean of a row's gradients under its probabilities equals this much shorter sum.
        const float meanGradient = dot(incoming.row(row), outputs.row(row), outputs.columns);
        softmaxBackward(scores.row(row), gradients.row(row), scores.columns, logSumExp[problem.indexOf(block, row)],
                        meanGradient);
        problem.drop(block, row, scores.row(row));
      }
      multiply(floats, 1, block.withoutFilling(scores).transposed(), incoming, 1, block.keyRows(ofValues).runs());
      multiply(floats, problem.scale, block.withoutFilling(gradients), block.keyRows(keys), 0,
               block.ofQueries(queryGradient));
      multiply(floats, problem.scale, block.withoutFilling(gradients).transposed(), queries, 1,
               block.keyRows(ofKeys).runs());
    });
    floats.finish(ofKeys.data, ofKeys.leading, 0, {}, keyGradient.keysOf(span, keyHead));
    floats.finish(ofValues.data, ofValues.leading, 0, {}, valueGradient.keysOf(span, keyHead));
  });
  return true;
}

} // namespace fsdpc::cpu
