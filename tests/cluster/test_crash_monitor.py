from raypath.cluster.crash_monitor import DEATHS, CrashMonitor


def test_only_the_file_that_a_job_keeps_dying_in_is_given_up_and_then_in_every_job():
    crash_monitor = CrashMonitor()
    for _ in range(DEATHS):
        assert crash_monitor.may_start(0)
        assert crash_monitor.may_touch(0, "good")
        assert crash_monitor.may_touch(0, "bad")
    assert crash_monitor.may_start(0)
    assert crash_monitor.may_touch(0, "good")
    assert not crash_monitor.may_touch(0, "bad")
    assert crash_monitor.may_start(1)
    assert not crash_monitor.may_touch(1, "bad")


def test_a_lost_node_that_takes_many_blocks_of_one_slide_does_not_condemn_it():
    crash_monitor = CrashMonitor()
    for job in [*range(10), *range(10)]:
        assert [crash_monitor.may_start(job), crash_monitor.may_touch(job, "slide")] == [True, True]


def test_a_job_that_ended_may_run_again_at_will():
    crash_monitor = CrashMonitor()
    for _ in range(2 * DEATHS):
        assert [crash_monitor.may_start(0), crash_monitor.may_touch(0, "slide")] == [True, True]
        crash_monitor.end(0)


def test_deaths_before_any_file_stop_the_job():
    crash_monitor = CrashMonitor()
    assert [crash_monitor.may_start(0) for _ in range(DEATHS + 1)] == [True] * DEATHS + [False]
