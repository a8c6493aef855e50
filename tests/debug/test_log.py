"""The files that the debugger writes, and its calls."""

import json
import logging
import re
from unittest import mock

import pytest
import torch

import distfp8
import oracle
from debugging import assert_logged, debugging, fp8_statistics, logged, section
from distfp8 import debug
from distfp8.recipe import DelayedScaling
from layers import step

MAXIMA = section(LogTensorStats={"tensors": ["activation"], "stats": ["max"]})
TEXT = "nvdlfw_inspect_statistics_logs/nvdlfw_inspect_globalrank-0.log"
MESSAGES = "nvdlfw_inspect_logs/nvdlfw_inspect_globalrank-0.log"


def log_values(values, name="fc"):
    for value in values:
        debug.inspect_tensor(name, "activation", torch.tensor([float(value)]))
        debug.step()


def both_forms(log_dir):
    records = [(record["step"], record["value"]) for record in debug.read_log(log_dir)]
    lines = re.findall(r"iteration=(\d+) \t+ value=(.*)\n", (log_dir / TEXT).read_text())
    assert [(int(number), float(value)) for number, value in lines] == records
    return records


def test_formats(tmp_path):
    with debugging(tmp_path, MAXIMA):
        log_values([0.5, 1.234567e-9, 3e20, "-inf", "nan"], name="blk\nforged")
    lines = (tmp_path / "stats.jsonl").read_text().splitlines()
    end = {"rank": 0, "value": 0.5}
    first = {"step": 0, "layer": "blk\nforged", "tensor": "activation", "stat": "max", "value": 0.5}
    assert lines[0] == json.dumps({**first, "lowest": end, "highest": end})
    assert [json.loads(line, parse_constant=pytest.fail)["highest"]["value"] for line in lines[3:]] == [
        "-inf",
        "nan",
    ]
    stamp, tabs = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3}", " \t\t\t\t "
    pattern = rf"{stamp} - INFO - blk\\nforged_activation_max{tabs}iteration=00000\d{tabs}value=(.*)"
    values = [re.fullmatch(pattern, line)[1] for line in (tmp_path / TEXT).read_text().splitlines()]
    assert values == ["0.5000000", "0.000000001234567", "300000006012263202816.0000", "-inf", "nan"]


@pytest.mark.parametrize("torn", [0, 1, 30])
@pytest.mark.parametrize("late", [False, True])
def test_a_resumed_run_neither_loses_nor_doubles_a_step(tmp_path, torn, late):
    with debugging(tmp_path, MAXIMA):
        log_values(range(5))
    for path in (tmp_path / "stats.jsonl", tmp_path / TEXT):
        path.write_bytes(path.read_bytes()[: -torn or None])
    assert len(debug.read_log(tmp_path)) == (4 if torn > 1 else 5)
    with debugging(tmp_path, MAXIMA, options={} if late else {"init_training_step": 3}):
        if late:
            debug.initialize_training_step(3)
        log_values([30, 40, 50])
    assert both_forms(tmp_path) == list(enumerate([0, 1, 2, 30, 40, 50]))


def test_a_new_run_keeps_the_old_log_aside(tmp_path, capsys):
    for values in ([1, 2], [3]):
        with debugging(tmp_path, MAXIMA):
            log_values(values)
    assert both_forms(tmp_path) == [(0, 3)] and "stats.jsonl.1" in capsys.readouterr().err
    assert [record["value"] for record in debug.read_log(tmp_path / "stats.jsonl.1")] == [1, 2]


def test_damage_inside_the_log_is_named(tmp_path):
    with debugging(tmp_path, MAXIMA):
        log_values([1, 2])
    path = tmp_path / "stats.jsonl"
    path.write_text(path.read_text()[5:])
    with pytest.raises(ValueError, match=r"stats\.jsonl:1: "):
        debug.read_log(tmp_path)


def test_other_sinks(tmp_path):
    writer, logger = mock.Mock(), mock.Mock()
    with debugging(tmp_path, MAXIMA, options={"tb_writer": writer, "statistics_logger": logger}):
        log_values([4, 5])
    calls = [mock.call("fc_activation_max", 4.0, 0), mock.call("fc_activation_max", 5.0, 1)]
    assert writer.add_scalar.mock_calls == logger.log_scalar.mock_calls == calls
    assert len(logged(tmp_path)) == 2 and not (tmp_path / TEXT).exists()


def test_tensorboard(tmp_path):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from torch.utils.tensorboard import SummaryWriter

    with (
        SummaryWriter(tmp_path / "board") as writer,
        debugging(tmp_path, MAXIMA, options={"tb_writer": writer}),
    ):
        log_values([4, 5])
    events = accumulator.EventAccumulator(str(tmp_path / "board")).Reload().Scalars("fc_activation_max")
    assert [(event.step, event.value) for event in events] == [(0, 4), (1, 5)]


def test_messages(tmp_path, capsys):
    with debugging(tmp_path, DisableFP8GEMM={"gemms": "fprop"}):
        for index in range(4):
            debug.log_message(f"hello {index}", "fc", extra_cachable_args=(index // 2,))
        debug.log_message("careful", level=logging.WARNING)
        with distfp8.autocast():
            distfp8.Linear(4, 4, name="fc")(torch.ones(1, 4))
    lines = [line.split(" - ", 1)[1] for line in (tmp_path / MESSAGES).read_text().splitlines()]
    assert lines[1:4] == ["INFO - LAYER=fc: hello 0", "INFO - LAYER=fc: hello 2", "WARNING - careful"]
    assert "INFO - LAYER=fc: Tensor: weight, gemm fprop - High Precision" in lines
    assert any(line.startswith("INFO - LAYER=fc: Tensor: weight, gemm dgrad - Quantize") for line in lines)
    assert capsys.readouterr().err == "distfp8: careful\n"


def test_life_cycle(tmp_path, capsys):
    debug.step()
    debug.end_debug()
    with pytest.raises(ValueError, match="initialize"):
        debug.log_message("early")
    with debugging(tmp_path / "a", MAXIMA):
        with pytest.raises(ValueError, match="already running"):
            debug.initialize()
        with pytest.raises(ValueError, match="did you mean 'activation'"):
            debug.inspect_tensor("fc", "activations", torch.ones(1))
        debug.inspect_tensor("fc", "activation", torch.ones(1))
    assert "call debug.step() after each training step" in capsys.readouterr().err
    with debugging(tmp_path / "b", MAXIMA):
        log_values([2])
    assert capsys.readouterr().err == ""
    assert (both_forms(tmp_path / "a"), both_forms(tmp_path / "b")) == ([], [(0, 2)])


def test_inspect_tensor_bypasses_the_schedule_and_takes_quantized_tensors(tmp_path):
    x = torch.randn(8, 8) * 100
    quantizer = distfp8.Float8Quantizer(torch.tensor([4.0]), torch.zeros(1), oracle.E4M3)
    config = section(
        LogFp8TensorStats={"tensors": "gradient", "stats": ["overflows%", "mse"], "start_step": 900}
    )
    config["LogTensorStats"] = {"enabled": True, "tensors": ["logits"], "stats": ["max"], "freq": 7}
    with debugging(tmp_path, config):
        debug.inspect_tensor(
            "fc", "gradient", x, iteration=200, quantizer=quantizer, rowwise_quantized_tensor=quantizer(x)
        )
        debug.inspect_tensor("fc", "logits", x)
        debug.step()
    log, expected = logged(tmp_path), fp8_statistics(oracle.E4M3, (x, 4))
    assert_logged(log, (200, "fc", "gradient"), {stat: expected[stat] for stat in ("overflows%", "mse")})
    assert log[0, "fc", "logits", "max"]["value"] == x.max()


def test_dumps(tmp_path, device):
    layer, xs = distfp8.Linear(8, 4, name="../a.b", device=device), torch.randn(2, 3, 5, 8, device=device)
    dump = {
        "tensors": ["activation", "output"],
        "high_precision_tensor": True,
        "quantized_tensor": True,
        "freq": 2,
    }
    with debugging(tmp_path, DumpTensors=dump, PerTensorScaling={"gemms": "wgrad", "tensors": "activation"}):
        for _ in range(2):
            outputs = [step(layer, x, torch.ones(3, 5, 4, device=device), DelayedScaling())[0] for x in xs]
            debug.step()
    folder = tmp_path / "tensor_dumps" / "rank_0" / "iter_000000"
    names = [f"___a_b_{tensor}{index}.pt" for tensor in ("activation", "output") for index in (".0", "")]
    assert sorted(tmp_path.rglob("*.pt")) == [folder / name for name in names]
    first, last, _, output = (torch.load(folder / name, weights_only=True) for name in names)
    assert torch.equal(last["high_precision"], xs[1].cpu()) and list(output) == ["high_precision"]
    assert output["high_precision"].shape == outputs[1].shape
    for key, scale in (("quantized", 1), ("quantized_columnwise", oracle.Current(oracle.E4M3).scale(xs[0]))):
        oracle.assert_close(
            first[key]["data"].float() * first[key]["scale_inv"], oracle.round_trip(xs[0], scale, oracle.E4M3)
        )


def test_dumps_of_another_run_do_not_pose_as_microbatches(tmp_path):
    for microbatches in (3, 1):
        with debugging(tmp_path, DumpTensors={"tensors": "output", "high_precision_tensor": True}):
            for _ in range(microbatches):
                debug.inspect_tensor("fc", "output", torch.ones(microbatches))
    (file,) = tmp_path.rglob("*.pt")
    assert torch.load(file, weights_only=True)["high_precision"].shape == (1,)
