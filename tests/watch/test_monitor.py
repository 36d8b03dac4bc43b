"""The monitor on written logs: what NCCL and races produce, without needing either."""

import random
import subprocess
import sys

import pytest

from parcheck.watch import log
from parcheck.watch.analysis import nccl
from parcheck.watch.log import Call
from parcheck.watch.monitor import Monitor

END = log.encode("end", False)
OPS = ("send", "recv")


def call(op="all_reduce", group="0", ranks=(0, 1), **fields):
    fields = {"dtype": "float32", "shapes": ((4,),), "site": "model.py:7"} | fields
    return log.encode_call(Call(op, group, ranks, **fields))


def queued(op="all_reduce", stream=0, **fields):
    return call(op, stream=stream, **fields)


def still(calls=(), channel=(), in_torch=False, in_operation=False):
    return log.encode("still", calls, channel, in_torch, in_operation)


def watch(*logs, beats=()):
    """Feed each rank's log, then let the ranks beat for long enough to confirm anything."""
    monitor = Monitor(None, len(logs))
    for rank, events in enumerate(logs):
        monitor.feed(rank, b"".join(events))
    for _ in range(50):
        for rank, beat in enumerate(beats):
            monitor.feed(rank, beat or b"")
        monitor.finding()
    return monitor


def cause(*logs, beats=()):
    finding = watch(*logs, beats=beats).finding()
    return finding and finding.cause


def doubts(*logs):
    return [each.note for each in watch(*logs).doubts() if each.verdict == "weak"]


def test_a_receive_from_any_rank_leaves_a_doubt():
    assert not doubts([call("send", peer=1), END], [call("recv", peer=0), END])
    (doubt,) = doubts([call("send", peer=1), END], [call("recv"), END])
    assert "names no source" in doubt and "model.py:7" in doubt


def test_too_many_signals_to_follow_leave_a_doubt():
    assert doubts([log.encode("blind", log.TOO_MANY_MOMENTS), END], [END]) == [log.TOO_MANY_MOMENTS]


def test_calls_after_a_refused_one_leave_a_doubt():
    refused = [call(), call(), log.encode("refused", 1)]
    assert not doubts([*refused, END], [*refused, END])
    (doubt,) = doubts([*refused, call(), END], [*refused, call(reduce="MAX"), END])
    assert "refused the all_reduce" in doubt


def test_messages_that_are_not_held_to_nccls_rules_leave_a_doubt(monkeypatch):
    monkeypatch.setattr(nccl, "STEPS_REPLAYED", 8)
    sums = [call(communicator="group")] * 5
    send, receive = (call(op, peer=1 - at, communicator="pair") for at, op in enumerate(OPS))
    assert not doubts([*sums, END], [*sums, END])
    assert not doubts([send, END], [receive, END])
    (doubt,) = doubts([*sums, send, END], [*sums, receive, END])
    assert "first 4 calls" in doubt


def test_the_monitor_loads_no_torch():
    code = "import sys, parcheck.watch.monitor; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_log_may_arrive_in_any_pieces():
    monitor = Monitor(None, 2)
    for rank, reduce in enumerate(["SUM", "MAX"]):
        for byte in call() + call(reduce=reduce):
            monitor.feed(rank, bytes([byte]))
    assert "reduce op of collective 2" in monitor.finding().message


def test_a_new_test_starts_from_nothing(tmp_path):
    monitor = Monitor(tmp_path, 2)
    for size in (1, 20_000):  # the larger log is cut back
        with open(tmp_path / "calls0.log", "ab") as file:
            file.write(call() * size + END)
        assert monitor.recent(0)
        monitor.begin()
        assert monitor.recent(0) == []
    assert (tmp_path / "calls0.log").stat().st_size == 0
    monitor.close()


def test_ranks_that_agree_are_shown_as_one():
    four = (0, 1, 2, 3)
    logs = [[call(ranks=four)], [call(ranks=four)], [call(ranks=four, dtype="int64")], []]
    lines = watch(*logs).finding().message.splitlines()
    assert [line.split("  ")[1].strip() for line in lines[1:4]] == [
        "ranks 0, 1",
        "rank 2",
        "rank 3",
    ]


def test_recent_calls_carry_their_numbers_in_the_group():
    monitor = watch([call()] * 21, [*[call()] * 20, END])
    ahead, behind = monitor.pairings(0), monitor.pairings(1)
    assert len(ahead) == len(monitor.recent(0))
    assert [(each.number, each.absent) for each in ahead[-2:]] == [(20, []), (21, [1])]
    assert behind[-1] == ahead[-2]


def test_dims_of_one_do_not_matter():
    assert cause([call(shapes=((),))], [call(shapes=((1, 1),))]) is None


def test_a_chain_that_ends_at_a_running_rank_is_no_deadlock():
    three = (0, 1, 2)
    logs = [[call("recv", ranks=three, peer=1)], [call("recv", ranks=three, peer=2)], []]
    assert cause(*logs, beats=[still([0]), still([0]), None]) is None
    assert cause(*logs, beats=[still([0]), still([0]), still(in_torch=True)]) is None
    assert cause(*logs, beats=[still([0]), still([0]), still(channel=[0])]) == "deadlock"


def test_a_stale_word_of_waiting_proves_nothing():
    assert cause([still(channel=[1])], [END]) is None
    assert cause([], [END], beats=[still(channel=[1])]) == "deadlock"


def test_a_long_transfer_is_no_deadlock():
    assert cause([], [], beats=[still(channel=[1]), still(channel=[0])]) is None
    assert cause([call()], [call()], beats=[still([0]), still([0])]) is None


def test_a_receive_from_anyone_needs_only_one_live_rank():
    logs = [[call("recv", ranks=(0, 1, 2))], [END]]
    assert cause(*logs, [], beats=[still([0])]) is None
    assert cause(*logs, [END], beats=[still([0])]) == "deadlock"


def test_waiting_for_a_rank_that_failed_is_a_consequence():
    monitor = watch([call()], [log.encode("end", True)], beats=[still([0])])
    assert monitor.finding() is None
    assert not monitor.in_step()


def test_in_step_after_a_failure():
    failed = [call(), log.encode("end", True)]
    assert watch(failed, failed).in_step()
    assert not watch(failed, [*failed, log.encode("late")]).in_step()
    assert not watch(failed, [log.encode("dropped"), *failed]).in_step()


def test_streams_that_wait_for_each_other_though_both_hosts_ran_on():
    a, b = queued(group="1"), queued(group="2")
    assert cause([a, b, END], [a, b, END]) is None
    assert "rank 0 -> rank 1 -> rank 0" in watch([a, b, END], [b, a, END]).finding().message


def test_sends_that_face_each_other_and_break_the_backend():
    broke = [log.encode("broke", 0), log.encode("end", True)]
    sends = [[queued("send", peer=1 - rank), *broke] for rank in range(2)]
    assert cause(*sends) == "deadlock"
    paired = watch(sends[0], [queued("recv", peer=0), *broke])
    assert paired.finding() is None and not paired.in_step()


def test_other_streams_and_async_calls_may_take_any_order():
    a, b = queued(group="1", stream=5), queued(group="2", stream=6)
    assert cause([a, b, END], [b, a, END]) is None
    a, b = queued(group="1", waiting="async"), queued(group="2", waiting="async")
    waits = [log.encode("wait", 0, 0), log.encode("wait", 1, 0)]
    assert cause([a, b, *waits, END], [b, a, *waits, END]) is None
    assert cause([a, waits[0], b, END], [b, waits[0], a, END]) == "deadlock"


def test_a_finished_host_whose_stream_waits_for_a_slow_rank():
    slow, fast = queued(group="1", ranks=(1, 2)), queued(group="2", ranks=(0, 1))
    assert cause([fast, END], [slow, fast, END], [], beats=[None, None, still()]) is None


def test_a_host_that_blocks_in_a_later_synchronisation():
    assert cause([queued()], [], beats=[still(), None]) is None
    assert cause([queued()], [], beats=[still(), still(channel=[0])]) == "deadlock"


def test_a_slow_host_after_a_queued_send_is_not_waiting():
    logs = [[queued("send", peer=1, communicator="pair")], [call("barrier", group="1")]]
    assert cause(*logs, beats=[still(), still([0])]) is None
    assert cause(*logs, beats=[still(in_torch=True), still([0])]) is None
    assert cause(*logs, beats=[still(in_operation=True), still([0])]) == "deadlock"


def message(op, peer, batch=0, ranks=(0, 1), **fields):
    """As gloo runs it. With `stream`, as NCCL does."""
    fields = {"waiting": "async", "communicator": "group" if batch else "pair"} | fields
    return call(op, ranks=ranks, peer=peer, batch=batch, **fields)


def test_a_batched_send_never_meets_a_plain_receive_under_nccl():
    logs = [[message("send", 1, 1, stream=0)], [message("recv", 0, stream=0, waiting="blocking")]]
    finding = watch(*logs, beats=[still(in_torch=True), still([0])]).finding()
    assert "batch both or neither" in finding.message


def test_a_communicator_runs_one_call_or_one_batch_at_a_time():
    def exchange(batches):
        return [
            [message(op, 1 - rank, at, stream=0) for op, at in zip(OPS, batches, strict=True)]
            for rank in range(2)
        ]

    assert cause(*exchange([1, 2])) is None
    for batches in ([0, 0], [1, 1]):
        assert "one call at a time" in watch(*exchange(batches)).finding().message


def test_a_ring_whose_hosts_each_block_to_connect():
    logs = [[message("send", (rank + 1) % 3, ranks=(0, 1, 2), stream=0)] for rank in range(3)]
    assert "first call" in watch(*logs, beats=[still([0])] * 3).finding().message
    assert cause(*logs, beats=[still([0]), still([0]), None]) is None


def warnings(*logs):
    monitor = watch(*[[*events, END] for events in logs])
    assert monitor.finding() is None
    return monitor.warnings()


def ring(world, batches=(0, 0), swapped=()):
    logs = []
    for rank in range(world):
        peers = {"send": (rank + 1) % world, "recv": (rank - 1) % world}
        ops = zip(OPS[:: -1 if rank in swapped else 1], batches, strict=True)
        logs.append([message(op, peers[op], at, tuple(range(world))) for op, at in ops])
        logs[-1] += [log.encode("wait", number, None) for number in range(2)]
    return logs


@pytest.mark.parametrize("world", [2, 3, 4])
def test_a_ring_that_works_on_gloo_is_held_to_nccls_rules(world):
    (warning,) = warnings(*ring(world))
    assert "cannot under NCCL: ranks wait for each other" in warning and "model.py:7" in warning
    assert ("one call at a time" if world == 2 else "first call") in warning
    assert warnings(*ring(world, batches=(1, 2))) == []
    assert warnings(*ring(world, swapped=range(0, world, 2))) == []


def test_a_first_batch_needs_the_whole_group():
    three, fresh = (0, 1, 2), log.encode("unconnected", "0")
    pair = [message("send", 1, 1, three)], [message("recv", 0, 1, three)], []
    assert warnings(*pair) == []
    assert "needs all its members" in warnings(*[[fresh, *events] for events in pair])[0]
    barrier = call("barrier", ranks=three, communicator="group")
    assert warnings(*[[fresh, barrier, *events] for events in pair]) == []


def test_ranks_that_connect_inside_their_first_batched_send():
    logs = [[queued("send", peer=1 - rank, waiting="async")] for rank in range(2)]
    assert cause(*logs, beats=[still(in_torch=True)] * 2) is None


@pytest.mark.parametrize("seed", range(20))
def test_a_program_with_one_global_order_never_alarms(seed):
    rng, world = random.Random(seed), 4
    logs, counts = [[] for _ in range(world)], [0] * world
    for _ in range(60):
        ranks = tuple(sorted(rng.sample(range(world), rng.randint(2, world))))
        fields = {"group": str(ranks), "ranks": ranks, "shapes": ((rng.randint(2, 9),),)}
        source, target = rng.sample(ranks, 2)
        parts = rng.choice(
            [
                dict.fromkeys(ranks, ("all_reduce", None)),
                {source: ("send", target), target: ("recv", source)},
            ]
        )
        fields["communicator"] = rng.choice(["group", "pair"]) if parts[source][1] else "group"
        for rank, (op, peer) in parts.items():
            waiting = rng.choice(["blocking", "async", "unseen"])
            logs[rank].append(queued(op, rng.randrange(2), peer=peer, waiting=waiting, **fields))
            if waiting == "async":
                logs[rank].append(log.encode("wait", counts[rank], rng.randrange(2)))
            counts[rank] += 1

    monitor, pending = Monitor(None, world), [[*events, END] for events in logs]
    while any(pending):
        rank = rng.choice([rank for rank in range(world) if pending[rank]])
        monitor.feed(rank, pending[rank].pop(0))
        assert [monitor.finding() for _ in range(5)] == [None] * 5
    assert monitor.in_step()
