"""A model with Qwen3-MoE's tensors in Q4_K_M's types, random weights and uneven routing.

Quantized blocks are drawn as bytes and given a fixed scale, which is far quicker than quantizing.
The scales keep the residual stream near a variance of one, with the experts adding most to it.

Every token's embedding starts with the same block. A router's weights on that block favour some
experts whatever the token, and its other weights choose by the token and its context.
"""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from billet.storage import require_space, writing_to

Q = gguf.GGMLQuantizationType
FIRST_WORD = 259  # after <unk>, <s>, </s> and the bytes

_BLOCK, _HEAD = 256, 128
_FAVOUR = 0.7  # the spread of a router's fixed preferences, where that of a token's own is one
_TOGETHER = 12  # tensors that are drawn at once


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    hidden: int  # of an expert
    experts: int
    used: int
    heads: int
    kv_heads: int
    vocab: int


QWEN3_30B = Shape(48, 2048, 768, experts=128, used=8, heads=32, kv_heads=4, vocab=151936)


@dataclass(frozen=True)
class Tensor:
    name: str
    type: Q
    dims: tuple[int, ...]  # the row first, as ggml has them
    spread: float  # of its values, or the value of a norm's weights

    @property
    def nbytes(self) -> int:
        block, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        return math.prod(self.dims) // block * block_bytes


def tensors_of(shape: Shape) -> list[Tensor]:
    width, hidden, experts, layers = shape.width, shape.hidden, shape.experts, shape.layers
    queries, keys = shape.heads * _HEAD, shape.kv_heads * _HEAD
    unit, part = width**-0.5, layers**-0.5
    found = [
        Tensor("token_embd.weight", Q.Q4_K, (width, shape.vocab), 1),
        Tensor("output_norm.weight", Q.F32, (width,), 1),
        Tensor("output.weight", Q.Q6_K, (width, shape.vocab), 2 * unit),
    ]
    for layer in range(layers):
        edge = not layers // 8 <= layer < 7 * layers // 8
        finer = Q.Q6_K if edge or (layer - layers // 8) % 3 == 2 else Q.Q4_K
        in_layer = (
            ("attn_norm", Q.F32, (width,), 1),
            ("attn_q", Q.Q4_K, (width, queries), unit),
            ("attn_q_norm", Q.F32, (_HEAD,), 1.5),
            ("attn_k", Q.Q4_K, (width, keys), unit),
            ("attn_k_norm", Q.F32, (_HEAD,), 1),
            ("attn_v", finer, (width, keys), unit),
            ("attn_output", Q.Q4_K, (queries, width), part * queries**-0.5),
            ("ffn_norm", Q.F32, (width,), 1),
            ("ffn_gate_inp", Q.F32, (width, experts), (width - _BLOCK) ** -0.5),
            ("ffn_gate_exps", Q.Q4_K, (width, hidden, experts), unit),
            ("ffn_up_exps", Q.Q4_K, (width, hidden, experts), unit),
            ("ffn_down_exps", finer, (hidden, width, experts), part * (shape.used / hidden) ** 0.5),
        )
        found += [Tensor(f"blk.{layer}.{name}.weight", *rest) for name, *rest in in_layer]
    return found


def write_model(shape: Shape, path: Path) -> None:
    """The same shape always gives the same file, which appears whole or not at all."""
    tensors, partial = tensors_of(shape), path.with_suffix(".partial")
    with writing_to(path.parent), ThreadPoolExecutor(_TOGETHER) as pool:
        partial.unlink(missing_ok=True)
        require_space(path, sum(tensor.nbytes for tensor in tensors), "The synthetic model")
        _write_header(shape, tensors, partial)
        with partial.open("ab") as file:
            for first in range(0, len(tensors), _TOGETHER):
                seeds = range(first, first + _TOGETHER)
                for data in pool.map(_values, tensors[first : seeds.stop], seeds):
                    file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
                    file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.rename(path)


def random_tokens(shape: Shape, count: int, seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(FIRST_WORD, shape.vocab, count).tolist()


def _write_header(shape: Shape, tensors: list[Tensor], path: Path) -> None:
    writer = gguf.GGUFWriter(path, "qwen3moe")
    writer.add_name(f"Synthetic, {shape.layers} layers")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_block_count(shape.layers)
    writer.add_context_length(40960)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.used * shape.hidden)
    writer.add_expert_feed_forward_length(shape.hidden)
    writer.add_expert_count(shape.experts)
    writer.add_expert_used_count(shape.used)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(_HEAD)
    writer.add_value_length(_HEAD)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-6)

    kind, words = gguf.TokenType, [f"▁w{number}" for number in range(FIRST_WORD, shape.vocab)]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *words])
    special = [kind.UNKNOWN, kind.CONTROL, kind.CONTROL, *[kind.BYTE] * 256]
    writer.add_token_types([*special, *[kind.NORMAL] * len(words)])

    for tensor in tensors:
        stands_for = np.dtype(np.float32)
        writer.add_tensor_info(
            tensor.name, tensor.dims[::-1], stands_for, tensor.nbytes, tensor.type
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()


def _values(tensor: Tensor, seed: int) -> np.ndarray:
    random, name = np.random.default_rng(seed), tensor.name
    if name.endswith("norm.weight"):
        values = np.full(tensor.dims, tensor.spread, np.float32)
        if name == "output_norm.weight":
            values[:_BLOCK] = 0  # or the shared block would favour some words, and texts would loop
        return values
    if name.endswith("ffn_gate_inp.weight"):
        spreads = np.full(tensor.dims[0], tensor.spread, np.float32)
        spreads[:_BLOCK] = _FAVOUR * _BLOCK**-0.5
        return random.standard_normal(tensor.dims[::-1], np.float32) * spreads

    drawn = random.bit_generator.random_raw(-(-tensor.nbytes // 8)).view(np.uint8)[: tensor.nbytes]
    blocks = drawn.reshape(-1, gguf.GGML_QUANT_SIZES[tensor.type][1])
    (_scale_q4_k if tensor.type is Q.Q4_K else _scale_q6_k)(blocks, tensor.spread)
    rows = blocks.reshape(-1, tensor.dims[0] // _BLOCK, blocks.shape[1])
    if name == "token_embd.weight":
        rows[:, 0] = rows[0, 0]
    elif name == "output.weight":
        rows[:FIRST_WORD] = 0  # never likely, so an answer is valid UTF-8
    return drawn


def _scale_q4_k(blocks: np.ndarray, spread: float) -> None:
    """A value is d × scale × q − dmin × min. With each min equal to its scale, the mean is 0."""
    d = spread / (36.5 * 4.61)  # the root mean squares of a 6-bit scale, and of q − 7.5
    words = blocks.view(np.uint32)
    words[:, 0] = np.array([d, 7.5 * d], np.float16).view(np.uint32)[0]
    words[:, 2] = words[:, 1]
    words[:, 3] = (words[:, 3] & 0x0F0F0F0F) * 0x11


def _scale_q6_k(blocks: np.ndarray, spread: float) -> None:
    """A value is d × scale × (q − 32), with a signed 8-bit scale."""
    blocks.view(np.float16)[:, -1] = spread / (73.9 * 18.5)
