#include "runtime/comm/Job.h"
#include "test/runtime/Helpers.h"

#include <c10/util/ScopeExit.h>

#include <map>

namespace fsdpc {
namespace {

using Variables = std::map<std::string, std::string>;

std::optional<Job> jobWith(Variables variables, const Variables &more = {}) {
  variables.insert(more.begin(), more.end());
  for (const auto &[name, value] : variables)
    ::setenv(name.c_str(), value.c_str(), 1);
  const auto unset = c10::make_scope_exit([&] {
    for (const auto &[name, value] : variables)
      ::unsetenv(name.c_str());
  });
  return Job::fromEnvironment();
}

TEST(Job, TorchrunsRanksAreSpreadUnlessTheyAreKnownToShareAHost) {
  const Variables torchrun = {{"RANK", "1"}, {"WORLD_SIZE", "4"}, {"MASTER_PORT", "1234"}};
  EXPECT_FALSE(jobWith(torchrun)->mayBeSpread);
  EXPECT_FALSE(jobWith(torchrun, {{"MASTER_ADDR", "localhost"}})->mayBeSpread);
  EXPECT_FALSE(jobWith(torchrun, {{"MASTER_ADDR", "head"}, {"LOCAL_WORLD_SIZE", "4"}})->mayBeSpread);
  EXPECT_TRUE(jobWith(torchrun, {{"MASTER_ADDR", "head"}})->mayBeSpread);
  EXPECT_EQ(jobWith(torchrun, {{"MASTER_ADDR", "head"}, {"LOCAL_WORLD_SIZE", "2"}})->masterPort, 1234);
  EXPECT_THAT([&] { jobWith(torchrun, {{"LOCAL_WORLD_SIZE", "2"}}); }, failsWith("MASTER_ADDR does not name"));
  EXPECT_THAT([&] { jobWith({{"MASTER_PORT", "70000"}, {"MASTER_ADDR", "head"}}, torchrun); }, failsWith("is no port"));
}

TEST(Job, MpirunNeedsAMasterOnlyAcrossHosts) {
  const Variables mpich = {{"PMI_RANK", "2"}, {"PMI_SIZE", "3"}};
  EXPECT_EQ(jobWith(mpich, {{"MPI_LOCALNRANKS", "3"}})->rank, 2);
  EXPECT_THAT([&] { jobWith(mpich, {{"MPI_LOCALNRANKS", "1"}}); }, failsWith("-genv MASTER_ADDR"));
  const Variables open = {
      {"OMPI_COMM_WORLD_RANK", "1"}, {"OMPI_COMM_WORLD_SIZE", "4"}, {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}};
  EXPECT_THAT([&] { jobWith(open); }, failsWith("-x MASTER_ADDR=HOST"));
  EXPECT_EQ(jobWith(open, {{"MASTER_ADDR", "head"}})->masterPort, 29500);
}

TEST(Job, OnlyAStepOfSeveralTasksIsSlurmsJob) {
  const Variables batch = {{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}, {"SLURM_JOB_ID", "41"}};
  EXPECT_FALSE(jobWith(batch));
  EXPECT_FALSE(jobWith(batch, {{"SLURM_STEP_NUM_TASKS", "1"}}));
  Variables step = {
      {"SLURM_STEP_NUM_TASKS", "8"}, {"SLURM_STEP_NUM_NODES", "2"}, {"SLURM_STEP_NODELIST", "gpu[07-08]"}};
  const Job first = *jobWith(batch, step);
  EXPECT_EQ(first.masterAddress, "gpu07");
  step["SLURM_STEP_ID"] = "1";
  EXPECT_NE(jobWith(batch, step)->masterPort, first.masterPort);
  step.insert({{"RANK", "0"}, {"WORLD_SIZE", "1"}});
  EXPECT_EQ(jobWith(batch, step)->size, 1);
}

TEST(Job, ReadsSlurmsHostLists) {
  for (const auto &[list, first] :
       Variables{{"a", "a"}, {"a-1,b", "a-1"}, {"n[3,5-7],m1", "n3"}, {"r[1-2]n[08]-ib", "r1n08-ib"}, {"n[", "n"}})
    EXPECT_EQ(firstHostIn(list), first);
}

} // namespace
} // namespace fsdpc
