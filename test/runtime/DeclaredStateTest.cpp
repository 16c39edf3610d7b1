#include "runtime/state/DeclaredState.h"
#include "test/runtime/Ranks.h"

#include <sys/mman.h>

#include <numeric>

namespace fsdpc {
namespace {

const std::vector<ParameterInfo> &twoParameters() {
  static const std::vector<ParameterInfo> kParameters = {{{{"a"}, Dtype::Float, {}}, 0, 0, 0, true},
                                                         {{{"b"}, Dtype::Float, {}}, 0, 0, 0, true}};
  return kParameters;
}

const std::vector<Places> &onTheDevice() {
  static const std::vector<Places> kPlaces(1);
  return kPlaces;
}

StateInfo floatState(const char *key, size_t parameter, Split split) {
  return {key, parameter, Dtype::Float, {split.elements}, false, false, split};
}

std::span<float> floatsIn(const Part &part) {
  return {reinterpret_cast<float *>(part.bytes.data()), static_cast<size_t>(part.elements)};
}

bool takesMemory(const Part &part) {
  const auto pageBytes = static_cast<size_t>(::getpagesize());
  std::byte *middle = part.bytes.data() + (part.bytes.size() / 2);
  unsigned char isResident = 0;
  EXPECT_EQ(::mincore(middle - (reinterpret_cast<uintptr_t>(middle) % pageBytes), pageBytes, &isResident), 0);
  return (isResident & 1) != 0;
}

TEST(DeclaredState, IsGatheredWhateverEachRankHasDeclaredBefore) {
  onRanks(Link::SharedMemory, 3, [](Rank &self) {
    Offload offload(self.device(), "");
    DeclaredState state(twoParameters(), onTheDevice(), self.device(), offload, self.size, self.rank);
    // A program that only this rank has used, and that the ranks never agreed on.
    if (self.rank == 1)
      state.declare(floatState("stray", 1, {50, 20, 0}));
    const std::array first = {state.declare(floatState("mean", 0, {23, 20, 5})),
                              state.declare(floatState("mean", 1, {29, 20, 28})),
                              state.declare(floatState("norm", 1, {2, 0, 0}))};
    state.provide(self.communicator(), first);
    const auto fill = [&](size_t number) {
      const Part part = state.partOf(number);
      std::iota(floatsIn(part).begin(), floatsIn(part).end(), static_cast<float>(part.firstElement + 1));
      EXPECT_EQ(reinterpret_cast<uintptr_t>(part.bytes.data()) % kPartAlignmentBytes, 0);
    };
    std::ranges::for_each(first, fill);

    // A later program adds state, and what is there stays.
    const std::array later = {state.declare(floatState("extra", 0, {41, 14, 0})),
                              state.declare(floatState("mean", 0, {23, 20, 5}))};
    EXPECT_EQ(later[1], first[0]);
    state.provide(self.communicator(), later);
    fill(later[0]);
    for (const size_t number : {first[0], first[1], first[2], later[0]}) {
      std::vector<float> whole(state[number].info.split.elements);
      std::vector<float> expected(whole.size());
      std::iota(expected.begin(), expected.end(), 1);
      self.run(FSDPC_STREAM_GATHER, [&](Stream &on) {
        self.communicator().broadcast(on, self.all(),
                                      state.piecesOf(number, reinterpret_cast<std::byte *>(whole.data())));
      });
      EXPECT_EQ(whole, expected) << state.describe(number);
    }
  });
}

TEST(DeclaredState, LiesDenselyAndTakesMemoryOnlyOnceProvided) {
  onRanks(Link::SharedMemory, 2, [](Rank &self) {
    constexpr int64_t kElements = 1 << 21;
    Offload offload(self.device(), "");
    DeclaredState state(twoParameters(), onTheDevice(), self.device(), offload, self.size, self.rank);
    // Each parameter is all on one rank.
    std::vector<size_t> numbers;
    for (const char *key : {"unused", "used"})
      for (const int64_t parameter : {0, 1})
        numbers.push_back(state.declare(floatState(key, parameter, {kElements, kElements, parameter * kElements})));
    state.place(self.communicator(), numbers);
    state.provide(self.communicator(), std::span(numbers).last(2));
    const Part unused = state.partOf(numbers[self.rank]);
    const Part used = state.partOf(numbers[2 + self.rank]);
    EXPECT_EQ(unused.bytes.data() + unused.bytes.size(), used.bytes.data());
    EXPECT_FALSE(takesMemory(unused));

    state.makePresent(numbers[2 + self.rank], 0);
    floatsIn(used)[kElements / 2] = 1;
    EXPECT_TRUE(takesMemory(used));
    state.clear(numbers[2 + self.rank]);
    EXPECT_EQ(floatsIn(used)[kElements / 2], 0);
  });
}

TEST(DeclaredState, MustBeDeclaredAlikeByLaterPrograms) {
  onRanks(Link::SharedMemory, 1, [](Rank &self) {
    Offload offload(self.device(), "");
    DeclaredState state(twoParameters(), onTheDevice(), self.device(), offload, 1, 0);
    state.declare(floatState("mean", 1, {4, 4, 0}));
    EXPECT_THAT([&] { state.declare(floatState("mean", 1, {5, 5, 0})); }, failsWith("'mean' of 'b' as float32 [5]"));
  });
}

} // namespace
} // namespace fsdpc
