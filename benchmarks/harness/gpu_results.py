"""The results of gpu_check.py, put together from the files that its processes have written so far."""

import importlib.util
import json
import threading
from pathlib import Path

from harness.gpu_targets import summary
from harness.timing import Row, table

RUNNING = "not finished"


def saved_rows(name: str, folder: Path) -> Row:
    file = folder / f"{name}.json"
    return json.loads(file.read_text()) if file.exists() else {"rows": [], "errors": {}, "fatal": []}


def outcomes_file(name: str, folder: Path) -> Path:
    return folder / f"tests-{'-'.join(name.replace(',', '').replace('.', ' ').split())}.jsonl"


def _counts(name: str, folder: Path) -> Row:
    file = outcomes_file(name, folder)
    # The last piece is empty, or a line that is still being written.
    lines = [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []
    counts = {kind: sum(outcome == kind for _, outcome in lines) for kind in ("passed", "failed", "skipped")}
    return counts | {"failures": [test for test, outcome in lines if outcome == "failed"]}


class Results:
    """`tests` and `benchmarks` have the "problem" and the "seconds" of each part."""

    def __init__(
        self, header: Row, tests: list[str], titles: dict[str, str], folder: Path, out: Path
    ) -> None:
        self.header, self.titles, self.folder, self.out = header, titles, folder, out
        self.tests = {name: {"seconds": 0, "problem": RUNNING} for name in tests}
        self.benchmarks = {name: {"seconds": 0, "problem": RUNNING} for name in titles}
        self._writing = threading.Lock()

    def so_far(self) -> Row:
        tests = [{"tests": name, **_counts(name, self.folder), **end} for name, end in self.tests.items()]
        for row in tests:
            row["problem"] = row["problem"] or ("" if row["passed"] else "no test ran")
        benchmarks = {name: saved_rows(name, self.folder) | end for name, end in self.benchmarks.items()}
        targets = summary(benchmarks, importlib.util.find_spec("torchao") is not None)
        return self.header | {"targets": targets, "tests": tests, "benchmarks": benchmarks}

    def write(self) -> Row:
        with self._writing:
            results = self.so_far()
            parts = overview(results)
            for name, result in results["benchmarks"].items():
                parts += [
                    f"## {self.titles[name]}",
                    table(result["rows"]) if result["rows"] else "Not measured.",
                ]
            logs = sorted(self.folder.glob("*.log")) + sorted(self.folder.glob("rehearsal/*.log"))
            texts = (
                f"===== {log.relative_to(self.folder)}\n{log.read_text(errors='replace')[-400_000:]}"
                for log in logs
            )
            files = {"results.md": "\n\n".join(parts), "results.json": json.dumps(results, indent=1)}
            for name, text in (files | {"log.txt": "\n".join(texts)}).items():
                # The check may be killed at any moment.
                (self.out / ".new").write_text(text + "\n")
                (self.out / ".new").replace(self.out / name)
            return results


def overview(results: Row) -> list[str]:
    parts = ["# distfp8 GPU check", table([results["machine"]])]
    if results["toy"]:
        parts.append("Toy sizes under Triton's interpreter: the times mean nothing.")
    parts += ["## Targets", table(results["targets"])]
    problems = []
    for name, result in results["benchmarks"].items():
        problems += [f"- {name}: {result['problem']}"] * bool(result["problem"])
        problems += [f"- {name}, {who}: `{error}`" for who, error in list(result["errors"].items())[:3]]
    problems += [f"- Failed: `{name}`" for row in results["tests"] for name in row["failures"][:2]]
    if results["tests"]:
        counts = [{key: value for key, value in row.items() if key != "failures"} for row in results["tests"]]
        parts += ["## Tests", table(counts)]
    if problems:
        parts += ["## Problems", "log.txt has them all.", "\n".join(problems)]
    return parts
