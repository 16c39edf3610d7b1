// What every communicator must do, on real processes.

#include "runtime/comm/Agreement.h"
#include "runtime/comm/SharedMemoryCommunicator.h"
#include "runtime/cpu/CpuDevice.h"
#include "runtime/train/Launcher.h"
#include "test/runtime/Helpers.h"

#include <thread>

namespace fsdpc {
namespace {

// More than two of the chunks in which sums are taken, and a multiple of nothing.
constexpr int64_t kShardElements = 70001;

/// One rank, with registered memory for a shard followed by a whole segment.
struct Rank {
  explicit Rank(const Job &job) : communicator(joinSharedMemory(job)), rank(job.rank), size(job.size) {
    const int64_t bytes = (size + 1) * kShardElements * sizeof(float);
    memory = device->reserve(bytes);
    memory->commit(0, bytes);
    communicator->registerMemory(*memory);
    shard = {reinterpret_cast<float *>(memory->bytes().data()), kShardElements};
    whole = {shard.data() + kShardElements, static_cast<size_t>(size * kShardElements)};
  }

  Transfer transfer(int64_t elements = kShardElements) const {
    return {reinterpret_cast<std::byte *>(shard.data()), reinterpret_cast<std::byte *>(whole.data()), elements * 4};
  }
  Team all() const { return {0, 1, size}; }
  void wait(Stream &stream) const { device->stream(FSDPC_STREAM_COMPUTE).wait(stream.record()); }
  void gather(int64_t elements = kShardElements) const {
    communicator->allGather(gathers, all(), {transfer(elements)});
    wait(gathers);
  }

  std::unique_ptr<Communicator> communicator;
  std::unique_ptr<Device> device = makeCpuDevice();
  Stream &gathers = device->stream(FSDPC_STREAM_GATHER);
  Stream &reductions = device->stream(FSDPC_STREAM_REDUCE);
  int rank;
  int size;
  std::unique_ptr<Memory> memory;
  std::span<float> shard;
  std::span<float> whole;
};

void onRanks(int size, const std::function<void(Rank &)> &test, double timeoutSeconds = 60) {
  const int status = launchRanks(size, [&](Job job) {
    job.timeout = std::chrono::duration<double>(timeoutSeconds);
    EXPECT_NO_THROW({
      Rank rank(job);
      test(rank);
    });
    std::ignore = std::fflush(stdout);
    return testing::Test::HasFailure() ? 1 : 0;
  });
  EXPECT_EQ(status, 0);
}

/// Of very different magnitudes, so that another order of summation gives other bits.
float valueAt(int rank, int64_t index) {
  return std::ldexp(1.0F + (0.1F * static_cast<float>(index % 97)), (rank * 7) % 11);
}

class CommunicatorTest : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Ranks, CommunicatorTest, testing::Values(1, 2, 3));

TEST_P(CommunicatorTest, GathersShardsInRankOrder) {
  onRanks(GetParam(), [](Rank &self) {
    // A rank may change its shard as soon as its own gather is over.
    for (int round = 0; round < 20; ++round) {
      for (int64_t index = 0; index < kShardElements; ++index)
        self.shard[index] = valueAt(self.rank, index + round);
      self.gather();
      for (int64_t index = 0; index < std::ssize(self.whole); ++index)
        ASSERT_EQ(self.whole[index], valueAt(index / kShardElements, (index % kShardElements) + round));
    }
  });
}

TEST_P(CommunicatorTest, ReducesFromRankZeroUpwardsAndAccumulates) {
  onRanks(GetParam(), [](Rank &self) {
    for (int64_t index = 0; index < std::ssize(self.whole); ++index)
      self.whole[index] = valueAt(self.rank, index);
    std::ranges::fill(self.shard, NAN);
    for (const bool accumulate : {false, true}) {
      self.communicator->reduceScatter(self.reductions, self.all(), {self.transfer()}, accumulate);
      self.wait(self.reductions);
      for (int64_t index = 0; index < kShardElements; ++index) {
        float sum = 0;
        for (int rank = 0; rank < self.size; ++rank)
          sum += valueAt(rank, (self.rank * kShardElements) + index);
        ASSERT_EQ(self.shard[index], accumulate ? sum + sum : sum);
      }
    }
  });
}

TEST_P(CommunicatorTest, SumsOnEveryRank) {
  onRanks(GetParam(), [](Rank &self) {
    const std::span values(reinterpret_cast<double *>(self.shard.data()), 2);
    values[0] = 1;
    values[1] = self.rank;
    std::array<double, 2> sums = {};
    self.communicator->allReduce(self.reductions, self.all(), values, sums.data());
    self.wait(self.reductions);
    EXPECT_THAT(sums, testing::ElementsAre(self.size, self.size * (self.size - 1) / 2));
  });
}

TEST_P(CommunicatorTest, GathersInPlace) {
  onRanks(GetParam(), [](Rank &self) {
    const std::span own = self.whole.subspan(self.rank * kShardElements, kShardElements);
    std::ranges::fill(own, self.rank + 1);
    Transfer transfer = self.transfer();
    transfer.shard = std::as_writable_bytes(own).data();
    self.communicator->allGather(self.gathers, self.all(), {transfer});
    self.wait(self.gathers);
    for (int64_t index = 0; index < std::ssize(self.whole); ++index)
      ASSERT_EQ(self.whole[index], (index / kShardElements) + 1);
  });
}

TEST_P(CommunicatorTest, BroadcastsUnevenPieces) {
  onRanks(GetParam(), [](Rank &self) {
    std::ranges::fill(self.shard, self.rank + 1);
    const Transfer places = self.transfer();
    self.communicator->broadcast(
        self.gathers, self.all(),
        {{self.size - 1, places.shard + 40, places.whole, 8}, {0, places.shard, places.whole + 8, 4}});
    self.wait(self.gathers);
    EXPECT_THAT(std::vector(self.whole.begin(), self.whole.begin() + 4),
                testing::ElementsAre(self.size, self.size, 1, 0));
  });
}

TEST(CommunicatorTeams, EachTeamSumsInPlaceByItself) {
  onRanks(6, [](Rank &self) {
    const Team team{self.rank % 2, 2, 3};
    for (int64_t index = 0; index < std::ssize(self.whole); ++index)
      self.whole[index] = valueAt(self.rank, index);
    // The first range has fewer elements than the team has members.
    const auto shardOf = [](std::span<float> values) {
      return Transfer{std::as_writable_bytes(values).data(), nullptr, static_cast<int64_t>(values.size_bytes())};
    };
    self.communicator->allReduceInPlace(self.reductions, team,
                                        {shardOf(self.whole.first(2)), shardOf(self.whole.subspan(2))});
    self.wait(self.reductions);
    for (int64_t index = 0; index < std::ssize(self.whole); ++index)
      ASSERT_EQ(self.whole[index],
                valueAt(team.member(0), index) + valueAt(team.member(1), index) + valueAt(team.member(2), index));
  });
}

TEST_P(CommunicatorTest, ExchangesMessagesLargerThanASocketHolds) {
  onRanks(GetParam(), [](Rank &self) {
    const auto messageOf = [](int rank) { return std::string(rank * (1 << 20), static_cast<char>('a' + rank)); };
    const std::vector<std::string> messages = self.communicator->exchange(messageOf(self.rank));
    ASSERT_EQ(messages.size(), self.size);
    for (int rank = 0; rank < self.size; ++rank)
      EXPECT_TRUE(messages[rank] == messageOf(rank));
  });
}

TEST(CommunicatorFaults, ADeadRankIsNamedAtTheWait) {
  for (const int victim : {0, 2}) {
    onRanks(3, [&](Rank &self) {
      if (self.rank == victim)
        ::_exit(0);
      EXPECT_THAT([&] { self.gather(); },
                  failsWith<CommunicationError>(concat("rank ", victim, " died or left the job, so an all-gather")));
      EXPECT_THAT([&] { self.communicator->exchange(""); },
                  failsWith<CommunicationError>(concat("rank ", victim, " died")));
    });
  }
}

TEST(CommunicatorFaults, ADeadRankIsNamedThroughRankZeroInAnExchange) {
  onRanks(3, [](Rank &self) {
    if (self.rank == 2)
      ::_exit(0);
    EXPECT_THAT([&] { self.communicator->exchange(""); }, failsWith<CommunicationError>("rank 2 died"));
  });
}

TEST(CommunicatorFaults, ASilentRankEndsTheWait) {
  constexpr double kTimeoutSeconds = 1;
  const auto test = [](Rank &self) {
    if (self.rank == 1)
      std::this_thread::sleep_for(std::chrono::duration<double>(3 * kTimeoutSeconds));
    else
      EXPECT_THAT([&] { self.gather(); }, failsWith<CommunicationError>("rank 1 did not answer within 1 s"));
  };
  onRanks(2, test, kTimeoutSeconds);
}

TEST(CommunicatorFaults, DifferentCollectivesAreAnErrorAndNotGarbage) {
  onRanks(2, [](Rank &self) {
    EXPECT_THAT([&] { self.gather(16 + self.rank); }, failsWith<CommunicationError>("issued a different collective"));
  });
}

TEST(CommunicatorFaults, ARankThatNeverJoinsIsNoticed) {
  const Job job{.rank = 0, .size = 2, .name = concat("lonely ", ::getpid()), .timeout = std::chrono::milliseconds(200)};
  EXPECT_THAT([&] { joinSharedMemory(job); }, failsWith<CommunicationError>("only 1 of 2 ranks joined"));
}

TEST(Agreement, NamesTheDifferenceOnAllRanksAndLeavesThemInStep) {
  onRanks(3, [](Rank &self) {
    const auto refuses = [&](const Intent &intent, const std::string &message) {
      EXPECT_THAT([&] { agree(*self.communicator, intent); }, failsWith<AgreedError>(message));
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
    EXPECT_EQ(agree(*self.communicator, {.call = "step", .count = self.rank}), 2);
  });
}

} // namespace
} // namespace fsdpc
