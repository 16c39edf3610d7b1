// The pieces of the collectives on activations, carried out among arrays in one process.

#include "runtime/exec/Shuffles.h"

#include <gmock/gmock.h>

#include <cstring>

namespace fsdpc {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
/// By rank.
using Arrays = std::vector<std::vector<int>>;

constexpr int kUnwritten = -1;

/// `piecesOf(rank, source, target)` describes the collective to one rank. Returns what each has received.
template <typename PiecesOf> Arrays carryOut(Arrays sources, PiecesOf piecesOf) {
  Arrays targets;
  std::vector<std::byte> source(256);
  for (int rank = 0; rank < std::ssize(sources); ++rank) {
    std::vector<int> &target = targets.emplace_back(64, kUnwritten);
    for (const Piece &piece : piecesOf(rank, source.data(), reinterpret_cast<std::byte *>(target.data()))) {
      EXPECT_EQ(piece.target != nullptr, piece.isFor(rank));
      const std::span held = std::as_bytes(std::span(sources[piece.owner]));
      if (piece.target != nullptr)
        std::memcpy(piece.target, held.subspan(piece.source - source.data(), piece.bytes).data(), piece.bytes);
    }
    target.erase(std::ranges::find(target, kUnwritten), target.end());
  }
  return targets;
}

Arrays shuffled(const Arrays &sources, const Shape &whole, Shuffle::Dim joined, Shuffle::Dim split = {}) {
  return carryOut(sources, [&](int rank, std::byte *source, std::byte *target) {
    return Shuffle{sizeof(int), whole, joined, split, source, target}.piecesFor(
        {0, 1, static_cast<int>(sources.size())}, rank);
  });
}

TEST(Shuffle, GathersPartsThatAreSmallerOrEmpty) {
  const Arrays whole = shuffled({{0, 1, 4, 5}, {2, 3, 6, 7}, {}}, {2, 4}, {1});
  EXPECT_THAT(whole, testing::Each(ElementsAre(0, 1, 2, 3, 4, 5, 6, 7)));
}

TEST(Shuffle, AFoldedPartHasAChunkFromEachEnd) {
  EXPECT_THAT(shuffled({{0, 1, 6}, {2, 3, 4, 5}}, {7}, {0, true}), testing::Each(ElementsAre(0, 1, 2, 3, 4, 5, 6)));
}

TEST(Shuffle, TurnsRowsIntoColumnsAndBack) {
  const Arrays rows = {{0, 1, 2, 3, 4, 5}, {6, 7, 8}};
  const Arrays columns = shuffled(rows, {3, 3}, {0}, {1});
  EXPECT_THAT(columns, ElementsAre(ElementsAre(0, 1, 3, 4, 6, 7), ElementsAre(2, 5, 8)));
  EXPECT_EQ(shuffled(columns, {3, 3}, {1}, {0}), rows);
}

TEST(Shuffle, RegroupsSlabsIntoPartsOfEachSectionAndBack) {
  const Arrays slabs = {{0, 1, 2, 3, 4, 5}, {6, 7, 8, 9, 10, 11}};
  const Arrays parts = shuffled(slabs, {1, 6, 3, 2}, {0}, {0});
  EXPECT_THAT(parts, ElementsAre(ElementsAre(0, 1, 4, 5, 8, 9), ElementsAre(2, 3, 6, 7, 10, 11)));
  EXPECT_EQ(shuffled(parts, {3, 2, 1, 6}, {0}, {0}), slabs);
}

/// Two ranks have three experts, and three rows each.
Arrays dispatched(const Arrays &sources, const std::vector<int32_t> &ends, bool goesBack) {
  return carryOut(sources, [&](int rank, std::byte *source, std::byte *target) {
    return Dispatch{goesBack, 3, sizeof(int), 3, source, target}.piecesFor({0, 1, 2}, rank, ends);
  });
}

TEST(Dispatch, SortsRowsByExpertAndThenByRank) {
  const Arrays own = {{0, 1, 2}, {10, 11, 12}};
  const std::vector<int32_t> ends = {1, 2, 3, 2, 3, 3};
  const Arrays served = dispatched(own, ends, false);
  EXPECT_THAT(served, ElementsAre(ElementsAre(0, 10, 11, 1, 12), ElementsAre(2)));
  EXPECT_EQ(dispatched(served, ends, true), own);
}

TEST(Dispatch, StaysWithinTheRowsWhateverTheEndsAre) {
  EXPECT_THAT(dispatched({{0, 1, 2}, {10, 11, 12}}, {-4, 0, 99, 0, -1, 3}, false),
              ElementsAre(IsEmpty(), ElementsAre(0, 1, 2, 10, 11, 12)));
}

TEST(Mesh, FewMicroBatchesAreDealtToDifferentPools) {
  const Mesh mesh{.ranks = 6, .shards = 6, .tensor = 2};
  std::vector<int> positions(mesh.ranks);
  for (int rank = 0; rank < mesh.ranks; ++rank)
    positions[rank] = mesh.dealingPositionOf(rank);
  EXPECT_THAT(positions, ElementsAre(0, 3, 1, 4, 2, 5));
}

TEST(Split, EachElementOfATensorInSlabsHasOneOwner) {
  // Two slabs of 6 and 5 elements, whose ranks lie two apart. Each slab starts one element into a shard of two.
  const schema::Split split{11, 2, 1, 6, 2, 2};
  std::vector<int> owners(split.elements, kUnwritten);
  for (int shard = 0; shard < 8; ++shard)
    for (int &owner : std::span(owners).subspan(split.firstIn(shard), split.countIn(shard)))
      EXPECT_EQ(std::exchange(owner, shard), kUnwritten);
  EXPECT_THAT(owners, ElementsAre(0, 1, 1, 4, 4, 5, 2, 3, 3, 6, 6));
}

} // namespace
} // namespace fsdpc
