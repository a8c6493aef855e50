"""What all modules with FP8 GEMMs share: their sites follow the module through moves, loads and copies."""

import contextlib
import copy
import weakref
from collections.abc import Callable
from typing import Any, Self, TypeVar

from torch import Tensor, nn

from distfp8.functional.site import LinearSite, named_sites
from distfp8.nn.fsdp import shard
from distfp8.quantization import stored_scales
from distfp8.quantization.identity import next_default_name
from distfp8.quantization.joint_view import joint_slots

M = TypeVar("M", bound=nn.Module)


class ModuleWithScales(nn.Module):
    _sites: tuple[LinearSite, ...]
    # The first of them.
    _site: LinearSite

    @property
    def fp8_meta(self) -> dict[str, Any]:
        """The last recipe and, for delayed scaling, views of the real scales and histories."""
        site, meta = self._site, dict[str, Any]()
        if site.recipe is not None:
            limits = site.recipe.fp8_format.value
            meta |= {"recipe": site.recipe, "fp8_group": site.amax_group, "num_gemms": len(self._sites)}
            meta |= {"fp8_max_fwd": limits.max_fwd, "fp8_max_bwd": limits.max_bwd}
        if slots := joint_slots([site.scales for site in self._sites]):
            meta["scaling_fwd"], meta["scaling_bwd"] = slots
        return meta

    def get_extra_state(self) -> Tensor:
        return stored_scales.encode_all([site.scales for site in self._sites])

    def set_extra_state(self, state: Any) -> None:
        stored_scales.decode_all([site.scales for site in self._sites], state)

    @property
    def _extra_state(self) -> Tensor:
        """Tools look up each key of a state dict as an attribute."""
        return self.get_extra_state()

    def __copy__(self) -> Self:
        """Shares the parameters, but not the scales and caches, which running the copy would change."""
        state, sites = self.__getstate__(), copy.deepcopy(self._sites)
        duplicate = object.__new__(type(self))
        duplicate.__setstate__(state | {"_sites": sites, "_site": sites[0]})
        return duplicate


def copy_with_parts(module: M) -> M:
    """`copy.copy` for a layer that is made of others, which must not run on the original's scales."""
    parts = {name: _copy_part(part) for name, part in module._modules.items()}
    duplicate = object.__new__(type(module))
    duplicate.__setstate__(module.__getstate__() | {"_modules": parts})
    return duplicate


def _copy_part(part: nn.Module | None) -> nn.Module | None:
    return copy_with_parts(part) if part is not None and part._modules else copy.copy(part)


def _wrap_weight(site: LinearSite) -> None:
    with site.scales.weight.same_values(site.scales.is_split):
        shard.wrap_in_place(site.parameter(), site.weight_name)


class Fp8Module(ModuleWithScales):
    def _own(self, *sites: LinearSite) -> None:
        self._sites, self._site = sites, sites[0]
        for site in sites:
            site.belong_to(self)
            site.scales.family = tuple(weakref.ref(member.scales) for member in sites)

    def _suffix(self, site: LinearSite) -> str:
        return "" if len(self._sites) == 1 else "." + site.weight_name.removesuffix("_weight")

    def _rename(self, given: str | None, default: str | None) -> None:
        """`default` stands in while no name is given, and need not be the same on all ranks."""
        for site in self._sites:
            site.identity.given_name = given + self._suffix(site) if given else None
            site.identity.default_name = default + self._suffix(site) if default else None

    def _check_fsdp(self) -> None:
        if getattr(self, "fuse_wgrad_accumulation", False):
            raise ValueError(
                f"{self.name}: fp8_all_gather is for FSDP2, which cannot reduce the gradients of "
                "fuse_wgrad_accumulation"
            )

    def _is_named(self) -> bool:
        return self._site.identity.given_name is not None

    def _gather_in_fp8(self, site: LinearSite) -> None:
        self._check_fsdp()
        site.fp8_all_gather = True
        _wrap_weight(site)

    @property
    def name(self) -> str:
        """What statistics and messages call this layer; `Layer_<n>` if it was given none."""
        return self._site.identity.name.removesuffix(self._suffix(self._site))

    @name.setter
    def name(self, name: str | None) -> None:
        self._rename(name, None if name else next_default_name())

    def _tag_parameters(self) -> None:
        """Sets the attributes that torch drops when it replaces a Parameter."""

    def _weights_changed(self) -> None:
        for site in self._sites:
            site.forget_weight()
            if site.fp8_all_gather:
                _wrap_weight(site)
        self._tag_parameters()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for site in self._sites:
            key = prefix + site.weight_name
            if site.fp8_all_gather and not keep_vars and key in destination:
                destination[key] = shard.unwrapped(site.parameter())

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # A high-precision checkpoint has no scales, and loads strictly all the same.
        has_scales = stored_scales.holds_scales(state_dict.setdefault(prefix + "_extra_state", None))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        for site in self._sites:
            if not has_scales and prefix + site.weight_name in state_dict:
                site.scales.note_new_weight()
        self._weights_changed()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with contextlib.ExitStack() as stack:
            for site in self._sites:
                stack.enter_context(site.scales.weight.same_values(site.scales.is_split))
            super()._apply(fn, recurse)
        self._weights_changed()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._own(*self._sites)
        if not self._is_named():
            self._rename(None, self.name)
        self._tag_parameters()


def clear_weight_caches(model: nn.Module) -> None:
    """Frees the FP8 weights that `is_first_microbatch` cached. Call it on all ranks that share a weight."""
    for _, site in named_sites(model):
        site.forget_weight()


def reset_scales(model: nn.Module) -> None:
    """Forgets the delayed scales and their history, as if `model` had never run. Call it on all ranks."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"reset_scales takes an nn.Module, not {type(model).__name__}")
    for _, site in named_sites(model):
        site.reset_scales()
