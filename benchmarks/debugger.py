"""What the debugger adds to a step that logs nothing, and to one that logs. Runs by itself too."""

import tempfile
from collections.abc import Iterator

from harness.timing import Row, machine, race, table

OPERANDS = ["activation", "weight", "gradient"]
ORDINARY = {
    "LogTensorStats": {
        "tensors": [*OPERANDS, "output", "dgrad", "wgrad"],
        "stats": ["min", "max", "mean", "std", "l1_norm", "l2_norm", "cur_amax", "dynamic_range"],
    }
}
FP8 = {"LogFp8TensorStats": {"tensors": OPERANDS, "stats": ["underflows%", "overflows%", "mse"]}}
CASES = {
    "step that logs nothing": (ORDINARY | FP8, 10**9),
    "8 statistics of all 6 tensors": (ORDINARY, 0),
    "those, and 3 FP8 statistics of 3 operands": (ORDINARY | FP8, 0),
}


def measure(device: str, toy: bool) -> Iterator[Row]:
    import torch

    import distfp8
    from distfp8 import debug
    from distfp8.linear import hooks

    layers, width, tokens = (1, 16, 16) if toy else (16, 4096, 8192) if device == "cuda" else (16, 512, 512)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    options = {
        "bias": False,
        "params_dtype": dtype,
        "device": device,
        "init_method": torch.nn.init.xavier_normal_,
    }
    model = torch.nn.Sequential(*(distfp8.Linear(width, width, **options) for _ in range(layers)))
    x, dy = torch.randn(2, tokens, width, dtype=dtype, device=device)
    x.requires_grad_()

    def train() -> None:
        with distfp8.autocast():
            y = model(x)
        torch.autograd.grad(y, [x, *model.parameters()], dy)

    def debugged() -> None:
        train()
        debug.step()

    def undebugged() -> None:
        hook = hooks.installed
        hooks.install(None)
        train()
        hooks.install(hook)

    for name, (features, start) in CASES.items():
        enabled = {
            key: {"enabled": True, "start_step": start, **settings} for key, settings in features.items()
        }
        section = {"enabled": True, "layers": {"layer_types": ["all"]}, "transformer_engine": enabled}
        with tempfile.TemporaryDirectory() as folder:
            debug.initialize({"benchmark": section}, log_dir=folder)
            try:
                seconds = race({"off": undebugged, "on": debugged}, device, *((1, 1) if toy else (1, 13)))
            finally:
                debug.end_debug()
        yield {
            "case": name,
            "model": f"{layers} x Linear({width}, {width}), {tokens} tokens",
            "ms without": seconds["off"] * 1e3,
            "ms with": seconds["on"] * 1e3,
            "ratio": seconds["on"] / seconds["off"],
        }


if __name__ == "__main__":
    import torch

    chosen = "cuda" if torch.cuda.is_available() else "cpu"
    print(table([machine(chosen)]), table(list(measure(chosen, toy=False))), sep="\n\n")
