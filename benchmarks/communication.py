"""Step time and bytes on the wire beside bf16 DTensor TP and FSDP2, on loopback and over a slow link."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from distributed import linear_pair, parallel_steps
from distributed.two_ranks import on_two_ranks
from harness import processes
from harness.timing import ROOT, Row, machine, table

TWO_NODES = [str(ROOT / "benchmarks/two_nodes.sh"), "1gbit"]
TRAINER = ["device=cpu", "parallel.tp=2", "train.steps=10", "eval.every=0", "debug.config=none"]
# Headers and acknowledgements add a little to what the collectives send.
TOLERANCE = 0.05


def why_no_link() -> str:
    """Empty if this user may make the namespaces, and the kernel has veth and tbf."""
    probe = subprocess.run([*TWO_NODES, "true"], capture_output=True, text=True, timeout=30)
    return " ".join(probe.stderr.split()) or f"exit status {probe.returncode}" if probe.returncode else ""


def _multinode(folder: Path, *arguments: str, **variables: str) -> None:
    command, log = [*TWO_NODES, str(ROOT / "launch/multinode.sh"), *arguments], folder / "nodes.log"
    if problem := processes.run(command, log, 300, PYTHON=sys.executable, OMP_NUM_THREADS="1", **variables):
        sys.exit(f"{log.read_text()}\nmultinode.sh in two namespaces: {problem}")


def _over_the_link(size: str) -> tuple[Row, list[float]]:
    """What `parallel_steps.measure` found, and the trainer's losses."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _multinode(folder, size, str(folder / "steps.json"), MODULE=parallel_steps.__name__)
        _multinode(folder, *TRAINER, f"out_dir={folder / 'run'}")
        records = (folder / "run/metrics.jsonl").read_text().splitlines()
        return json.loads((folder / "steps.json").read_text()), [json.loads(line)["loss"] for line in records]


def step_rows(traffic: dict[str, Row], seconds: dict[str, dict[str, float]]) -> list[Row]:
    rows, baselines = [], {}
    for name, sent in traffic.items():
        layout, contender = name.split(": ")
        base = baselines.setdefault(layout, name)
        rows.append(
            {
                "layout": layout,
                "contender": contender,
            }
            | {
                f"MB, {key}": f"{sent[key] / 1e6:.2f} ({sent[key] / traffic[base][key]:.2f})"
                for key in ("counted", "interface")
            }
            | {
                f"ms, {link}": f"{times[name] * 1e3:.0f} ({times[name] / times[base]:.2f})"
                for link, times in seconds.items()
            }
        )
    return rows


def _counter_check(traffic: dict[str, Row]) -> str:
    excess = [sent["interface"] / sent["gloo"] - 1 for sent in traffic.values()]
    agrees = max(map(abs, excess)) <= TOLERANCE
    return (
        "Counted bytes are the fewest that each collective needs. gloo runs a reduce-scatter as an "
        "all-reduce, and so sends its bytes twice, which favours the options that use an all-to-all in its "
        "place. With that, the "
        f"interface's counter {'agrees with' if agrees else '**differs from**'} the count: "
        f"{min(excess):+.1%} to {max(excess):+.1%}, headers included."
    )


def _steps(size: str) -> list[str]:
    found = on_two_ranks(parallel_steps.measure, size, "lo")
    shape, batch, length = parallel_steps.SIZES[size]
    cost, traffic, seconds = found["bf16 matmul"], found["bytes"], found["seconds"]
    notes = [
        f"Forward, backward and SGD for one Llama layer: hidden size {shape.hidden}, {batch} x {length} "
        "tokens, one thread a rank. Bytes are those that one rank sends. In brackets is the ratio to PyTorch "
        "in bf16. "
        f"A bf16 matmul takes {cost:.2f} of fp32's time here, so the bf16 contenders multiply in "
        f"{'fp32' if cost > 1 else 'bf16'}. FP8 is emulated: it is decoded, and multiplied in fp32."
    ]
    if reason := why_no_link():
        notes.append(f"**No slow link was measured**, for lack of namespaces, veth or tbf: `{reason}`")
    else:
        linked, losses = _over_the_link(size)
        traffic, seconds = linked["bytes"], seconds | linked["seconds"]
        notes.append(
            "The links join two network namespaces, and `launch/multinode.sh` started their ranks. It also "
            f"ran the trainer there at TP=2: loss {losses[0]:.2f} to {losses[-1]:.2f} in {len(losses)} steps."
        )
    return [*notes, table(step_rows(traffic, seconds)), _counter_check(traffic)]


def _pair() -> tuple[list[Row], list[Row]]:
    return linear_pair.pair_bytes(), linear_pair.reduce_scatter_errors()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--toy", action="store_true", help="a tiny layer and one round: the times mean nothing"
    )
    steps = _steps("toy" if parser.parse_args().toy else "full")
    sent, errors = on_two_ranks(_pair)
    parts = [
        *steps,
        "Bytes that a column + row pair sends under SP, amax and scales included, against bf16 Megatron's "
        f"five collectives: {linear_pair.TOKENS} tokens, hidden size {linear_pair.HIDDEN}.",
        table(sent),
        "The reduce-scatter's error, as a ratio of norms, for normal values under current scaling.",
        table(errors),
    ]
    print(table([machine("cpu")]), *parts, sep="\n\n")


if __name__ == "__main__":
    main()
