"""One rank's model and optimizer, and the work of one step. Nothing here waits for the device."""

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import distfp8
from distfp8.parallel.collectives import all_reduce
from distfp8.recipe import DelayedScaling
from distfp8.train.config.fp8 import build_recipe
from distfp8.train.config.schema import Config
from distfp8.train.data.corpus import Corpus
from distfp8.train.model.fsdp import ShardedGradients, shard_model
from distfp8.train.model.gpt import GPT, Sharding
from distfp8.train.model.gradients import GradientBuffer
from distfp8.train.model.optimizer import build_optimizer
from distfp8.train.model.world import World


class Trainer:
    def __init__(self, config: Config, world: World, corpus: Corpus) -> None:
        self.config, self.world, self.corpus = config, world, corpus
        self.tokens_per_step = config.train.global_batch_size * config.train.seq_len
        dtype, has_bf16_params = config.train.dtype, config.train.params_dtype == "bf16"
        self.bf16 = has_bf16_params or (world.device.type == "cuda" if dtype == "auto" else dtype == "bf16")
        self.recipe = build_recipe(config.fp8)
        # Delayed scaling reduces all layers in one collective. Current scaling would pay one for each.
        shared_scales = isinstance(self.recipe, DelayedScaling) and dist.get_world_size() > 1
        self.amax_group = dist.group.WORLD if shared_scales else None

        torch.manual_seed(config.train.seed)
        sequence_parallel = config.parallel.sequence_parallel and world.tp_group is not None
        sharding = Sharding(world.tp_group, sequence_parallel, config.parallel.fsdp, config.fp8.all_gather)
        with world.device:
            self.model = GPT(
                config.model,
                config.train.seq_len,
                sharding,
                config.fp8.cache_quantized_input,
                config.train.recompute,
            )
        if has_bf16_params:
            self.model.round_parameters()
        distfp8.set_tp_communication(
            self.model,
            pipelined=config.parallel.pipelined,
            fp8_reduce_scatter=config.parallel.fp8_reduce_scatter,
        )
        if world.dp_group is not None and config.model.init_from is None:
            # One seed gives different numbers on GPUs of different sizes.
            for parameter in self.model.parameters():
                dist.broadcast(parameter.detach(), group=world.dp_group, group_src=0)
        self.gradients: GradientBuffer | ShardedGradients
        if config.parallel.fsdp:
            shard_model(self.model, world)
            self.gradients = ShardedGradients(self.model, world)
        else:
            stages = [*self.model.layers, *([] if config.model.tie_embeddings else [self.model.lm_head])]
            self.gradients = GradientBuffer(self.model, stages, world.tp_group, world.dp_group)
        self.optimizer = build_optimizer(self.model, config.optim)

    def _microbatches(self, batch: np.ndarray) -> list[Tensor]:
        """Each is `[seq_len + 1, sequences]`, on the device."""
        tokens = torch.from_numpy(batch)
        if self.world.device.type == "cuda":
            # A copy from pageable memory would make the host wait.
            tokens = tokens.pin_memory().to(self.world.device, non_blocking=True)
        return [part.T.contiguous() for part in tokens.split(self.config.train.micro_batch_size)]

    def _loss(self, tokens: Tensor, is_first_microbatch: bool | None) -> Tensor:
        """This microbatch's share of the global batch's mean loss."""
        with (
            torch.autocast(self.world.device.type, torch.bfloat16, enabled=self.bf16),
            distfp8.autocast(
                self.recipe is not None, recipe=self.recipe, amax_reduction_group=self.amax_group
            ),
        ):
            return self.model(tokens[:-1], tokens[1:], is_first_microbatch).sum() / self.tokens_per_step

    def _totals(self, losses: list[Tensor], *shares: Tensor) -> Tensor:
        """The loss and each of `shares`, summed over all ranks, so that all decide alike."""
        counts = self.world.tp_group is None or self.world.tp_group.rank() == 0
        totals = torch.stack((torch.stack(losses).sum() * counts, *shares))
        if dist.group.WORLD is not None and dist.get_world_size() > 1:
            all_reduce(totals, dist.group.WORLD)
        return totals

    def step(self, step: int, lr: float) -> Tensor:
        """Returns the loss and the gradient norm, and updates the weights if both are finite."""
        batch = self.corpus.train_batch(step, self.world.dp_rank, self.world.dp_size)
        microbatches, losses = self._microbatches(batch), []
        for index, tokens in enumerate(microbatches):
            self.gradients.start_microbatch(index == 0, index == len(microbatches) - 1)
            share = self._loss(tokens, is_first_microbatch=index == 0)
            share.backward()
            losses.append(share.detach())
        self.gradients.reduce()
        results = self._totals(losses, self.gradients.squared_norm())
        norm = results[1].sqrt_()
        if max_norm := self.config.optim.max_grad_norm:
            # The step divides the gradients by it, which saves a pass over them.
            vars(self.optimizer)["grad_scale"] = torch.clamp((norm + 1e-6) / max_norm, min=1.0)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        # As under GradScaler, the kernel reads this on the device, and then changes nothing.
        vars(self.optimizer)["found_inf"] = results.isfinite().all().logical_not().float()
        self.optimizer.step()
        return results

    @torch.no_grad()
    def validation_loss(self) -> Tensor:
        shares = []
        for index in range(self.config.eval.batches):
            batch = self.corpus.val_batch(index, self.world.dp_rank, self.world.dp_size)
            shares += [self._loss(tokens, None) for tokens in self._microbatches(batch)]
        return self._totals(shares)[0] / self.config.eval.batches
