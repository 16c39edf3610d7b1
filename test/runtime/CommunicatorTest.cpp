// What every communicator must do.

#include "runtime/comm/Agreement.h"
#include "runtime/comm/SharedMemoryCommunicator.h"
#include "runtime/exec/Dealing.h"
#include "runtime/exec/Exchange.h"
#include "test/runtime/Ranks.h"

#include <dlfcn.h>

#include <numeric>
#include <thread>

namespace fsdpc {
namespace {

using testing::ElementsAre;
using Floats = std::vector<float>;

// More than two of the chunks in which a host's sums are taken, and a multiple of nothing.
constexpr int64_t kShard = 70001;
// Where the whole starts, after the shard.
constexpr int64_t kWhole = 2 << 20;

/// Of very different magnitudes, so that another order of summation gives other bits.
Floats valuesOf(int rank, int64_t first, int64_t count) {
  Floats values(count);
  for (int64_t index = 0; index < count; ++index)
    values[index] = std::ldexp(1.0F + (0.1F * static_cast<float>((first + index) % 97)), (rank * 7) % 11);
  return values;
}

Floats sumOf(ProcessGroup group, int64_t first, int64_t count) {
  Floats sums(count);
  for (int index = 0; index < group.size; ++index)
    std::ranges::transform(sums, valuesOf(group.member(index), first, count), sums.begin(), std::plus<>());
  return sums;
}

Transfer transferOf(const Rank &self, int64_t elements = kShard, int64_t shard = 0, int64_t whole = kWhole) {
  return {self.place(shard), self.place(whole), elements * 4};
}

void gather(Rank &self, ProcessGroup group, const std::vector<Transfer> &bucket) {
  self.run(FSDPC_STREAM_GATHER, [&](Stream &on) { self.communicator().allGather(on, group, bucket); });
}

class Conformance : public testing::TestWithParam<std::tuple<Link, int>> {
protected:
  void SetUp() override {
    if (const std::string lack = findLack(link, size); !lack.empty())
      GTEST_SKIP() << lack;
  }
  void onAll(const std::function<void(Rank &)> &test, double timeoutSeconds = 60) const {
    onRanks(link, size, test, timeoutSeconds);
  }

  /// NCCL chooses its own order. All the others sum from the first member upwards.
  void expectSums(const Floats &actual, const Floats &expected) const {
    const auto isSame = [&](float a, float b) { return std::abs(a - b) <= (usesNccl(link) ? 1e-6F * b : 0); };
    EXPECT_TRUE(std::ranges::equal(actual, expected, isSame));
  }

  const Link link = std::get<Link>(GetParam());
  const int size = std::get<int>(GetParam());
};
class ProcessGroups : public Conformance {};
class Faults : public Conformance {};

std::string nameOfCase(const testing::TestParamInfo<Conformance::ParamType> &info) {
  return concat(nameOf(std::get<Link>(info.param)), std::get<int>(info.param));
}

auto allLinks() {
  return testing::Values(Link::SharedMemory, Link::Tcp, Link::TwoLevel, Link::Staged, Link::SharedGpuStaged,
                         Link::SharedGpu, Link::Nccl, Link::NcclRegistered);
}

INSTANTIATE_TEST_SUITE_P(, Conformance, testing::Combine(allLinks(), testing::Values(1, 2, 3)), nameOfCase);
INSTANTIATE_TEST_SUITE_P(, ProcessGroups, testing::Combine(allLinks(), testing::Values(6)), nameOfCase);
INSTANTIATE_TEST_SUITE_P(, Faults,
                         testing::Combine(testing::Values(Link::SharedMemory, Link::Tcp, Link::Staged, Link::SharedGpu,
                                                          Link::Nccl),
                                          testing::Values(2)),
                         nameOfCase);

TEST_P(Conformance, GathersShardsInRankOrderAndInPlace) {
  onAll([](Rank &self) {
    // A rank may change its shard as soon as its own gather is over.
    for (int round = 0; round < 6; ++round) {
      const int64_t shard = round % 2 == 0 ? 0 : kWhole + (self.rank * kShard);
      self.write(shard, valuesOf(self.rank, round, kShard));
      gather(self, self.all(), {transferOf(self, kShard, shard)});
      for (int rank = 0; rank < self.size; ++rank)
        ASSERT_TRUE(self.read(kWhole + (rank * kShard), kShard) == valuesOf(rank, round, kShard));
    }
  });
}

TEST_P(Conformance, ReducesABucketAndAccumulates) {
  onAll([&](Rank &self) {
    // Larger than what the network sums in one round.
    constexpr int64_t kLarge = (1 << 20) + 7;
    constexpr int64_t kSmallWhole = kWhole + (3 * kLarge);
    self.write(0, Floats(kLarge + 3, NAN));
    for (const bool accumulate : {false, true}) {
      self.write(kWhole, valuesOf(self.rank, 0, self.size * kLarge));
      self.write(kSmallWhole, valuesOf(self.rank, 0, self.size * 3));
      self.run(FSDPC_STREAM_REDUCE, [&](Stream &on) {
        self.communicator().reduceScatter(
            on, self.all(), {transferOf(self, 3, kLarge, kSmallWhole), transferOf(self, kLarge)}, accumulate);
      });
      for (const auto &[start, count] : {std::pair<int64_t, int64_t>(0, kLarge), {kLarge, 3}}) {
        Floats expected = sumOf(self.all(), self.rank * count, count);
        for (float &sum : expected)
          sum += accumulate ? sum : 0;
        expectSums(self.read(start, count), expected);
      }
    }
  });
}

TEST_P(Conformance, ExchangesForAModelWhereverEachRankHasItsBuffers) {
  onAll([&](Rank &self) {
    constexpr int64_t kPart = 1001;
    // Ranks whose models compute differently have different memory plans.
    const int64_t staging = 64 * self.rank;
    const int64_t result = kWhole - (128 * self.rank);
    const int64_t all = self.size * kPart;
    const auto exchange = [&](fsdpc_exchange_kind kind, int64_t sent, int64_t first, int64_t count) {
      const Exchange op{kind, self.size - 1, Dtype::Float, std::span(self.place(staging), sent * 4),
                        self.place(result)};
      self.write(op.sent().data() == op.result ? result : staging, valuesOf(self.rank, 0, sent));
      self.run(kind >= FSDPC_EXCHANGE_ALL_REDUCE ? FSDPC_STREAM_REDUCE : FSDPC_STREAM_GATHER,
               [&](Stream &on) { op.issue(self.communicator(), on); });
      return self.read(result + first, count);
    };
    for (int from = 0; from < self.size; ++from) {
      EXPECT_TRUE(exchange(FSDPC_EXCHANGE_ALL_GATHER, kPart, from * kPart, kPart) == valuesOf(from, 0, kPart));
      EXPECT_TRUE(exchange(FSDPC_EXCHANGE_ALL_TO_ALL, all, from * kPart, kPart) ==
                  valuesOf(from, self.rank * kPart, kPart));
    }
    EXPECT_TRUE(exchange(FSDPC_EXCHANGE_BROADCAST, kPart, 0, kPart) == valuesOf(self.size - 1, 0, kPart));
    expectSums(exchange(FSDPC_EXCHANGE_ALL_REDUCE, kPart, 0, kPart), sumOf(self.all(), 0, kPart));
    expectSums(exchange(FSDPC_EXCHANGE_REDUCE_SCATTER, all, 0, kPart), sumOf(self.all(), self.rank * kPart, kPart));
  });
}

TEST_P(Conformance, ReducesInPlace) {
  onAll([&](Rank &self) {
    const int64_t own = kWhole + (self.rank * kShard);
    self.write(kWhole, valuesOf(self.rank, 0, self.size * kShard));
    self.run(FSDPC_STREAM_REDUCE, [&](Stream &on) {
      self.communicator().reduceScatter(on, self.all(), {transferOf(self, kShard, own)}, false);
    });
    expectSums(self.read(own, kShard), sumOf(self.all(), self.rank * kShard, kShard));
  });
}

TEST_P(Conformance, SumsOnEveryRank) {
  onAll([](Rank &self) {
    self.write<double>(0, {1, static_cast<double>(self.rank)});
    self.run(FSDPC_STREAM_COMPUTE, [&](Stream &on) {
      self.communicator().allReduce(on, self.all(), Reduction::Sum, {reinterpret_cast<double *>(self.place(0)), 2},
                                    reinterpret_cast<double *>(self.place(kWhole)));
    });
    EXPECT_THAT(self.read<double>(kWhole, 2), ElementsAre(self.size, self.size * (self.size - 1) / 2));
  });
}

TEST_P(Conformance, TakesMaximaOfManyValues) {
  onAll([&](Rank &self) {
    // Each rank has the maximum of some, and the second is NaN on one rank.
    std::vector<double> values(kShard);
    std::vector<double> expected(kShard);
    for (int64_t index = 0; index < kShard; ++index) {
      values[index] = static_cast<double>(-index - ((index + self.rank) % self.size));
      expected[index] = static_cast<double>(-index);
    }
    values[0] = expected[0] = -HUGE_VAL;
    values[1] = self.rank == self.size / 2 ? NAN : 1;
    self.write(0, values);
    self.run(FSDPC_STREAM_COMPUTE, [&](Stream &on) {
      self.communicator().allReduce(on, self.all(), Reduction::Maximum,
                                    {reinterpret_cast<double *>(self.place(0)), values.size()},
                                    reinterpret_cast<double *>(self.place(kWhole)));
    });
    std::vector<double> maxima = self.read<double>(kWhole, kShard);
    EXPECT_TRUE(usesNccl(link) || std::isnan(maxima[1]));
    maxima[1] = expected[1];
    EXPECT_TRUE(maxima == expected);
  });
}

TEST_P(Conformance, DealsTensorsOutToRanksAndBack) {
  onAll([](Rank &self) {
    const Mesh mesh{self.size, self.size % 2 == 0 ? 2 : self.size, false};
    const int shard = self.rank % mesh.shards;
    const ProcessGroup replica{self.rank - shard, 1, mesh.shards};
    self.communicator().prepare(replica);
    const auto counting = [](int64_t first, int64_t count) {
      Floats values(count);
      std::iota(values.begin(), values.end(), static_cast<float>(first));
      return values;
    };
    // They are uneven, all in the last shard, and whole on each rank.
    const std::array<Split, 3> splits = {{{(7 * mesh.shards) - 3, 7, 2}, {4, 7, (7 * mesh.shards) - 5}, {5, 0, 0}}};
    constexpr int64_t kApart = 100;
    std::vector<DealtTensor> tensors;
    for (int number = 0; number < std::ssize(splits); ++number) {
      const Split &split = splits[number];
      tensors.push_back({(self.size - 1 + number) % self.size, sizeof(float), split, self.place(number * kApart),
                         self.place(kWhole + (number * kApart))});
      self.write(number * kApart, counting((1000 * replica.first) + split.firstIn(shard), split.countIn(shard)));
    }
    self.run(FSDPC_STREAM_GATHER,
             [&](Stream &on) { self.communicator().broadcast(on, replica, piecesToGather(tensors, mesh, self.rank)); });
    for (int number = 0; number < std::ssize(splits); ++number) {
      const int64_t elements = splits[number].elements;
      const bool isOwn = tensors[number].rank == self.rank;
      EXPECT_EQ(self.read(kWhole + (number * kApart), elements),
                isOwn ? counting(1000 * replica.first, elements) : Floats(elements));
      if (isOwn)
        self.write(kWhole + (number * kApart), counting(50 * (number + 1), elements));
    }
    self.run(FSDPC_STREAM_GATHER, [&](Stream &on) {
      self.communicator().broadcast(on, self.all(), piecesToScatter(tensors, mesh, self.rank));
    });
    for (int number = 0; number < std::ssize(splits); ++number) {
      Floats expected = counting((50 * (number + 1)) + splits[number].firstIn(shard), splits[number].countIn(shard));
      expected.push_back(0);
      EXPECT_EQ(self.read(number * kApart, expected.size()), expected);
    }
  });
}

TEST_P(Conformance, BroadcastsUnevenPiecesToThoseThatWantThem) {
  onAll([](Rank &self) {
    const int last = self.size - 1;
    self.write(0, Floats(16, static_cast<float>(self.rank + 1)));
    const auto placeIf = [&](bool isWanted, int64_t first) { return isWanted ? self.place(kWhole + first) : nullptr; };
    self.run(FSDPC_STREAM_GATHER, [&](Stream &on) {
      self.communicator().broadcast(on, self.all(),
                                    {{last, self.place(10), placeIf(true, 0), 8},
                                     {last, self.place(0), placeIf(self.rank == 0, 2), 4},
                                     {0, self.place(0), placeIf(self.rank == last, 3), 4, ProcessGroup{last, 1, 1}}});
    });
    EXPECT_THAT(self.read(kWhole, 5),
                ElementsAre(self.size, self.size, self.rank == 0 ? self.size : 0, self.rank == last ? 1 : 0, 0));
  });
}

TEST_P(Conformance, GathersAndReducesAtOnce) {
  onAll([&](Rank &self) {
    constexpr int64_t kOther = 1 << 20;
    self.write(0, valuesOf(self.rank, 0, kShard));
    self.write(kWhole + kOther, valuesOf(self.rank, 0, self.size * kShard));
    self.run(FSDPC_STREAM_REDUCE, [&](Stream &reductions) {
      self.communicator().reduceScatter(reductions, self.all(), {transferOf(self, kShard, kOther, kWhole + kOther)},
                                        false);
      gather(self, self.all(), {transferOf(self)});
    });
    EXPECT_TRUE(self.read(kWhole + ((self.size - 1) * kShard), kShard) == valuesOf(self.size - 1, 0, kShard));
    expectSums(self.read(kOther, kShard), sumOf(self.all(), self.rank * kShard, kShard));
  });
}

TEST_P(Conformance, ExchangesMessagesLargerThanASocketHolds) {
  onAll([](Rank &self) {
    const auto messageOf = [](int rank) { return std::string(rank * (1 << 20), static_cast<char>('a' + rank)); };
    const std::vector<std::string> messages = self.communicator().exchange(messageOf(self.rank));
    ASSERT_EQ(messages.size(), self.size);
    for (int rank = 0; rank < self.size; ++rank)
      EXPECT_TRUE(messages[rank] == messageOf(rank));
  });
}

TEST_P(ProcessGroups, EachWorksByItself) {
  onAll([&](Rank &self) {
    const ProcessGroup replica{self.rank / 2 * 2, 1, 2};
    const ProcessGroup holders{self.rank % 2, 2, 3};
    const ProcessGroup alone{self.rank, 1, 1};
    for (const ProcessGroup group : {replica, holders, alone})
      self.communicator().prepare(group);
    self.write(0, valuesOf(self.rank, 0, kShard));
    for (const ProcessGroup group : {replica, alone}) {
      gather(self, group, {transferOf(self)});
      for (int index = 0; index < group.size; ++index)
        EXPECT_TRUE(self.read(kWhole + (index * kShard), kShard) == valuesOf(group.member(index), 0, kShard));
    }
    // The first range has fewer elements than the process group has members.
    self.run(FSDPC_STREAM_REDUCE, [&](Stream &on) {
      self.communicator().allReduceInPlace(on, holders,
                                           {{self.place(0), nullptr, 8}, {self.place(2), nullptr, (kShard - 2) * 4}});
    });
    const Floats sums = self.read(0, kShard);
    expectSums(sums, sumOf(holders, 0, kShard));
    EXPECT_TRUE(self.communicator().exchange(asBytes(sums))[holders.first] == asBytes(sums));
  });
}

TEST_P(Faults, ADeadRankIsNamedWithTheCollective) {
  onAll([](Rank &self) {
    if (self.rank == 0)
      dieOnPurpose();
    EXPECT_THAT([&] { gather(self, self.all(), {transferOf(self)}); },
                failsWith<CommunicationError>("rank 0 died or left the job, so an all-gather"));
    EXPECT_THAT([&] { self.communicator().exchange(""); }, failsWith<CommunicationError>("rank 0 died"));
  });
}

TEST_P(Faults, ASilentRankEndsTheWait) {
  // The start of the real NCCL must fit into it too.
  const int seconds = usesNccl(link) && ::dlsym(RTLD_DEFAULT, "fsdpc_cuda_standin") == nullptr ? 20 : 1;
  const auto test = [&](Rank &self) {
    if (self.rank == 1) {
      std::this_thread::sleep_for(std::chrono::seconds(seconds + 1));
      return;
    }
    const auto reduce = [&](Stream &on) {
      self.communicator().reduceScatter(on, self.all(), {transferOf(self)}, false);
    };
    EXPECT_THAT(
        [&] { self.run(FSDPC_STREAM_REDUCE, reduce); },
        failsWith<CommunicationError>(concat("rank 1 did not answer within ", seconds, " s, so a reduce-scatter")));
  };
  onAll(test, seconds);
}

TEST_P(Faults, DifferentCollectivesAreAnErrorAndNotGarbage) {
  if (usesNccl(link))
    GTEST_SKIP() << "NCCL cannot tell; the ranks' agreement on the program rules it out";
  onAll([](Rank &self) {
    EXPECT_THAT([&] { gather(self, self.all(), {transferOf(self, 16 + self.rank)}); },
                failsWith<CommunicationError>("issued a different collective"));
  });
}

TEST(HostFaults, ADeadRankIsNamedThroughRankZeroInAnExchange) {
  onRanks(Link::SharedMemory, 3, [](Rank &self) {
    if (self.rank == 2)
      dieOnPurpose();
    EXPECT_THAT([&] { self.communicator().exchange(""); }, failsWith<CommunicationError>("rank 2 died"));
  });
}

TEST(HostFaults, TheRankThatHoldsUpAWaitingOneIsNamed) {
  const auto test = [](Rank &self) {
    const auto blamesRankTwo = failsWith<CommunicationError>("rank 2 did not answer");
    // Rank 0 is the first to give up. It waits for rank 1, which waits for rank 2.
    std::this_thread::sleep_for(std::chrono::milliseconds(self.rank == 2 ? 3000 : self.rank * 200));
    if (self.rank == 0) {
      EXPECT_THAT([&] { self.communicator().exchange(""); }, blamesRankTwo);
    } else if (self.rank == 1) {
      EXPECT_THAT([&] { gather(self, {1, 1, 2}, {transferOf(self, 16)}); }, blamesRankTwo);
    }
  };
  onRanks(Link::SharedMemory, 3, test, 1);
}

TEST(HostFaults, ARankThatNeverJoinsIsNoticed) {
  const Job job{.rank = 0, .size = 2, .name = concat("lonely ", ::getpid()), .timeout = std::chrono::milliseconds(200)};
  EXPECT_THAT([&] { joinSharedMemory(job); }, failsWith<CommunicationError>("only 1 of 2 ranks joined"));
}

TEST(Agreement, NamesTheDifferenceOnAllRanksAndLeavesThemInStep) {
  onRanks(Link::SharedMemory, 3, [](Rank &self) {
    const auto refuses = [&](const Intent &intent, const std::string &message) {
      EXPECT_THAT([&] { agree(self.communicator(), intent); }, failsWith<AgreedError>(message));
    };
    const bool isOdd = self.rank == 2;
    refuses({.call = isOdd ? "save" : "step"}, "rank 0 is in step, but rank 2 is in save");
    refuses({.call = "step", .error = isOdd ? "bad \xFF batch" : ""}, "rank 2: bad \xFF batch");
    refuses({.call = "step", .facts = {{"lr", isOdd ? "2" : "1"}}}, "disagree on lr: rank 0 has 1, and rank 2 has 2");
    const auto details = [&] {
      return isOdd ? std::vector<Fact>{{"a", "1"}, {"b", "2"}} : std::vector<Fact>{{"a", "1"}, {"b", "1"}};
    };
    refuses({.call = "step", .facts = {{"hash", isOdd ? "2" : "1"}}, .details = details},
            "disagree on b: rank 0 has 1, and rank 2 has 2");
    refuses({.call = "step", .facts = isOdd ? std::vector<Fact>{{"extra", "3", " here"}} : std::vector<Fact>()},
            "disagree on extra: rank 0 has none, and rank 2 has 3 here");
    EXPECT_EQ(agree(self.communicator(), {.call = "step", .count = self.rank}).count, 2);
  });
}

TEST(Agreement, PassesOnTheCodeOfAnErrorOrAFact) {
  onRanks(Link::SharedMemory, 2, [](Rank &self) {
    const auto hasCode = [](fsdpc_error_code code) {
      return testing::Throws<AgreedError>(testing::Property(&Error::code, code));
    };
    const auto failOnOneRank = [&] {
      if (self.rank == 1)
        throw Error(FSDPC_CODE_TIED_DIMENSIONS, "bad batch");
    };
    EXPECT_THAT([&] { runTogether(self.communicator(), "step", failOnOneRank); }, hasCode(FSDPC_CODE_TIED_DIMENSIONS));
    const auto comparing = [&](const std::vector<Fact> &facts) {
      return [&self, facts] { agree(self.communicator(), {.call = "step", .facts = facts}); };
    };
    const Fact number{"a number", concat(self.rank), "", FSDPC_CODE_OTHER_NUMBER};
    EXPECT_THAT(comparing({{"the program", "1"}, number}), hasCode(FSDPC_CODE_OTHER_NUMBER));
    EXPECT_THAT(comparing({{"the program", concat(self.rank)}, number}), hasCode(FSDPC_CODE_DISAGREEMENT));
  });
}

TEST(Agreement, APatternNeedsEveryRank) {
  onRanks(Link::SharedMemory, 2, [](Rank &self) {
    const auto patternOf = [&](int64_t count, uint64_t pattern) {
      return agree(self.communicator(), {.call = "step", .count = count, .pattern = pattern}).pattern;
    };
    const uint64_t first = patternOf(1, self.rank + 1);
    EXPECT_NE(first, 0);
    EXPECT_EQ(patternOf(1, self.rank + 1), first);
    EXPECT_NE(patternOf(1, 1), first);
    EXPECT_EQ(patternOf(1, self.rank), 0);
    EXPECT_EQ(patternOf(self.rank + 1, 1), 0);
  });
}

} // namespace
} // namespace fsdpc
