#include "runtime/exec/Shuffles.h"

#include <algorithm>
#include <utility>

namespace fsdpc {
namespace {

/// Consecutive indices of a dimension that one rank holds.
struct IndexRun {
  int64_t first = 0;
  int64_t size = 0;
  /// Where the run starts in the rank's part.
  int64_t firstInPart = 0;
};

/// The second run is empty unless the parts are folded.
std::array<IndexRun, 2> runsOf(int64_t extent, int64_t ranks, int64_t index, bool isFolded) {
  const int64_t chunks = isFolded ? 2 * ranks : ranks;
  const auto startOf = [&](int64_t chunk) { return std::min(extent, chunk * ((extent + chunks - 1) / chunks)); };
  const auto sizeOf = [&](int64_t chunk) { return startOf(chunk + 1) - startOf(chunk); };
  const int64_t mirror = chunks - 1 - index;
  return {{{startOf(index), sizeOf(index), 0}, {startOf(mirror), isFolded ? sizeOf(mirror) : 0, sizeOf(index)}}};
}

Shape shapeOfPart(Shape shape, Shuffle::Dim dim, int64_t ranks, int64_t index) {
  if (dim.number >= 0) {
    const auto [one, other] = runsOf(shape[dim.number], ranks, index, dim.isFolded);
    shape[dim.number] = one.size + other.size;
  }
  return shape;
}

/// A box of elements, which starts at a corner of the source and at another of the target.
struct Box {
  Shape sizes;
  Shape sourceShape;
  Shape sourceCorner;
  Shape targetShape;
  Shape targetCorner;

  /// Calls `visit(source element, target element, count)` for each range that is whole after the dimension `last`.
  template <typename Visit>
  void forEachRange(size_t last, Visit visit, size_t dim = 0, int64_t from = 0, int64_t to = 0) const {
    from = (from * sourceShape[dim]) + sourceCorner[dim];
    to = (to * targetShape[dim]) + targetCorner[dim];
    if (dim == last) {
      const int64_t inner = elementsIn(std::span(sizes).subspan(last + 1));
      visit(from * inner, to * inner, sizes[last] * inner);
    }
    for (int64_t index = 0; dim < last && index < sizes[dim]; ++index)
      forEachRange(last, visit, dim + 1, from + index, to + index);
  }
};

/// Walks along the whole range, in steps that end wherever the holder or the receiver changes.
std::vector<Piece> piecesToRegroup(const Shuffle &shuffle, ProcessGroup group, int rank) {
  const int64_t sent = shuffle.wholeShape[1] * shuffle.elementBytes;
  const int64_t received = shuffle.wholeShape[3] * shuffle.elementBytes;
  const auto rankAt = [&](int64_t byte, int64_t chunk) { return static_cast<int>(byte / chunk % group.size); };
  const auto placeOf = [&](int64_t byte, int64_t chunk) {
    return (byte / chunk / group.size * chunk) + (byte % chunk);
  };
  std::vector<Piece> pieces;
  for (int64_t byte = 0; byte < shuffle.wholeShape[0] * sent * group.size; byte += pieces.back().bytes) {
    const int receiver = group.member(rankAt(byte, received));
    pieces.push_back({rankAt(byte, sent), shuffle.source + placeOf(byte, sent),
                      receiver == rank ? shuffle.target + placeOf(byte, received) : nullptr,
                      std::min(sent - (byte % sent), received - (byte % received)), ProcessGroup{receiver, 1, 1}});
  }
  return pieces;
}

} // namespace

std::span<std::byte> Shuffle::sentBy(ProcessGroup group, int rank) const {
  const int64_t elements = elementsIn(shapeOfPart(wholeShape, joined, group.size, group.indexOf(rank)));
  return {source, static_cast<size_t>(elements * elementBytes)};
}

std::vector<Piece> Shuffle::piecesFor(ProcessGroup group, int rank) const {
  if (split.number == joined.number)
    return piecesToRegroup(*this, group, rank);
  const bool splits = split.number >= 0;
  std::vector<Piece> pieces;
  for (int from = 0; from < group.size; ++from) {
    for (int to = 0; to < (splits ? group.size : 1); ++to) {
      const auto audience = splits ? std::optional(ProcessGroup{group.member(to), 1, 1}) : std::nullopt;
      const auto add = [&](int64_t first, int64_t place, int64_t count) {
        pieces.push_back({from, source + (first * elementBytes),
                          !splits || group.member(to) == rank ? target + (place * elementBytes) : nullptr,
                          count * elementBytes, audience});
      };
      const Shape origin(wholeShape.size());
      Box box{wholeShape, shapeOfPart(wholeShape, joined, group.size, from), origin,
              shapeOfPart(wholeShape, split, group.size, to), origin};
      const auto wanted = splits ? runsOf(wholeShape[split.number], group.size, to, split.isFolded)
                                 : std::array{IndexRun{0, 1, 0}, IndexRun()};
      for (const IndexRun &held : runsOf(wholeShape[joined.number], group.size, from, joined.isFolded)) {
        for (const IndexRun &run : wanted) {
          box.sizes[joined.number] = held.size;
          box.sourceCorner[joined.number] = held.firstInPart;
          box.targetCorner[joined.number] = held.first;
          if (splits) {
            box.sizes[split.number] = run.size;
            box.sourceCorner[split.number] = run.first;
            box.targetCorner[split.number] = run.firstInPart;
          }
          if (run.size > 0 && elementsIn(box.sizes) > 0)
            box.forEachRange(std::max(joined.number, split.number), add);
        }
      }
    }
  }
  return pieces;
}

std::vector<Piece> Dispatch::piecesFor(ProcessGroup group, int rank, std::span<const int32_t> ends) const {
  std::vector<Piece> pieces;
  std::vector<int64_t> sent(group.size);
  for (int server = 0; server < group.size; ++server) {
    const IndexRun served = runsOf(experts, group.size, server, /*isFolded=*/false)[0];
    int64_t received = 0;
    for (int64_t expert = served.first; expert < served.first + served.size; ++expert) {
      for (int client = 0; client < group.size; ++client) {
        // The ends are the model's data, so they may be anything.
        const int64_t rows =
            std::clamp<int64_t>(ends[(client * experts) + expert], sent[client], maxRows) - sent[client];
        const int64_t atClient = std::exchange(sent[client], sent[client] + rows) * rowBytes;
        const int64_t atServer = std::exchange(received, received + rows) * rowBytes;
        const int receiver = group.member(goesBack ? client : server);
        if (rows > 0)
          pieces.push_back({goesBack ? server : client, source + (goesBack ? atServer : atClient),
                            receiver == rank ? target + (goesBack ? atClient : atServer) : nullptr, rows * rowBytes,
                            ProcessGroup{receiver, 1, 1}});
      }
    }
  }
  return pieces;
}

} // namespace fsdpc
