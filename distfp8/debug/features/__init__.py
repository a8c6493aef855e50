"""Each feature is a function from its settings to rules."""

from collections.abc import Callable, Iterable

from distfp8.debug.config.settings import Settings
from distfp8.debug.features import precision, watching
from distfp8.debug.rules import Rule

Feature = Callable[[Settings], Iterable[Rule]]

BUILT_IN: dict[str, Feature] = {
    "DisableFP8GEMM": precision.disable_gemms,
    "DisableQuantizationGEMM": precision.disable_gemms,
    "DisableFp8Gemm": precision.disable_gemms,
    "DisableFP8Layer": precision.disable_layer,
    "DisableQuantizationLayer": precision.disable_layer,
    "DisableFp8Layer": precision.disable_layer,
    "PerTensorScaling": precision.per_tensor_scaling,
    "FakeQuant": precision.fake_quant,
    "FakeQuantFp8": precision.fake_quant,
    "LogTensorStats": watching.log_tensor_stats,
    "LogFp8TensorStats": watching.log_fp8_tensor_stats,
    "DumpTensors": watching.dump_tensors,
}
