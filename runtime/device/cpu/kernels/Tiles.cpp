#include "runtime/device/cpu/kernels/Tiles.h"

#include <algorithm>
#include <cstring>
#include <utility>

// Every function that takes a vector is inlined into one that is compiled for its width.
#pragma GCC diagnostic ignored "-Wpsabi"

namespace fsdpc::cpu {
namespace {

template <typename Element, int kLanes> struct VectorOf {
  // GCC drops the attribute from an alias whose type is dependent.
  typedef Element Type [[gnu::vector_size(sizeof(Element) * kLanes)]]; // NOLINT(modernize-use-using)
};

/// What a lane is loaded from.
enum class Lane : uint8_t { Float, BFloat16, Pair };

struct FloatArithmetic {
  template <typename Floats>
  [[gnu::always_inline]] static void addProducts(Floats &sums, const Floats &a, const Floats &b) {
    sums += a * b;
  }
};

/// With 16 registers, GCC would overwrite a factor instead of the sum, and then move and spill the sums.
struct InPlaceArithmetic {
  using Floats = VectorOf<float, 8>::Type;
  [[gnu::target("arch=x86-64-v3")]] static void addProducts(Floats &sums, const Floats &a, const Floats &b) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
  }
};

struct PairArithmetic {
  using Floats = VectorOf<float, 16>::Type;
  [[gnu::target("arch=x86-64-v4")]] static void addProducts(Floats &sums, const Floats &a, const Floats &b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  }
};

template <int kLanes> struct Loops {
  using Floats = typename VectorOf<float, kLanes>::Type;
  using Words = typename VectorOf<uint32_t, kLanes>::Type;
  using Halves = typename VectorOf<uint16_t, kLanes>::Type;

  static constexpr int64_t elementsOf(Lane lane) { return lane == Lane::Pair ? 2 * kLanes : kLanes; }

  /// The first `count` elements. The others are zeros.
  template <Lane kLane>
  [[gnu::always_inline]] static void load(Floats &values, const void *source, int64_t count = elementsOf(kLane)) {
    std::conditional_t<kLane == Lane::BFloat16, Halves, Floats> stored;
    if (count >= elementsOf(kLane)) {
      std::memcpy(&stored, source, sizeof(stored));
    } else {
      decltype(stored) partial = {};
      std::memcpy(&partial, source, count * (kLane == Lane::Float ? 4 : 2));
      stored = partial;
    }
    if constexpr (kLane == Lane::BFloat16)
      values = reinterpret_cast<Floats>(widenHalves(stored, std::make_index_sequence<2 * kLanes>()));
    else
      values = stored;
  }

  template <bool kIsBFloat16>
  [[gnu::always_inline]] static void store(void *target, const Floats &values, int64_t count = kLanes) {
    if constexpr (kIsBFloat16) {
      const auto bits = reinterpret_cast<Words>(values);
      const Words nearestEven = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
      const Halves halves = __builtin_convertvector((bits << 1) > 0xFF000000 ? 0x7FC0 : nearestEven, Halves);
      count >= kLanes ? std::memcpy(target, &halves, sizeof(halves)) : std::memcpy(target, &halves, count * 2);
    } else {
      count >= kLanes ? std::memcpy(target, &values, sizeof(values)) : std::memcpy(target, &values, count * 4);
    }
  }

  template <size_t... kHalf>
  [[gnu::always_inline]] static auto widenHalves(const Halves &halves, std::index_sequence<kHalf...> /*all*/) {
    return __builtin_shufflevector(halves, Halves{}, (kHalf % 2 == 1 ? kHalf / 2 : kLanes)...);
  }

  template <typename Arithmetic, bool kIsTransposed, int kRows, int kVectors>
  [[gnu::always_inline]] static void multiply(Tile &tile) {
    const float *a = tile.a;
    const float *b = tile.b;
    const int64_t rowStride = kIsTransposed ? 1 : tile.aLeading;
    const int64_t depthStride = kIsTransposed ? tile.aLeading : 1;
    const int64_t bLeading = tile.bLeading;
    Floats sums[kRows][kVectors] = {};
    const auto addWord = [&] [[gnu::always_inline]] () {
      Floats right[kVectors];
#pragma GCC unroll 8
      for (int j = 0; j < kVectors; ++j)
        load<Lane::Float>(right[j], b + (j * kLanes));
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
        uint32_t word = 0;
        std::memcpy(&word, a + (i * rowStride), sizeof(word));
        const auto left = reinterpret_cast<Floats>(Words{} + word);
#pragma GCC unroll 8
        for (int j = 0; j < kVectors; ++j)
          Arithmetic::addProducts(sums[i][j], left, right[j]);
      }
      a += depthStride;
      b += bLeading;
      // Unrolled, GCC would keep an address for each row and word, and spill them.
      asm("" : "+r"(a), "+r"(b));
    };
    int64_t depth = tile.depth;
    for (int row = 0; depth >= Tile::kDepthOfStep; depth -= Tile::kDepthOfStep, ++row) {
      if (row < kRows)
        for (int j = 0; j < kVectors; ++j)
          __builtin_prefetch(tile.out.part(row, 1, j * kLanes, 1).data, 1, 2);
      tile.ofA.step();
      tile.ofB.step();
#pragma GCC unroll 8
      for (int word = 0; word < Tile::kDepthOfStep; ++word)
        addWord();
    }
    for (; depth > 0; --depth)
      addWord();
    storeSums(tile, sums);
  }

  template <int kRows, int kVectors>
  [[gnu::always_inline]] static void storeSums(const Tile &tile, Floats (&sums)[kRows][kVectors]) {
    // It visits each vector of the sums, with its place in `runs`.
    const auto forEach = [&] [[gnu::always_inline]] (Runs runs, bool isBFloat16, auto visit) {
      runs.isBFloat16 = isBFloat16;
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i)
#pragma GCC unroll 8
        for (int j = 0; j < kVectors; ++j)
          visit(sums[i][j], runs.part(i, 1, j * kLanes, 1));
    };
    const auto scale = [alpha = tile.alpha] [[gnu::always_inline]] (Floats & sum, const Runs & /*place*/) {
      sum *= alpha;
    };
    const auto add = [beta = tile.beta] [[gnu::always_inline]] (Floats & sum, const Runs &place) {
      Floats term;
      place.isBFloat16 ? load<Lane::BFloat16>(term, place.data) : load<Lane::Float>(term, place.data);
      sum += beta * term;
    };
    const auto write = [] [[gnu::always_inline]] (const Floats &sum, const Runs &place) {
      place.isBFloat16 ? store<true>(place.data, sum) : store<false>(place.data, sum);
    };
    if (tile.alpha != 1)
      forEach(tile.out, false, scale);
    if (tile.beta != 0)
      tile.addend.isBFloat16 ? forEach(tile.addend, true, add) : forEach(tile.addend, false, add);
    tile.out.isBFloat16 ? forEach(tile.out, true, write) : forEach(tile.out, false, write);
  }

  template <Lane kLane> [[gnu::always_inline]] static void copy(Runs source, float *target, int64_t leading) {
    source.isBFloat16 = kLane != Lane::Float;
    for (int64_t run = 0; run < source.count; ++run) {
      float *place = target + (run * leading);
      for (int64_t first = 0; first < source.length; first += elementsOf(kLane), place += kLanes) {
        Floats values;
        load<kLane>(values, source.part(run, 1, first, 1).data, source.length - first);
        store<false>(place, values);
      }
    }
  }

  /// Two runs become one row of pairs.
  [[gnu::always_inline]] static void interleave(Runs source, float *target, int64_t leading) {
    source.isBFloat16 = true;
    for (int64_t run = 0; run < source.count; run += 2, target += leading) {
      for (int64_t first = 0; first < source.length; first += kLanes) {
        Floats even;
        Floats odd = {};
        load<Lane::BFloat16>(even, source.part(run, 1, first, 1).data, source.length - first);
        if (run + 1 < source.count)
          load<Lane::BFloat16>(odd, source.part(run + 1, 1, first, 1).data, source.length - first);
        const Words pairs = (reinterpret_cast<Words>(even) >> 16) | reinterpret_cast<Words>(odd);
        store<false>(target + first, reinterpret_cast<Floats>(pairs));
      }
    }
  }

  /// Swaps bit `kBit` of a row's number with that of a lane's.
  template <size_t kBit, size_t... kLane>
  [[gnu::always_inline]] static void swapBit(Floats (&rows)[kLanes], std::index_sequence<kLane...> lanes) {
#pragma GCC unroll 16
    for (size_t row = 0; row < sizeof...(kLane); ++row) {
      if ((row & kBit) != 0)
        continue;
      const Floats low = rows[row];
      const Floats high = rows[row + kBit];
      rows[row] = __builtin_shufflevector(low, high, ((kLane & kBit) != 0 ? kLanes + kLane - kBit : kLane)...);
      rows[row + kBit] = __builtin_shufflevector(low, high, ((kLane & kBit) != 0 ? kLanes + kLane : kLane + kBit)...);
    }
    if constexpr (kBit > 1)
      swapBit<kBit / 2>(rows, lanes);
  }

  template <Lane kLane>
  [[gnu::always_inline]] static void transposeSquare(const Runs &square, float *target, int64_t leading) {
    Floats rows[kLanes];
#pragma GCC unroll 16
    for (int64_t run = 0; run < kLanes; ++run) {
      rows[run] = Floats{};
      if (run < square.count)
        load<kLane>(rows[run], square.part(run, 1, 0, 1).data, square.length);
    }
    swapBit<kLanes / 2>(rows, std::make_index_sequence<kLanes>());
#pragma GCC unroll 16
    for (int64_t row = 0; row < kLanes; ++row)
      if (row * elementsOf(kLane) / kLanes < square.length)
        store<false>(target + (row * leading), rows[row]);
  }

  template <Lane kLane> [[gnu::always_inline]] static void transpose(Runs source, float *target, int64_t leading) {
    constexpr int64_t kElements = elementsOf(kLane);
    source.isBFloat16 = kLane != Lane::Float;
    for (int64_t run = 0; run < source.count; run += kLanes) {
      float *corner = target + run;
      for (int64_t first = 0; first < source.length; first += kElements, corner += kLanes * leading) {
        // Constant sizes leave no branch in a whole square.
        if (run + kLanes <= source.count && first + kElements <= source.length)
          transposeSquare<kLane>(source.part(run, kLanes, first, kElements), corner, leading);
        else
          transposeSquare<kLane>(source.part(run, source.count - run, first, source.length - first), corner, leading);
      }
    }
  }

  [[gnu::always_inline]] static void finish(const float *sums, int64_t leading, float beta, Runs addend, Runs out) {
    for (int64_t run = 0; run < out.count; ++run) {
      for (int64_t first = 0; first < out.length; first += kLanes) {
        const int64_t count = out.length - first;
        Floats result;
        load<Lane::Float>(result, sums + (run * leading) + first);
        if (beta != 0) {
          Floats term;
          const std::byte *source = addend.part(run, 1, first, 1).data;
          addend.isBFloat16 ? load<Lane::BFloat16>(term, source, count) : load<Lane::Float>(term, source, count);
          result += beta * term;
        }
        std::byte *target = out.part(run, 1, first, 1).data;
        out.isBFloat16 ? store<true>(target, result, count) : store<false>(target, result, count);
      }
    }
  }
};

#define FSDPC_DEFINE_LEVEL(Name, level, lanes, vectors)                                                                \
  struct Name {                                                                                                        \
    static constexpr int kLanes = lanes;                                                                               \
    static constexpr int kVectors = vectors;                                                                           \
    template <typename Arithmetic, bool kIsTransposed, int kRows, int kUsed>                                           \
    [[gnu::target(level), gnu::flatten]] static void multiply(Tile &tile) {                                            \
      Loops<kLanes>::multiply<Arithmetic, kIsTransposed, kRows, kUsed>(tile);                                          \
    }                                                                                                                  \
    template <Lane kLane>                                                                                              \
    [[gnu::target(level)]] static void copy(const Runs &source, float *target, int64_t leading) {                      \
      Loops<kLanes>::copy<kLane>(source, target, leading);                                                             \
    }                                                                                                                  \
    template <Lane kLane>                                                                                              \
    [[gnu::target(level)]] static void transpose(const Runs &source, float *target, int64_t leading) {                 \
      Loops<kLanes>::transpose<kLane>(source, target, leading);                                                        \
    }                                                                                                                  \
    [[gnu::target(level)]] static void finish(const float *sums, int64_t leading, float beta, const Runs &addend,      \
                                              const Runs &out) {                                                       \
      Loops<kLanes>::finish(sums, leading, beta, addend, out);                                                         \
    }                                                                                                                  \
  }

// A tile's sums, one row of `b` and one word of `a` fill the registers.
FSDPC_DEFINE_LEVEL(Avx512, "arch=x86-64-v4", 16, 4);
FSDPC_DEFINE_LEVEL(Avx2, "arch=x86-64-v3", 8, 2);
FSDPC_DEFINE_LEVEL(Sse2, "arch=x86-64", 4, 2);

[[gnu::target("arch=x86-64-v4")]] void interleave(const Runs &source, float *target, int64_t leading) {
  Loops<Avx512::kLanes>::interleave(source, target, leading);
}

template <TileKernels::Copy kOfFloats, TileKernels::Copy kOfBFloat16>
void copyEither(const Runs &source, float *target, int64_t leading) {
  (source.isBFloat16 ? kOfBFloat16 : kOfFloats)(source, target, leading);
}

template <typename Level, typename Arithmetic> constexpr auto multipliesOf() {
  constexpr int kRows = Tile::kRows;
  decltype(TileKernels::multiplies) multiplies{};
  [&]<int... kShape>(std::integer_sequence<int, kShape...>) {
    ((multiplies[kShape % 2][kShape / 2 / kRows][kShape / 2 % kRows] =
          Level::template multiply<Arithmetic, kShape % 2 == 1, (kShape / 2 % kRows) + 1, (kShape / 2 / kRows) + 1>),
     ...);
  }(std::make_integer_sequence<int, 2 * kRows * Level::kVectors>());
  return multiplies;
}

template <typename Level, typename Arithmetic = FloatArithmetic>
constexpr TileKernels kFloatKernels = {
    .termsOfWord = 1,
    .lanes = Level::kLanes,
    .columns = Level::kLanes * Level::kVectors,
    .multiplies = multipliesOf<Level, Arithmetic>(),
    .copyAlong = copyEither<Level::template copy<Lane::Float>, Level::template copy<Lane::BFloat16>>,
    .copyAcross = copyEither<Level::template copy<Lane::Float>, Level::template copy<Lane::BFloat16>>,
    .transpose = copyEither<Level::template transpose<Lane::Float>, Level::template transpose<Lane::BFloat16>>,
    .finish = Level::finish};

constexpr std::array kLevels = {kFloatKernels<Avx512>, kFloatKernels<Avx2, InPlaceArithmetic>, kFloatKernels<Sse2>};

constexpr TileKernels kPairKernels = {.termsOfWord = 2,
                                      .lanes = Avx512::kLanes,
                                      .columns = Avx512::kLanes * Avx512::kVectors,
                                      .multiplies = multipliesOf<Avx512, PairArithmetic>(),
                                      .copyAlong = Avx512::copy<Lane::Pair>,
                                      .copyAcross = interleave,
                                      .transpose = Avx512::transpose<Lane::Pair>,
                                      .finish = Avx512::finish};

} // namespace

Lookahead::Lookahead(const Runs &runs, int64_t steps)
    : run_(runs.data), runBytes_(runs.length * runs.elementBytes()), leadingBytes_(runs.leading * runs.elementBytes()),
      runs_(runs.count) {
  // A run that starts within a line may reach into one more.
  if ((reinterpret_cast<intptr_t>(run_) | leadingBytes_) % kLineBytes != 0)
    runBytes_ += kLineBytes - 1;
  const int64_t lines = runs.count * ((runBytes_ + kLineBytes - 1) / kLineBytes);
  creditOfStep_ = std::min(kCreditOfLine, (lines * kCreditOfLine / (steps + 1)) + 1);
}

std::span<const TileKernels> availableTileKernels() {
  if (__builtin_cpu_supports("x86-64-v4") != 0)
    return kLevels;
  return std::span(kLevels).last(__builtin_cpu_supports("x86-64-v3") != 0 ? 2 : 1);
}

const TileKernels &findTileKernels(bool areBFloat16) {
  return areBFloat16 && __builtin_cpu_supports("avx512bf16") != 0 ? kPairKernels : availableTileKernels().front();
}

} // namespace fsdpc::cpu
