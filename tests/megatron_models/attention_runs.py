"""What the ranks of test_megatron.py run to check attention and the models around it."""

import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.transformer import dot_product_attention as unfused
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.spec_utils import build_module

import distfp8.megatron
import oracle
from distfp8 import debug
from distfp8.megatron import settings
from megatron_runs import SMALL, batches, build, example, lay_out
from probes import saved_tensors

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
from baselines.plain_llama import PlainLayer, Shape, rope
from saved_bytes import LeanNorm


def _sharp(**options):
    """With Megatron's small first weights, a token would hardly depend on which keys it sees."""
    return build(init_method_std=0.2, **SMALL | options)


def _with_gradients(model, losses):
    return losses, *torch.autograd.grad(losses.sum(), list(model.parameters()))


def packed_and_apart(**options):
    model, batch = _sharp(**options), batches(0, packed=True)[0]
    packed = example.forward_step(iter([batch]), model)[0][batch.loss_mask]
    real = (each[batch.loss_mask].split(example.DOCUMENTS * example.MICROBATCH) for each in batch[:3])
    apart = [
        model(tokens[None], positions[None], None, labels=labels[None])[0]
        for tokens, labels, positions in zip(*real, strict=True)
    ]
    for ours, theirs in zip(*(_with_gradients(model, y) for y in (packed, torch.cat(apart))), strict=True):
        oracle.assert_close(ours, theirs)


def _attention(kind=distfp8.megatron.DotProductAttention, mask_type=AttnMaskType.causal, **options):
    return kind(example.make_config(1, 1, False, "none", **options), 1, mask_type, "self")


def masks():
    """Megatron's own class, which is given all that a query must not see, is the oracle."""
    build(**SMALL)
    query, key, value = (torch.randn(12, 2, heads, 16) for heads in (8, 4, 4))
    distance = (torch.arange(12)[:, None] - torch.arange(12)).expand(2, 1, 12, 12)
    causal, documents = distance < 0, (torch.arange(12)[:, None] // 5 != torch.arange(12) // 5)
    padding = (torch.arange(12) >= torch.tensor([[12], [7]]))[:, None, None]

    def check(given, hidden, **options):
        expected = _attention(unfused.DotProductAttention)(query, key, value, hidden)
        oracle.assert_close(_attention(**options)(query, key, value, given), expected)

    for given in (None, causal):
        check(given, causal)
        check(given, causal | (distance > 3), window_size=(3, 0))
    check(padding, causal | padding)
    for mask_type in (AttnMaskType.padding, AttnMaskType.no_mask):
        for given in (padding, causal):
            check(given, given, mask_type=mask_type)
    with pytest.warns(UserWarning, match="--no-create-attention-mask-in-dataloader"):
        for given in (causal | documents, causal & (torch.arange(12) > 4)):
            check(given, given)
        check(causal | documents, causal | documents | (distance > 3), window_size=(3, 0))
    # On a GPU, the mask's values are not read.
    with mock.patch("distfp8.megatron.attention.is_readable", return_value=False), pytest.warns(UserWarning):
        check(causal, causal)
    with pytest.raises(ValueError, match="attention_bias"):
        _attention()(query, key, value, None, attention_bias=query)


def masks_of_split_sequences():
    build(cp=4, **SMALL)
    config = example.make_config(1, 1, False, "none", 4, num_query_groups=8)
    attention = distfp8.megatron.DotProductAttention(
        config, 1, AttnMaskType.causal, "self", cp_comm_type="a2a"
    )
    heads, places, rank = torch.randn(3, 16, 2, 8, 16), torch.arange(16), torch.distributed.get_rank()
    ours, causal = places.view(8, 2)[[rank, -1 - rank]].flatten(), places > places[:, None]
    # In the last one, only some ranks' rows differ from the causal mask.
    for mask in (causal, causal | (places // 6 != places[:, None] // 6), causal & (places > 1)):
        expected = F.scaled_dot_product_attention(*heads.permute(0, 2, 3, 1, 4), ~mask).permute(2, 0, 1, 3)
        oracle.assert_close(attention(*heads[:, ours], mask[None, None, ours]), expected[ours].flatten(2))


def other_softmax():
    lay_out(1, 1, 1)
    settings.report_slower_path.cache_clear()
    with mock.patch("logging.Logger.warning") as warning:
        for _ in range(2):
            assert type(_attention(softmax_type="off-by-one")) is unfused.DotProductAttention
    assert sum("config.softmax_type" in call.args[0] for call in warning.call_args_list) == 1
    with pytest.raises(ValueError, match=r"config\.softmax_type"):
        _attention(softmax_type="off-by-one", mla=True)


def _bytes_kept(layer, *args, **kwargs):
    with saved_tensors() as saved:
        layer(*args, **kwargs)
    # As in benchmarks/saved_bytes.py, weights and their FP8 copies do not count.
    storages = [each.untyped_storage() for each in saved if max(each.shape, default=0) >= 4096]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def bytes_kept():
    """By our layer at 4,096 and 8,192 tokens, and by a plain one at 4,096."""
    lay_out(1, 1, 1)
    # That benchmark's layer at a quarter of its width.
    shape = Shape(256, 896, 8, 2)
    sizes = zip(
        ("hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups"), shape, strict=True
    )
    config = example.make_config(
        1, 1, False, "delayed", bf16=True, params_dtype=torch.bfloat16, **dict(sizes)
    )
    layer = build_module(distfp8.megatron.gpt_layer_spec, config=config, layer_number=1)
    angles = RotaryEmbedding(shape.channels, 1.0, use_cpu_initialization=True)

    def tokens(*sizes):
        return torch.randn(*sizes, shape.hidden, dtype=torch.bfloat16, requires_grad=True)

    ours = [_bytes_kept(layer, tokens(n, 1), None, rotary_pos_emb=angles(n)) for n in (4096, 8192)]
    plain = _bytes_kept(PlainLayer(shape, LeanNorm).bfloat16(), tokens(1, 4096), *rope(shape, 4096)[1])
    return *ours, plain


def statistics(folder, **layout):
    watch = {"enabled": True, "tensors": ["activation", "weight", "gradient"], "stats": ["l1_norm"]}
    selected = {"layer_types": ["all"]}
    config = {"all": {"enabled": True, "layers": selected, "transformer_engine": {"LogTensorStats": watch}}}
    model = build(mla=True, **layout, **SMALL)
    example.draw_by_name(model)
    debug.initialize(config, log_dir=folder)
    example.train_step(*example.wrap(model), batches(0, packed=True))
    debug.step()
    debug.end_debug()


def no_hybrid_model():
    with pytest.raises(ImportError, match=r"megatron-core 0\.21"):
        distfp8.megatron.get_hybrid_stack_spec(example.make_config(1, 1, False, "none"))


def hybrid_is_gpt(**options):
    """An attention layer and an MLP layer are one GPT layer."""
    gpt, hybrid = _sharp(**options), _sharp(spec="hybrid", num_layers=4, **options)
    for ours, theirs in zip(hybrid.parameters(), gpt.parameters(), strict=True):
        ours.data.copy_(theirs)
    results = (
        _with_gradients(each, example.forward_step(iter(batches(0)), each)[0]) for each in (hybrid, gpt)
    )
    for ours, theirs in zip(*results, strict=True):
        oracle.assert_close(ours, theirs)
