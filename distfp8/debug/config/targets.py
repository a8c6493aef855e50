"""Expands `gemms`, `gemms_struct`, `tensors` and `tensors_struct` into one Settings for each target."""

from collections.abc import Iterable, Iterator

from distfp8.debug.config.settings import Settings
from distfp8.quantization.plan import GEMM_TENSORS

OPERANDS = ("activation", "weight", "gradient")
TENSORS = (*OPERANDS, "output", "dgrad", "wgrad")
BACKWARD_TENSORS = ("gradient", "dgrad", "wgrad")
GEMM_KEYS, TENSOR_KEYS = ("gemms", "gemms_struct"), ("tensors", "tensors_struct")


def _expand(
    settings: Settings, noun: str, choices: Iterable[str] | None, keys: list[str] | None
) -> Iterator[tuple[str, Settings]]:
    plain, struct = f"{noun}s", f"{noun}s_struct"
    # The innermost mapping that has a list decides.
    lists = next((layer for layer in reversed(settings.layers) if plain in layer or struct in layer), None)
    if lists is None:
        settings.fail(None, f"{plain!r} or {struct!r} is missing")
    if plain in lists and struct in lists:
        settings.warn(plain, f"{plain} has no effect beside {struct}")

    def checked(holder: Settings, key: str, value: object) -> str:
        if choices is not None:
            return holder.as_choice(key, value, choices, noun)
        return str(value).lower() if str(value).lower() in TENSORS else str(value)

    if struct not in lists:
        for name in dict.fromkeys(checked(settings, plain, value) for value in settings.entries(plain)):
            yield name, settings
        return
    names = set()
    for value in settings.entries(struct):
        entry = settings.child(struct, value)
        if keys is not None:
            entry.allow_only([noun, *keys])
        name = checked(entry, noun, entry.required(noun))
        if name in names:
            entry.warn(noun, f"{name} is listed twice, and only its first entry counts")
        else:
            names.add(name)
            yield name, Settings(settings.path, *settings.layers, *entry.layers)


def each_gemm(settings: Settings, keys: Iterable[str] | None) -> Iterator[tuple[str, Settings]]:
    """`keys` are what an entry of `gemms_struct` may hold; None allows anything."""
    return _expand(settings, "gemm", GEMM_TENSORS, None if keys is None else list(keys))


def each_tensor(
    settings: Settings, choices: Iterable[str] | None, keys: Iterable[str] | None
) -> Iterator[tuple[str, Settings]]:
    """With `choices` None, any tensor name is taken."""
    return _expand(settings, "tensor", choices, None if keys is None else list(keys))


def tensors_of_gemm(
    gemm: str, settings: Settings, choices: Iterable[str], keys: Iterable[str] | None
) -> Iterator[tuple[str, Settings]]:
    """Leaves out pairs that do not exist, such as (dgrad, activation): published configs list them."""
    return (target for target in each_tensor(settings, choices, keys) if target[0] in GEMM_TENSORS[gemm])
