// A rank that fails or stalls ends the others, by name.
#include "graft/runtime/ranks/group.h"

#include "graft/tests/support/devices.h"

namespace graft::ranks {
namespace {

using test::Must;
using ::testing::ElementsAre;

class GroupTest : public testing::Test {
 protected:
  absl::Status Run(const std::function<absl::Status(Rank&)>& work,
                   bool changes_state = true) {
    return group_.Run(
        {"a test", nullptr, changes_state},
        [&](size_t local, std::string&) { return work(group_.rank(local)); });
  }

  static absl::Status Meet(Rank& rank) {
    return rank.Exchange("a meeting", "").status();
  }

  static void Sleep(double seconds) {
    std::this_thread::sleep_for(Seconds(seconds));
  }

  const std::shared_ptr<Device> device_ = Must(OpenDevices("3xcpu", {1}));
  Group& group_ = *Group::Of(*device_);
};

TEST_F(GroupTest, CollectivesKeepTheOrderOfTheRanks) {
  EXPECT_OK(Run([](Rank& rank) {
    std::array<int32_t, 2> own = {rank.number(), INT32_MAX};
    std::array<int32_t, 6> all = {};
    const TensorRef data = TensorRef::Dense(own.data(), DType::kI32, {2});
    EXPECT_OK(rank.collectives().AllGather(data, all.data(), nullptr));
    EXPECT_THAT(all, ElementsAre(0, INT32_MAX, 1, INT32_MAX, 2, INT32_MAX));
    EXPECT_OK(rank.collectives().AllReduce(data, nullptr));
    EXPECT_THAT(own, ElementsAre(3, INT32_MAX - 2));
    return absl::OkStatus();
  }));
}

TEST_F(GroupTest, NoRankQueuesACollectiveBeforeAllAreAboutTo) {
  std::atomic<int> arrived = 0;
  EXPECT_OK(Run([&](Rank& rank) -> absl::Status {
    for (int round = 1; round <= 3; ++round) {
      if (rank.number() == round - 1) Sleep(0.02);
      ++arrived;
      GRAFT_RETURN_IF_ERROR(rank.QueueTogether(2, [&] {
        EXPECT_EQ(arrived, 3 * round);
        return absl::OkStatus();
      }));
    }
    return absl::OkStatus();
  }));
}

TEST_F(GroupTest, NoRankGoesOnBeforeAllHaveQueuedACollective) {
  std::atomic<int> queued = 0;
  EXPECT_OK(Run([&](Rank& rank) -> absl::Status {
    // The others replay a recording of three.
    const int each = rank.number() == 1 ? 1 : 3;
    for (int done = 0; done < 3; done += each) {
      GRAFT_RETURN_IF_ERROR(rank.QueueTogether(each, [&] {
        if (each == 1) Sleep(0.02);
        queued += each;
        return absl::OkStatus();
      }));
    }
    EXPECT_EQ(queued, 9);
    return absl::OkStatus();
  }));
}

TEST_F(GroupTest, ARankThatFailsFreesThoseThatWaitToQueue) {
  EXPECT_ERROR(Run([](Rank& rank) -> absl::Status {
                 if (rank.number() == 1) return Internal("no luck");
                 return rank.QueueTogether(1, [] {
                   ADD_FAILURE() << "it could never end";
                   return absl::OkStatus();
                 });
               }),
               "rank 1 failed: no luck");
}

TEST_F(GroupTest, AnErrorThatAllMeetBreaksNothing) {
  EXPECT_EQ(Run([](Rank&) { return OutOfRange("too long"); }),
            OutOfRange("too long"));
  const auto overflow = [](Rank& rank) {
    return rank.number() == 1 ? OutOfRange("overflow") : absl::OkStatus();
  };
  EXPECT_EQ(Run(overflow, false), OutOfRange("rank 1 failed: overflow"));
  EXPECT_OK(Run(Meet));
  EXPECT_ERROR(Run(overflow), "rank 1 failed: overflow");
  EXPECT_ERROR(Run(Meet), "rank 1 failed: overflow");
}

TEST_F(GroupTest, ARankThatFailsEndsThoseThatWait) {
  EXPECT_ERROR(Run([](Rank& rank) {
                 return rank.number() == 2 ? Internal("no luck") : Meet(rank);
               }),
               "rank 2 failed: no luck");
}

TEST_F(GroupTest, ARankThatThrowsEndsThoseThatWait) {
  EXPECT_ERROR(Run([](Rank& rank) {
                 return rank.number() == 1 ? throw std::bad_alloc()
                                           : Meet(rank);
               }),
               "rank 1 failed: std::bad_alloc");
}

// As those do that wait on a GPU.
TEST_F(GroupTest, TheRankThatIsBehindIsNamed) {
  EXPECT_ERROR(Run([](Rank& rank) {
                 if (rank.number() != 1) rank.Advance();
                 while (rank.status().ok()) Sleep(0.01);
                 return absl::OkStatus();
               }),
               "rank 1 stalled for 1 seconds");
}

TEST_F(GroupTest, SlowWorkAndSlowCallersAreNoStall) {
  EXPECT_OK(Run([](Rank& rank) {
    for (int i = 0; i < 15 && rank.number() == 2; ++i, Sleep(0.1))
      rank.Advance();
    EXPECT_OK(Meet(rank));
    if (rank.number() == 0) {
      rank.link().Become(Activity::kExcused);
      Sleep(1.5);
    }
    return Meet(rank);
  }));
}

TEST_F(GroupTest, RanksThatDisagreeAreStopped) {
  EXPECT_ERROR(group_.Run({"a step"},
                          [](size_t local, std::string& outcome) {
                            outcome = local == 2 ? "7" : "8";
                            return absl::OkStatus();
                          }),
               "ranks 0 and 2 got different results from a step");
}

TEST_F(GroupTest, RanksOutOfStepAreStopped) {
  EXPECT_ERROR(Run([](Rank& rank) {
                 return rank.number() == 1 ? rank.Exchange("lunch", "").status()
                                           : Meet(rank);
               }),
               "rank 1 is at lunch, but rank 0 is at a meeting");
}

TEST(DeviceListTest, ItTakesNumbersNamesAndCounts) {
  EXPECT_THAT(Must(DeviceNames("0, cuda:3,2xcpu")),
              ElementsAre("cuda:0", "cuda:3", "cpu", "cpu"));
  for (const char* list : {"", "0,,1", "cpu,", "0xcpu", "257xcpu", "2x"})
    EXPECT_ERROR(DeviceNames(list), "is not a list of 1 to 256 devices");
  EXPECT_ERROR(OpenDevices("cpu,tpu"), "\"tpu\" is not auto, cpu");
  EXPECT_ERROR(OpenDevices("2xcpu", {-1}), "must be from 0.1 to 1000000");
  EXPECT_EQ(PlaceOf(*Must(OpenDevices("cpu"))).ranks, 1);
}

}  // namespace
}  // namespace graft::ranks
