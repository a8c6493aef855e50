"""The counts that the CPU benchmarks give, and their machinery."""

import importlib
import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from distfp8.recipe import DelayedScaling

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def benchmark(name):
    with mock.patch.object(sys, "path", [str(BENCHMARKS), *sys.path]):
        return importlib.import_module(name)


def call(module, function, *args):
    return getattr(benchmark(module), function)(*args)


def growth_by_depth(layout):
    growth = benchmark("growth")
    # With so few layers, the update of a long history would be the peak of the memory.
    with mock.patch.object(growth, "RECIPE", DelayedScaling(amax_history_len=2)):
        return [growth.costs(growth.LAYOUTS[layout], depth, 1) for depth in (2, 3, 5)]


@pytest.mark.parametrize(("layout", "scale_collectives"), [(0, 2), (1, 3)], ids=["tp", "fsdp"])
def test_costs_grow_linearly_with_depth_and_collectives_do_not(ranks, layout, scale_collectives):
    for rows in ranks(2).run(growth_by_depth, layout):
        assert [row["delayed-scaling collectives"] for row in rows] == [scale_collectives] * 3
        if layout == 0:
            assert [row["statistics collectives"] for row in rows] == [3] * 3
        for key in {"calls", "logging calls", "KiB"} & rows[0].keys():
            two, three, five = (row[key] for row in rows)
            assert 0 < (five - three) / 2 <= 1.02 * (three - two), key


def test_a_column_and_row_pair_sends_less_than_megatron(ranks):
    for rows in ranks(2).run(call, "distributed.linear_pair", "pair_bytes"):
        ratios = {row["recipe"]: (row["default"], row["FP8 reduce-scatter"]) for row in rows}
        # In bf16 the pair has Megatron's five collectives, which checks the counting.
        assert ratios["FP8 off"][0] == 1
        for name in ("delayed", "current"):
            assert 0.7 <= ratios[name][0] <= 0.71 and 0.5 < ratios[name][1] <= 0.55


def bytes_of_steps():
    steps, wire = benchmark("distributed.parallel_steps"), benchmark("distributed.wire")
    found = {}
    for name, step in steps.contenders("toy").items():
        if "PyTorch" in name or name == "TP: delayed, both":
            with wire.Wire() as counted:
                step()
            found[name] = {
                kind: counted.bytes(kind) for kind in ("all-gather", "reduce-scatter", "all-to-all")
            }
    return found


def test_the_baselines_send_bf16_and_no_more_than_they_must(ranks):
    tokens, hidden, ffn = 2 * 64, 128, 256
    weights = hidden * (4 * hidden + 3 * ffn + 2)
    # Each collective sends half of a tensor, at two bytes an element.
    for found in ranks(2).run(bytes_of_steps):
        activations = 4 * tokens * hidden
        assert list(found["TP: PyTorch DTensor, bf16"].values()) == [activations, activations, 0]
        assert list(found["FSDP2: PyTorch, bf16"].values()) == [2 * weights, weights, 0]
        ours = found["TP: delayed, both"]
        assert ours["reduce-scatter"] == 0
        # Six gathers and four sums, at a byte an element, and their scales.
        assert 1 < sum(ours.values()) / (10 * tokens * hidden / 2) < 1.1


SEND_A_MEGABYTE = """
import os, socket, sys, time
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if os.environ["NODE_RANK"] == "0":
    received = socket.create_server(address).accept()[0].makefile("rb").read()
    counters = open("/proc/net/dev").read().split("veth-bench:")[1].split()
    print(len(received), counters[0], *(name for _, name in socket.if_nameindex()))
else:
    while (connection := socket.socket()).connect_ex(address):
        time.sleep(0.01)
    connection.sendall(bytes(10**6))
"""


def test_two_nodes_share_only_their_link_and_a_failure_ends_both():
    def on_two_nodes(*command):
        arguments = [BENCHMARKS / "two_nodes.sh", "1gbit", *command]
        return subprocess.run(arguments, capture_output=True, text=True, timeout=60)

    if (probe := on_two_nodes("true")).returncode:
        pytest.skip(f"needs user namespaces, veth and tbf: {probe.stderr}")
    received, counted, *interfaces = on_two_nodes(sys.executable, "-c", SEND_A_MEGABYTE).stdout.split()
    assert int(received) == 10**6 <= int(counted) < 1.05e6 and interfaces == ["lo", "veth-bench"]
    assert on_two_nodes("sh", "-c", "test $NODE_RANK = 0 && sleep 600").returncode == 1


def test_bench_keeps_what_each_part_prints_and_goes_on_past_a_failure(monkeypatch, tmp_path):
    bench = benchmark("bench")
    assert all((BENCHMARKS / f"{name}.py").exists() for name in bench.PARTS)
    rows = [{"case": "a, b", "bytes": 42024, "ratio": 0.5}]
    (tmp_path / "growth.py").write_text("raise SystemExit('no memory')")
    (tmp_path / "debugger.py").write_text(
        f"from harness import timing; print('A note.\\n\\n' + timing.table({rows}))"
    )
    monkeypatch.setattr(bench, "FOLDER", tmp_path)
    monkeypatch.setattr(sys, "argv", ["bench", "--out", str(tmp_path), "--only", "debugger", "growth"])
    assert bench.main() == 1
    parts = json.loads((tmp_path / "results.json").read_text())["parts"]
    assert list(parts) == ["growth", "debugger"] and parts["debugger"]["tables"] == [rows]
    text = (tmp_path / "results.md").read_text()
    assert "Failed: exit status 1" in text and "A note." in text and "| a, b | 42,024 | 0.500 |" in text
    assert "no memory" in (tmp_path / "log.txt").read_text()
